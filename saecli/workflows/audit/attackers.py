"""Giving each case the model and the images that its threat allows, and making its perturbation."""

from dataclasses import dataclass, field
from pathlib import Path

from cil_export.common.errors import InputError
from cil_export.common.files import derive_seed
from saecli.attacks.attacker import Attacker
from saecli.attacks.run import AttackRun
from saecli.attacks.targets import later_labels
from saecli.data.dataset import ImageSet, image_hashes
from saecli.evaluation.releases import Releases
from saecli.models.pipeline import typical_size
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.threat import Knowledge
from saecli.workflows.audit.evidence import Case


@dataclass(frozen=True)
class AttackImages:
    public: ImageSet | None
    informed: ImageSet | None
    examples: ImageSet | None  # of the protected classes


@dataclass
class Attackers:
    releases: Releases
    images: AttackImages
    folder: Path
    _made: dict[object, Attacker] = field(default_factory=dict)
    _hashes: dict[object, set[bytes]] = field(default_factory=dict)

    def of(self, case: Case) -> Attacker:
        releases, goal, is_informed = self.releases, case.threat.goal, case.member.is_informed
        number = -1 if case.threat.is_direct else 0
        scored, learns = releases.sample_for(goal), case.member.settings.traits.kind != "iterative"
        images = self.images.informed if is_informed else self.images.public
        if not learns:  # it is given each test image anyway
            images = releases.sample
        elif goal.needs_examples:
            images = self.images.examples
        if images is None:
            raise InputError("A universal attack needs public images. Give some as pood.")
        key = number, images, scored if learns else None, is_informed
        if key not in self._made:
            spec, later = releases.models[number], later_labels(releases.models)
            attacker = Attacker(
                spec, images, later, None, releases.device, releases.listener, is_informed
            )
            attacker.photo_size = typical_size(releases.sample)
            if learns:
                attacker.scored = self._scored_hashes(attacker, scored)
            self._made[key] = attacker
        return self._made[key]

    def _scored_hashes(self, attacker: Attacker, scored: ImageSet) -> set[bytes]:
        geometry = attacker.classifier.io.geometry
        key = scored, geometry, attacker.size
        if key not in self._hashes:
            self._hashes[key] = set(image_hashes(scored.fitted_by(geometry), attacker.size))
        return self._hashes[key]

    def prepare(self, case: Case, start: AnyPerturbation | None = None) -> AttackRun:
        threat, member, stage = case
        seed = derive_seed(member.settings.seed, stage) % 2**32 if stage else member.settings.seed
        settings = member.settings.model_copy(
            update={"steps": case.new_steps or None, "seed": seed}
        )
        attacked = threat.with_(
            knowledge=Knowledge(release=threat.knowledge.release, is_informed=member.is_informed),
            channel=threat.channel.behind(member.defense),
        )
        return AttackRun(self.of(case), attacked, settings, start)

    def make(
        self, case: Case, start: AnyPerturbation | None = None, purpose: str = "perturbations"
    ) -> AnyPerturbation:
        # An iterative attack's file would be little but a copy of the model.
        is_saved = case.member.settings.traits.kind != "iterative"
        folder = self.folder_of(case) / purpose if is_saved else None
        return self.prepare(case, start).run(folder, is_brief=True)

    def folder_of(self, case: Case) -> Path:
        is_apart = case.threat.is_direct and len(self.releases) > 1
        return self.folder / "direct" if is_apart else self.folder
