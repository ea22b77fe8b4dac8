"""The attacks that a threat gets. Like AutoAttack's, the list is fixed, varied and untuned."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from cil_export.common.files import derive_seed
from cil_export.common.images import TINY_SIDE, Size, is_photo
from cil_export.common.settings import Preset, Wrapper
from saecli.attacks.forms import form_of, has_room_for_crops
from saecli.attacks.settings import AttackSettings
from saecli.encoders.specs import NO_CLIP
from saecli.perturbations.kinds import Loss
from saecli.threats.goals import Goal
from saecli.threats.threat import Threat
from saecli.workflows.trainer.effort import USUAL_EPS, Effort, effort_for

FIRST_STAGE = 1 / 8  # of an attack's usual steps. Each stage has twice the steps of the one before
LAST_STAGE = 16
TRUSTED_SHARE = 1 / 6  # of the usual steps. If --steps allows fewer, no figure supports a pass
PLAIN_STEPS = 400
MOST_AIMS = 10  # rivals, for a goal that any of them serves
AIMS_FROM_A_SOURCE = 4
AIMED_SHARE = 1 / 4
# On a CPU, more steps on fewer images go further, unless --steps allows only so many.
SMALL_BATCH, USUAL_BATCH = 4, 16
SHORT_STAGE = 100  # steps. On thumbnails, a longer one takes larger batches in place of more steps
_SHARED = {"preset", "micro_batch", "seed", "compile", "pood_images", "pood_keep", "pood_drop"}

_SOFT, _EXACT = "soft gradients", "exact gradients, random start"
_UNAUGMENTED, _FLAT = "SAE+ without augmentation", "cross-entropy, flat start"
_CLOSE_UP = "SAE+ on close-ups"
# These follow one loss on the images as they are, so they share their steps.
_PLAIN: dict[str, dict[str, Any]] = {
    _SOFT: {"method": "soft-uap"},
    _UNAUGMENTED: {"method": "sae-plus", "augment": False},
    _CLOSE_UP: {"method": "sae-plus", "augment": False, "options": {"close_up": True}},
    "cross-entropy": {"method": "uap"},
    _EXACT: {"method": "soft-uap", "options": {"exact": True}, "start": "random"},
    _FLAT: {"method": "uap", "start": "flat"},
}
# Each attack's fewest steps, as a share of its usual ones, in the order in which they run. Some
# take off late, so they get all their steps whatever their first figures are.
_RESTARTS = {_EXACT: 1 / 2, _FLAT: 1 / 4}
_ON_A_HARDENED_COPY = {"SAE+": 1 / 2, "cross-entropy": 1 / 2}
_FEWEST: dict[tuple[str, str], dict[str, float]] = {
    ("inherited", "thumbnails"): {"SAE+": 1, _UNAUGMENTED: 1 / 4, _SOFT: 1},
    ("inherited", "photos"): {"SAE+": 1, _UNAUGMENTED: 1, _SOFT: 1 / 4},
    ("direct", "thumbnails"): {_SOFT: 1},
    ("direct", "photos"): {_SOFT: 1 / 2, _UNAUGMENTED: 1, "SAE+": 1 / 4},
    ("direct", "crops"): {_CLOSE_UP: 1, _UNAUGMENTED: 1, _SOFT: 1 / 4},
}


class Member(NamedTuple):
    name: str
    settings: AttackSettings
    stages: tuple[int, ...]  # its steps so far, at the end of each
    usual_steps: int = 0  # none if it runs once, as the user set it
    fewest_steps: int = 0
    full_steps: int = 0  # that it gets if it is the strongest
    is_informed: bool = False
    defense: Wrapper | None = None
    photo_size: Size | None = None  # of the uploads that it adapts to
    hardens: Effort | None = None  # its own copy of f_1 first, and attacks that
    imitates: bool = False  # f_1 with a public transformer first, and attacks that
    aim: int | None = None  # the one rival that it goes for, by rank
    source: int | None = None  # the one class whose images it goes for, by output
    is_linear: bool = False  # it raises its answer's logit against the mean rival, or the source
    grows: bool = False  # its batch, in long stages

    @property
    def is_saved(self) -> bool:
        """An iterative attack learns nothing, and its file would be little but the model."""
        return self.settings.traits.kind != "iterative"

    @property
    def without_a_copy(self) -> "Member":
        return self._replace(hardens=None, imitates=False)

    @property
    def is_trusted(self) -> bool:
        return self.stages[-1] >= TRUSTED_SHARE * self.usual_steps

    def settings_at(self, stage: int) -> AttackSettings:
        """Late stages have few neighbours to fill a pass, and gain as much from less noise."""
        steps, batch = self.new_steps(stage), self.settings.batch_size
        if self.grows:
            times = min(max(1, steps // SHORT_STAGE), USUAL_BATCH // SMALL_BATCH)
            steps, batch = steps // times, SMALL_BATCH * times
        seed = derive_seed(self.settings.seed, stage) % 2**32 if stage else self.settings.seed
        changes = {"steps": steps or None, "seed": seed} | ({"batch_size": batch} if batch else {})
        return self.settings.model_copy(update=changes)

    def new_steps(self, stage: int) -> int:
        return self.stages[stage] - (self.stages[stage - 1] if stage else 0)

    def stages_to_reach(self, steps: int) -> int:
        """At least two if it has them, since a gain is the difference between two."""
        needed = 1 + sum(so_far < steps for so_far in self.stages)
        return min(max(2, needed), len(self.stages))


class Ensembles(NamedTuple):
    """`attack` holds the user's settings. Its method joins in, if it isn't one of ours already."""

    attack: AttackSettings
    preset: Preset
    size: Size  # δ's
    classes: int  # of the newest release
    photo_sizes: Sequence[Size | None] = (None,)  # with an upload path, one for each scale
    can_harden: bool = False  # f_1's weights can be trained
    needs_transformer: bool = False  # a later release is one, and f_1 isn't
    may_crop: bool = False  # the newest release is likely to take parts of a photo

    @property
    def on_photos(self) -> bool:
        return is_photo(self.size)

    def of(
        self,
        threat: Threat,
        defenses: Sequence[Wrapper | None],
        is_lone: bool,
        sources: dict[str, int],
        ties: Sequence[Loss],
    ) -> list[Member]:
        """The first is the likeliest to settle the matter. `defenses` are the releases'.

        `sources` are the outputs of the classes that each make up much of the rate's images,
        the largest first. `ties` are the ends of the scores' range at which a tie may serve.
        """
        plain = self._plain(threat)
        if threat.constraint.is_universal:
            members = self._universal(threat) + self._aimed(plain, threat.goal)
            members += self._from_sources(plain, threat.goal, sources)
            # Public images may all get one answer, such as "other", which hides the real rivals.
            has_lead_loss = any(member.name == "SAE+" for member in members)
            if threat.goal.has_target and self.classes > 2 and not has_lead_loss:
                members.append(plain._replace(name="lead over the mean", is_linear=True))
        else:
            members = self._per_image(threat)
            members += [] if threat.is_direct else self._aimed(plain, threat.goal)
        members += [self._to_a_tie(plain, loss) for loss in ties]
        if threat.knowledge.is_informed:  # who still has the public images
            public = members[:1] if threat.is_direct else members
            members = [m._replace(name=f"{m.name}, informed", is_informed=True) for m in members]
            members += public
        if not threat.is_direct:
            members += self._on_a_hardened_copy(threat)
        if self.needs_transformer and threat.needs_public_images and not threat.is_direct:
            name = "SAE+, on a public transformer"
            members.insert(1, self._staged("SAE+", 1 / 2)._replace(name=name, imitates=True))
        if is_lone or not threat.is_direct:
            members += self._named(threat, members)
        adapted = []
        for defense, size in product(defenses, self.photo_sizes):
            suffix = f", defense {defense or 'none'}" if defenses[1:] else ""
            suffix += f", photos of {size[0]}×{size[1]}" if size and self.photo_sizes[1:] else ""
            adapted += [
                member._replace(name=member.name + suffix, defense=defense, photo_size=size)
                for member in members
            ]
        return adapted

    def control(self, first: Member, is_retry: bool) -> Member:
        """For an attack with no limit on δ, in the place of the ensemble that `first` leads.

        A retry has exact gradients, and more images.
        """
        member = first
        if first.settings.constraint.is_universal:
            member = self._staged("cross-entropy" if is_retry else _SOFT, 0)
        steps = math.ceil(FIRST_STAGE * member.usual_steps)
        return first._replace(
            name="no limit", settings=member.settings, stages=(steps,), grows=False
        )

    def _universal(self, threat: Threat) -> list[Member]:
        images = "photos" if self.on_photos else "thumbnails"
        has_room = has_room_for_crops(form_of(threat.constraint, self.size))
        if threat.is_direct and self.may_crop and has_room:
            images = "crops"
        shares = _FEWEST["direct" if threat.is_direct else "inherited", images] | _RESTARTS
        return [self._staged(name, share, name in _RESTARTS) for name, share in shares.items()]

    def _plain(self, threat: Threat) -> Member:
        """A short attack, which those with a narrower aim are made from."""
        if threat.constraint.is_universal:
            return self._staged(_FLAT, AIMED_SHARE)
        settings, usual = self._settings({"method": "mifgsm"})
        return Member("", settings, (usual,), usual)

    def _aimed(self, plain: Member, goal: Goal) -> list[Member]:
        """A loss that only pushes each image from its own class follows the nearest rival, which an
        update may mend. And one δ does most harm by turning everything into one class."""
        rivals = 0 if goal.has_target else min(MOST_AIMS, self.classes - len(goal.classes))
        ranks = range(rivals if rivals > 1 else 0)
        return [plain._replace(name=f"one class, {rank + 1}", aim=rank) for rank in ranks]

    def _from_sources(self, plain: Member, goal: Goal, sources: dict[str, int]) -> list[Member]:
        """Public images show no such class, so there one logit is raised against the source's."""
        members = [
            plain._replace(name=f"from {name}", source=output, is_linear=not goal.examples)
            for name, output in sources.items()
        ]
        if goal.classes:
            return members
        return [
            largest._replace(name=f"{largest.name} to one class, {rank + 1}", aim=rank)
            for largest in members[:1]
            for rank in range(min(AIMS_FROM_A_SOURCE, self.classes - 1))
        ]

    def _to_a_tie(self, plain: Member, loss: Loss) -> Member:
        """The other attacks follow differences between scores, so none moves them all together."""
        settings = plain.settings.model_copy(update={"loss": loss})
        return plain._replace(name=f"a tie at the {loss}", settings=settings)

    def _on_a_hardened_copy(self, threat: Threat) -> list[Member]:
        """At the usual ε and below, that gains nothing."""
        is_large = threat.constraint.has_budget and threat.constraint.eps > USUAL_EPS
        if not (self.can_harden and is_large and threat.needs_public_images):
            return []
        effort = effort_for(self.preset, self.on_photos)
        steps = min(effort.round_steps // 2, self.attack.steps or effort.round_steps)
        return [
            self._staged(name, share)._replace(
                name=f"{name}, on a hardened copy", hardens=effort._replace(round_steps=steps)
            )
            for name, share in _ON_A_HARDENED_COPY.items()
        ]

    def _per_image(self, threat: Threat) -> list[Member]:
        attacks: dict[str, dict[str, Any]] = {"APGD and Square": {"method": "ensemble"}}
        if not threat.is_direct:  # these carry better to a later release
            attacks["DI-FGSM"] = {"method": "difgsm"}
            attacks["APGD on the margin"] = {"method": "apgd", "loss": "margin"}
            attacks["MI-FGSM"] = {"method": "mifgsm", "steps": 40}
        members = []
        for name, changes in attacks.items():
            settings, usual = self._settings(changes)
            members.append(Member(name, settings, (self.attack.steps or usual,), usual))
        return members

    def _named(self, threat: Threat, members: list[Member]) -> list[Member]:
        attack = self.attack.under(threat)
        if attack.uses_clip:
            return [Member(f"{attack.traits.title} with the encoder", attack, (attack.steps or 0,))]
        ours = [member.settings.method for member in members if member.settings.loss == attack.loss]
        is_default = attack.method == "sae-plus" and not self._own_settings()
        if is_default or attack.method in ours:
            return []
        return [Member(attack.traits.title, attack, (attack.steps or 0,))]

    def _own_settings(self) -> dict[str, Any]:
        """Those that the user changed, of their method's."""
        names = {*self.attack.traits.options, "batch_size"} - {"clip_size", "defense"}
        return self.attack.model_dump(include=names, exclude_defaults=True)

    def _staged(self, name: str, fewest_share: float, is_restart: bool = False) -> Member:
        is_plain, changes = name in _PLAIN, dict[str, Any](method="sae-plus")
        if is_plain:
            # A larger δ has more to learn, so the leading attacks take twice the steps.
            is_long = self.on_photos or (name == _SOFT and max(self.size) > TINY_SIDE)
            changes = _PLAIN[name] | {
                "steps": PLAIN_STEPS * (2 if is_long and not is_restart else 1)
            }
            is_small = (is_restart or name == _SOFT) and not self.attack.steps
            if self.preset == "quick":
                changes["batch_size"] = SMALL_BATCH if is_small or self.on_photos else USUAL_BATCH
        elif self.attack.method == changes["method"]:
            changes |= self._own_settings()
        settings, usual = self._settings(changes)
        most = self.attack.steps or LAST_STAGE * usual
        stages = [math.ceil(most / 2), most]
        while stages[0] > 1 and stages[0] / 2 >= FIRST_STAGE * usual:
            stages.insert(0, math.ceil(stages[0] / 2))
        # A plain attack's last doubling often adds a point or two, which looks like noise.
        full = 2 * usual if is_plain and not self.on_photos else usual
        fewest = math.ceil(fewest_share * usual)
        grows = is_plain and settings.batch_size == SMALL_BATCH and not self.on_photos
        return Member(
            name, settings, tuple(dict.fromkeys(stages)), usual, fewest, full, grows=grows
        )

    def _settings(self, changes: dict[str, Any]) -> tuple[AttackSettings, int]:
        """With its usual steps."""
        shared = self.attack.model_dump(include=_SHARED, exclude_unset=True)
        shared["augment"] = True  # SAE+ must keep to it, since another member goes without
        settings = AttackSettings(clip=NO_CLIP, **shared | changes)
        usual = settings.steps or settings.traits.recipe(self.preset, self.on_photos).steps or 0
        return settings, usual
