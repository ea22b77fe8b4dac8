"""What retraining did on clean images: to accuracy, to each class, and to the other outputs."""

from typing import NamedTuple

import numpy as np

from saecli.common.intervals import Interval, paired_difference, rate_interval, z_for
from saecli.common.names import short_name
from saecli.data.dataset import by_class, spread
from saecli.evaluation.bench import Bench
from saecli.evaluation.releases import Releases
from saecli.judge.claims import Claim, Figure, Measured, MeasuredChange
from saecli.judge.gate import Bound
from saecli.models.heads import is_right, says
from saecli.models.weights import other_outputs
from saecli.threats.goals import WrongAnswer

LARGE_DROP = 0.1  # in one class
DRIFT_IMAGES = 256
MOST_DRIFT = 0.1  # of another output's variance


class Change(NamedTuple):
    before: float
    after: float


class Accuracy(NamedTuple):
    overall: Change  # on the classes that the original knew
    damaged: dict[str, Change]  # the classes that clearly lost much, and whose F1 fell
    images: int
    chance: float | None = None  # of a right answer by guessing, if there are new classes
    new_classes: float | None = None
    new_interval: Interval = (0, 1)
    all_classes: float | None = None

    def claims(self, max_drop: float) -> list[Claim]:
        before, after = self.overall
        detail = (
            f"On {self.images:,} clean images of its classes, accuracy was {before:.1%} and is "
            f"now {after:.1%}. It is allowed to lose {100 * max_drop:.3g} points."
        )
        if before - after > max_drop:
            detail += " More --steps usually win some back."
        scope = "" if self.chance is None else " on the old classes"
        claims = [_loses_at_most("max_accuracy_drop", max_drop, self.overall, scope, detail)]
        if self.chance is not None:
            return [*claims, self._has_learned(self.chance)]
        for name, change in self.damaged.items():
            scope = f" on {short_name(name)}"
            detail = f"Accuracy{scope} fell from {change.before:.0%} to {change.after:.0%}."
            claims.append(_loses_at_most("class accuracy", LARGE_DROP, change, scope, detail))
        return claims

    def _has_learned(self, chance: float) -> Claim:
        found, detail = None, "No test image shows whether the new classes were learned."
        if self.new_classes is not None:
            found = Figure(self.new_classes, self.new_interval)
            detail = f"Accuracy on the new classes is {self.new_classes:.1%}. It must beat chance."
        about = "Accuracy on the new classes"
        named = "new classes", round(chance, 3), None, None
        return Measured(*named, about=about, found=found, detail=detail, bound=Bound.FLOOR)


def _loses_at_most(setting: str, most: float, change: Change, scope: str, detail: str) -> Claim:
    gain = round(change.after - change.before, 9)
    about, found = f"The change in clean accuracy{scope}", Figure(gain, (gain, gain))
    named = setting, -round(most, 3), None, None
    return MeasuredChange(*named, about=about, found=found, detail=detail, bound=Bound.FLOOR)


def compare_accuracy(bench: Bench) -> Accuracy:
    """Of a model and its retrained copy, whose first outputs are the model's."""
    pair, gallery = bench.releases, bench.gallery(WrongAnswer())
    old, new = (bench.answers(pair.pipeline(number), gallery) for number in (0, 1))
    truth, new_truth = (outputs.truth(gallery.images) for outputs in pair.outputs)
    is_old, is_new = truth >= 0, (truth < 0) & (new_truth >= 0)
    was_right, now_right = is_right(old, truth), is_right(new, new_truth)
    classes = [np.flatnonzero(is_old)[members] for members in by_class(truth[is_old])]
    z, damaged = z_for(0.05 / len(classes)), {}  # so that chance alone fails none of many classes
    for members in classes:
        has_fallen = paired_difference(now_right[members], was_right[members], z)[1] < -LARGE_DROP
        output = truth[members[0]]
        if has_fallen and _f1(new, truth, output) < _f1(old, truth, output):
            name = pair.outputs[0].classes[output]
            damaged[name] = Change(was_right[members].mean(), now_right[members].mean())
    overall = Change(float(was_right[is_old].mean()), float(now_right[is_old].mean()))
    accuracy, learned = Accuracy(overall, damaged, int(is_old.sum())), len(pair.outputs[1].learned)
    if learned == len(pair.outputs[0].learned):
        return accuracy
    if not is_new.any():
        return accuracy._replace(chance=1 / learned)
    return accuracy._replace(
        chance=1 / learned,
        new_classes=float(now_right[is_new].mean()),
        new_interval=rate_interval(int(now_right[is_new].sum()), int(is_new.sum())),
        all_classes=float(now_right[is_old | is_new].mean()),
    )


def _f1(answers: np.ndarray, truth: np.ndarray, output: int) -> float:
    """A class that was answered far too often loses images as that is mended, but gains by this."""
    is_said, is_own = says(answers, [output]) & (truth >= 0), truth == output
    return float(2 * (is_said & is_own).sum() / (is_said.sum() + is_own.sum()))


def drift_claims(pair: Releases) -> list[Claim]:
    """That a second head or an embedding still gives what it did."""
    names, pipeline = list(other_outputs(pair.open(0))), pair.pipeline(0)
    if not names:
        return []
    images = pair.sample.fitted_by(pipeline.view.geometry)
    pixels = images.read(spread(np.arange(len(images)), DRIFT_IMAGES), pipeline.size)
    outputs = [pair.open(number).other_outputs(pixels, names) for number in (0, 1)]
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
