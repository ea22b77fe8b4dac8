"""Giving each case the model and the images that its threat allows, and making its perturbation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cil_export.common.events import Listener
from cil_export.common.files import derive_seed
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import Attacker
from saecli.attacks.run import AttackRun
from saecli.attacks.targets import later_labels
from saecli.data.dataset import ImageSet
from saecli.evaluation.lineup import Lineup
from saecli.models.upload import typical_size
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.constraints import Sticker
from saecli.threats.threat import Knowledge
from saecli.workflows.audit.table import Case


@dataclass
class Attackers:
    lineup: Lineup
    pood: ImageSet | None
    informed: ImageSet | None
    examples: ImageSet | None  # of the protected classes
    folder: Path
    device: DeviceChoice
    listener: Listener
    _made: dict[object, Attacker] = field(default_factory=dict)
    _scored: dict[object, set[bytes]] = field(default_factory=dict)

    @property
    def is_lone(self) -> bool:
        """Then both attackers have the same model, and share their work."""
        return len(self.lineup.models) == 1

    def of(self, case: Case) -> Attacker:
        threat, lineup = case.threat, self.lineup
        is_learned = case.member.settings.traits.kind != "iterative"
        is_direct = not is_learned if self.is_lone else threat.is_direct
        knowledge = Knowledge(
            release="judged" if is_direct else "first", is_informed=case.member.is_informed
        )
        protected = threat.goal.classes if threat.goal.on_own_images else ()
        if (key := (knowledge, protected, is_learned)) not in self._made:
            images = self.informed if knowledge.is_informed else self.pood
            # An iterative attack has each test image anyway.
            images = lineup.images if not is_learned else self.examples if protected else images
            assert images is not None
            spec, later = lineup.models[-is_direct], later_labels(lineup.models)
            attacker = Attacker(spec, images, later, None, self.device, self.listener, knowledge)
            attacker.scored = self._hashes(-is_direct, protected) if is_learned else set()
            attacker.photo_size = typical_size(lineup.sample)
            self._made[key] = attacker
        return self._made[key]

    def _hashes(self, number: int, protected: Sequence[str]) -> set[bytes]:
        outputs = self.lineup.outputs[number]
        if (key := (outputs.geometry, outputs.size, protected)) not in self._scored:
            self._scored[key] = self.lineup.scored_hashes(number, protected)
        return self._scored[key]

    def prepare(self, case: Case, start: AnyPerturbation | None = None) -> AttackRun:
        threat, member, stage = case
        settings, constraint = member.settings.aimed_at(threat.goal), threat.constraint
        goes_on = stage > 0 and constraint.is_learned
        changes = {
            **threat.channel.model_dump(),
            "patch": constraint.share if isinstance(constraint, Sticker) else None,
            "eps": constraint.eps,
            "steps": case.new_steps or None,
            "seed": derive_seed(settings.seed, stage) % 2**32 if goes_on else settings.seed,
        }
        if "defense" not in settings.traits.options:
            del changes["defense"]
        return AttackRun(self.of(case), settings.model_copy(update=changes), start)

    def make(
        self, case: Case, start: AnyPerturbation | None = None, purpose: str = "perturbations"
    ) -> AnyPerturbation:
        run = self.prepare(case, start)
        # An iterative attack's file would be little but a copy of the model.
        is_saved = run.settings.traits.kind != "iterative"
        return run.run(self.folder_of(case) / purpose if is_saved else None, tries_it=False)

    def folder_of(self, case: Case) -> Path:
        return self.folder / "direct" if case.threat.is_direct and not self.is_lone else self.folder
