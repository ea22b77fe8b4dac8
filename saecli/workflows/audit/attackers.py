"""Giving each case the model and the images that its threat allows, and making its perturbation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically
from cil_export.common.images import Geometry, Size
from cil_export.common.keys import key_of
from saecli.attacks.attacker import Attacker
from saecli.attacks.loop import Work
from saecli.attacks.objective import Focus, silent_share
from saecli.attacks.run import AttackRun
from saecli.attacks.targets import later_labels
from saecli.common import VERSION
from saecli.common.cache import cached
from saecli.data.dataset import ImageSet, image_hashes
from saecli.evaluation.releases import Releases
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.goals import Goal
from saecli.threats.threat import Knowledge, Threat
from saecli.workflows.audit.evidence import Case, Held
from saecli.workflows.audit.hardened_copy import hardened_copy
from saecli.workflows.audit.transformer_copy import transformer_copy

DIRECT = "direct"  # the direct attacker's subfolder
PURPOSES = "perturbations", "controls"  # each has a subfolder
_PRACTISED = "practised"  # the SHA-256 of each of the task's images that a δ trained on
_SILENCE_RECIPE = 1  # raise this whenever a change to the code alters which images are silent


@dataclass(frozen=True)
class AttackImages:
    public: ImageSet | None
    informed: ImageSet | None
    examples: ImageSet | None  # of the classes that a goal practises on

    def fingerprints(self, goals: Sequence[Goal]) -> dict[str, str]:
        """Of a sample of each set that those goals use. Another set gives another sample."""
        used = {"public": self.public, "informed": self.informed}
        if any(goal.examples for goal in goals):
            used["examples"] = self.examples
        return {
            name: own.sample(64, 0).fingerprint for name, own in used.items() if own is not None
        }


@dataclass
class Attackers:
    releases: Releases
    images: AttackImages
    folder: Path
    earlier: Sequence[Path] = ()  # other audits' folders, which are only read
    _made: dict[object, Attacker] = field(default_factory=dict)
    _hashes: dict[object, set[bytes]] = field(default_factory=dict)
    _are_unseen: dict[object, bool] = field(default_factory=dict)

    def of(self, case: Case) -> Attacker:
        releases, goal, member = self.releases, case.threat.goal, case.member
        number = -1 if case.threat.is_direct else 0
        scored, learns = releases.sample_for(goal), member.is_saved
        images = self.images.informed if member.is_informed else self.images.public
        if not learns:  # it is given each test image anyway
            images = releases.sample
        elif goal.examples:
            images = self.images.examples
        if images is None:
            raise InputError("A universal attack needs public images. Give some as pood.")
        key = (
            number,
            images,
            scored if learns else None,
            member.is_informed,
            member.photo_size,
            member.hardens,
            member.imitates,
        )
        if key not in self._made:
            spec, later = releases.models[number], later_labels(releases.models)
            if member != member.without_a_copy:
                plain = self.of(case._replace(member=member.without_a_copy))
                folder = self.copies_in(self.folder)
                if member.hardens:
                    spec = hardened_copy(plain, member.settings, member.hardens, folder)
                else:
                    spec = transformer_copy(plain, member.settings, folder)
            attacker = Attacker(
                spec, images, later, None, releases.device, releases.listener, member.is_informed
            )
            attacker.photo_size = member.photo_size
            if learns:
                geometry = attacker.classifier.io.geometry
                attacker.scored = self._hashes_of(scored, geometry, attacker.size)
            self._made[key] = attacker
        return self._made[key]

    def copies_in(self, folder: Path) -> Path:
        """Where the attacker's copies of f_1 are kept."""
        return folder / "hardened" / self.releases.open(0).file.sha256[:16]

    def _hashes_of(self, images: ImageSet, geometry: Geometry, size: Size) -> set[bytes]:
        key = images, geometry, size
        if key not in self._hashes:
            self._hashes[key] = set(image_hashes(images.fitted_by(geometry), size))
        return self._hashes[key]

    def attacked(self, case: Case) -> Threat:
        """The threat as this one attack meets it."""
        threat, member = case.threat, case.member
        return threat.with_(
            knowledge=Knowledge(release=threat.knowledge.release, is_informed=member.is_informed),
            channel=threat.channel.behind(member.defense),
        )

    def prepare(self, case: Case, start: AnyPerturbation | None = None) -> AttackRun:
        _, member, stage = case
        settings = member.settings_at(stage)
        attacker, threat, aim = self.of(case), self.attacked(case), None
        if member.aim is not None:
            rivals = attacker.rivals(threat, settings.under(threat))
            rivals = [output for output in rivals if output != member.source]
            aim = rivals[member.aim % len(rivals)] if rivals else None
        return AttackRun(
            attacker, threat, settings, start, Focus(aim, member.source, member.is_linear)
        )

    def make(
        self, case: Case, start: AnyPerturbation | None = None, purpose: str = PURPOSES[0]
    ) -> Work[AnyPerturbation]:
        attack = self.prepare(case, start)
        if not case.member.is_saved:
            return attack.work(None, is_brief=True)
        practised = self.folder / _PRACTISED / attack.pool.digest
        if (case.member.is_informed or case.threat.goal.examples) and not practised.exists():
            write_atomically(practised, b"".join(attack.pool.hashes()))
        return attack.work(self.folder_of(case) / purpose, is_brief=True)

    def is_unseen(self, held: Held, scored: ImageSet) -> bool:
        """Whether a δ that had images like the task's surely trained on none of `scored`."""
        key = held.pool, scored
        if key not in self._are_unseen:
            files = [own / _PRACTISED / str(held.pool) for own in (self.folder, *self.earlier)]
            content = b"".join(file.read_bytes() for file in files if file.exists())
            practised = {content[at : at + 32] for at in range(0, len(content), 32)}
            self._are_unseen[key] = bool(practised) and practised.isdisjoint(
                self._hashes_of(scored, held.geometry, held.size)
            )
        return self._are_unseen[key]

    def silent_share(self, case: Case, made: AnyPerturbation) -> float:
        attacker, threat = self.of(case), self.attacked(case)
        settings = case.member.settings.under(threat)
        pool, objective = attacker.pool(threat.goal, settings), attacker.objective(threat, settings)
        key = key_of(VERSION, _SILENCE_RECIPE, objective, pool, made.sha256, attacker.device.type)
        return float(cached("silence", key, lambda: np.array(silent_share(objective, pool, made))))

    def folder_of(self, case: Case) -> Path:
        is_apart = case.threat.is_direct and len(self.releases) > 1
        return self.folder / DIRECT if is_apart else self.folder
