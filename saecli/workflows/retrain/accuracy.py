"""What retraining may cost on clean images: in accuracy, in each class, and in other outputs."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from saecli.common.intervals import rate_interval
from saecli.common.names import short_name
from saecli.data.dataset import spread
from saecli.evaluation.bench import Bench
from saecli.evaluation.forgetting import Forgetting
from saecli.evaluation.gallery import Gallery
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Recalls
from saecli.judge.claims import Claim, Figure, Measured
from saecli.judge.forgetting import drop_claims
from saecli.judge.gate import Bound, Gate
from saecli.models.weights import other_outputs

# The default limits. docs/green.md gives them in words.
HARDENING_LOSS, UPDATE_LOSS_SHARE = 0.03, 0.2
KEPT_IN_HARDENING, KEPT_IN_UPDATE = 0.8, 0.5  # of a class's best
LEARNED_SHARE = 0.15  # of the old accuracy, which each new class's recall must reach
LOOK_ALIKE_SHARE = 0.75
DRIFT_IMAGES = 256
MOST_DRIFT = 0.1  # of another output's variance


class Change(NamedTuple):
    before: float
    after: float


class Accuracy(NamedTuple):
    overall: Change  # on the classes that the original knew
    new_classes: float | None
    all_classes: float | None

    @classmethod
    def of(cls, forgetting: Forgetting) -> "Accuracy":
        after, old = forgetting.after, forgetting.overall
        assert old
        new = {name: own for name, own in after.classes.items() if name not in forgetting.shared}
        on_new = after.model_copy(update={"classes": new}).accuracy
        return cls(Change(old.before, old.after), on_new, after.accuracy)


def accuracy_claims(
    releases: Sequence[Recalls], limits: Gate, splits: Mapping[str, str] = {}
) -> list[Claim]:
    """The last of the releases was trained from the one before it."""
    forgetting = Forgetting(*releases[-2:])
    added = [name for name in forgetting.after.classes if name not in forgetting.shared]
    old = forgetting.overall
    assert old
    overall, of_class = limits.max_accuracy_drop, limits.max_recall_drop
    if overall is None:
        usual = UPDATE_LOSS_SHARE * old.before if added else HARDENING_LOSS
        overall = round(max(usual, min(0.1, 1 / math.sqrt(len(old.is_right)))), 3)
    kept = KEPT_IN_UPDATE if added else KEPT_IN_HARDENING
    best = _best(releases[:-1], forgetting.after)
    for name, new in splits.items():  # the two may share the answers, if neither takes them all
        own, other = best[name], forgetting.after.classes[new]
        best[name] = min(own, max(other.right / other.images, own / 2))
    by_default = partial(_allowed_loss, forgetting, best, kept)
    each = by_default if of_class is None else lambda name: of_class
    claims = drop_claims(forgetting, overall, each, limits.trust_target)
    floor = round(max(LEARNED_SHARE * old.before, 1 / len(forgetting.after.classes)), 3)
    return claims + [_learned(forgetting.after, name, floor) for name in added]


def split_classes(bench: Bench, gallery: Gallery) -> dict[str, str]:
    """By old class, the new one that the release before the newest couldn't tell from it.

    It gave the old name to most of the new class's images, and as often as to the old one's own.
    """
    before, after = bench.releases.outputs[-2:]
    answers = bench.answers(bench.releases.pipeline(-2), gallery)[:, 0]
    was, truth = before.truth(gallery.images), after.truth(gallery.images)
    splits = {}
    for new in np.unique(truth[(was < 0) & (truth >= 0)]):
        given = answers[truth == new]
        old = np.bincount(given + 1).argmax() - 1  # -1 is no answer
        taken, own = (given == old).sum(), answers[was == old]
        is_most = taken > LOOK_ALIKE_SHARE * (len(given) + 1)  # a few images show little
        if is_most and old >= 0 and len(own) and taken / len(given) >= (own == old).mean():
            splits[before.classes[old]] = after.classes[new]
    return splits


def _best(releases: Sequence[Recalls], newest: Recalls) -> dict[str, float]:
    """Each class's recall. One that was answered far too often counts with its lower F1 score."""
    best: dict[str, float] = {}
    for release in releases:
        for name, (own, _) in Forgetting(release, newest).shared.items():
            if own.images:
                f1 = 2 * own.right / (own.images + own.right + own.taken)
                best[name] = max(best.get(name, 0), min(f1, own.right / own.images))
    return best


def _allowed_loss(forgetting: Forgetting, best: dict[str, float], kept: float, name: str) -> float:
    """It is counted from the class's best, so that losses can't add up over several updates."""
    before = forgetting.shared[name][0]
    if not before.images:
        return 0
    margin = min(0.2, 1 / math.sqrt(before.images))  # without it, few images could seldom prove it
    spare = before.right / before.images - kept * best[name]
    return round(max(spare, 1.5 * margin) + margin, 3)


def _learned(release: Recalls, name: str, floor: float) -> Claim:
    own, about = release.classes[name], f"Recall of the new class {short_name(name)}"
    named = "new classes", floor, None, None
    if not own.images:
        return Measured(*named, obstacle="It has no test image.", about=about, bound=Bound.FLOOR)
    found = Figure(own.right / own.images, rate_interval(own.right, own.images))
    detail = (
        f"{about} is {found.value:.1%}, on {own.images:,} images. It must be clearly above "
        f"{100 * floor:g}%. More --steps or more images of it usually help."
    )
    return Measured(*named, about=about, found=found, detail=detail, bound=Bound.FLOOR)


def drift_claims(releases: Releases) -> list[Claim]:
    """That a second head or an embedding of the newest still gives what the one before gave."""
    names, pipeline = list(other_outputs(releases.open(-2))), releases.pipeline(-2)
    if not names:
        return []
    images = releases.sample.fitted_by(pipeline.view.geometry)
    pixels = images.read(spread(np.arange(len(images)), DRIFT_IMAGES), pipeline.size)
    outputs = [releases.open(number).other_outputs(pixels, names) for number in (-2, -1)]
    claims: list[Claim] = []
    for name, old, new in zip(names, *outputs, strict=True):
        drift = float(np.square(new - old).mean() / max(old.var(0).mean(), 1e-12))
        named = "other outputs", MOST_DRIFT, None, None
        about, found = f"The change in the output {name!r}", Figure(drift, (drift, drift))
        detail = (
            f"The output {name!r} has moved by {drift:.0%} of its variance. "
            f"{MOST_DRIFT:.0%} is allowed."
        )
        claims.append(Measured(*named, about=about, found=found, detail=detail))
    return claims
