"""The attacks that a threat gets. Like AutoAttack's, the list is fixed, varied and untuned."""

import math
from typing import Any, NamedTuple

from cil_export.common.settings import Preset
from saecli.attacks.settings import AttackSettings
from saecli.encoders.specs import NO_CLIP
from saecli.threats.threat import Threat

STAGES = 4  # up to a member's usual steps; each has twice the steps of the one before
EXTRA_STAGES = 2  # beyond them, while the figure still rises
FEWEST_SHARE = 1 / 6  # of a member's usual steps. With fewer, no flat figure means anything
PLAIN_STEPS = 400
# Whole photos are costly, and more steps on fewer of them go further.
_PLAIN_ON_PHOTOS = {"steps": 800, "batch_size": 4}
_SHARED = {"preset", "micro_batch", "seed", "compile", "pood_images", "pood_keep", "pood_drop"}


class Member(NamedTuple):
    name: str
    settings: AttackSettings
    stages: tuple[int, ...]  # its steps so far, at the end of each
    usual_steps: int = 0  # none if it runs once, as it is
    due_steps: int = 0  # it goes this far whatever its figure, since some attacks take off late
    head_start: float = 0  # in stages
    is_informed: bool = False
    leader_steps: int = 0  # due while its figure is the best, and near the limit

    @property
    def fewest_steps(self) -> int:
        return math.ceil(FEWEST_SHARE * self.usual_steps)

    def stages_to_reach(self, steps: int) -> int:
        """At least two if it has them, since a gain is the difference between two."""
        needed = 1 + sum(so_far < steps for so_far in self.stages)
        return min(max(2, needed), len(self.stages))


class Ensembles(NamedTuple):
    """`attack` holds the user's settings. Its method joins in, if it isn't SAE+."""

    attack: AttackSettings
    preset: Preset
    on_photos: bool

    def of(self, threat: Threat) -> list[Member]:
        """The first member is the one most likely to settle the matter soon."""
        if not threat.constraint.is_learned:
            return self._per_image(threat)
        if threat.is_direct:
            members = self._direct()
            return [m._replace(is_informed=threat.knowledge.is_informed) for m in members]
        members = self._inherited()
        if threat.knowledge.is_informed:
            informed = [m._replace(name=f"{m.name}, informed", is_informed=True) for m in members]
            members = informed + [member._replace(head_start=0) for member in members]
        return members + self._named(threat)

    def control(self, threat: Threat) -> Member:
        """For an attack with no limit on δ."""
        member = self._plain("no limit") if threat.constraint.is_learned else self.of(threat)[0]
        return member._replace(stages=(member.usual_steps // 8,))

    def _inherited(self) -> list[Member]:
        main = self._sae_plus("SAE+")
        return [
            main._replace(due_steps=main.usual_steps, head_start=2.5 if self.on_photos else 1.5),
            self._unaugmented(),
            self._plain("cross-entropy"),
            *self._restarts(),
        ]

    def _direct(self) -> list[Member]:
        main = self._plain("cross-entropy")
        main = main._replace(due_steps=main.usual_steps // 2, head_start=1.5)
        tiles = [self._sae_plus("SAE+"), self._unaugmented()] if self.on_photos else []
        return [main, *tiles, *self._restarts()]

    def _unaugmented(self) -> Member:
        member = self._plain("SAE+ without augmentation", method="sae-plus", augment=False)
        if not self.on_photos:
            return member
        # Its small tile costs little, and finds what the others miss where a backbone is kept.
        return member._replace(due_steps=member.usual_steps, head_start=2)

    def _restarts(self) -> list[Member]:
        return [
            self._plain("margin, random start", loss="margin", start="random"),
            self._plain("cross-entropy, flat start", start="flat"),
        ]

    def _per_image(self, threat: Threat) -> list[Member]:
        members = [
            self._member("APGD", method="apgd"),
            self._member("APGD on the margin", method="apgd", loss="margin"),
        ]
        # Its momentum carries better to a later release.
        members += [self._member("MI-FGSM", method="mifgsm", steps=40)] * (not threat.is_direct)
        is_new = self.attack.method not in ("apgd", "mifgsm")
        return members + self._named(threat) * is_new

    def _named(self, threat: Threat) -> list[Member]:
        attack = self.attack.aimed_at(threat.goal)
        is_new = attack.method != "sae-plus" or attack.uses_clip
        name = attack.traits.title + " with the encoder" * attack.uses_clip
        return [Member(name, attack, (attack.steps or 0,))] * (is_new and not threat.is_direct)

    def _sae_plus(self, name: str) -> Member:
        given = self.attack.model_dump(exclude_unset=True, exclude={"steps", "clip", "clip_size"})
        return self._member(name, **given if self.attack.method == "sae-plus" else {})

    def _plain(self, name: str, **changes: Any) -> Member:
        effort = _PLAIN_ON_PHOTOS if self.on_photos and self.preset == "quick" else {}
        member = self._member(name, **{"method": "uap", "steps": PLAIN_STEPS} | effort | changes)
        # One more doubling often adds nearly two points, which the first look can't tell from none.
        return member if self.on_photos else member._replace(leader_steps=2 * member.usual_steps)

    def _member(self, name: str, **changes: Any) -> Member:
        shared = self.attack.model_dump(include=_SHARED, exclude_unset=True)
        settings = AttackSettings(**{"method": "sae-plus", "clip": NO_CLIP} | shared | changes)
        usual = settings.steps or settings.traits.recipe(self.preset, self.on_photos).steps or 0
        most = self.attack.steps or usual * 2**EXTRA_STAGES
        # A short run isn't worth cutting into many stages.
        stages = [math.ceil(most / 2), most]
        while stages[0] > 1 and stages[0] / 2 >= usual / 2 ** (STAGES - 1):
            stages.insert(0, math.ceil(stages[0] / 2))
        return Member(name, settings, tuple(dict.fromkeys(stages)), usual, leader_steps=usual)
