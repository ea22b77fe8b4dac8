"""What retraining did on clean images: to accuracy, to each class, and to the other outputs."""

from typing import NamedTuple

import numpy as np

from saecli.common.intervals import paired_difference, rate_interval, z_for
from saecli.common.names import short_name
from saecli.data.dataset import by_class, spread
from saecli.evaluation.bench import Bench
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check
from saecli.models.heads import is_right, says
from saecli.models.weights import other_outputs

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
    new_classes: float | None = None
    all_classes: float | None = None
    has_learned: bool = True  # the new classes, clearly beyond chance

    @property
    def adds_classes(self) -> bool:
        return self.new_classes is not None or not self.has_learned

    def claims(self, max_drop: float) -> list[Check]:
        before, after = self.overall
        is_lost = before - after > max_drop + 1e-9
        detail = (
            f"On {self.images:,} clean images of its classes, accuracy was {before:.1%} and is "
            f"now {after:.1%}. It is allowed to lose {100 * max_drop:.3g} points."
        )
        claims = [
            Check(
                name="max-accuracy-drop",
                status="failed" if is_lost else "passed",
                detail=f"{detail} More --steps usually win some back." if is_lost else detail,
                subject="The change in clean accuracy"
                + (" on the old classes" if self.adds_classes else ""),
                figure=after - before,
                limit=-round(max_drop, 3),
                is_floor=True,
                is_change=True,
            )
        ]
        if self.adds_classes:
            subject = "Accuracy on the new classes is clearly above chance"
            detail = "No test image shows whether the new classes were learned."
            status = "inconclusive"
            if self.new_classes is not None:
                detail = f"Accuracy on the new classes is {self.new_classes:.1%}."
                status = "passed" if self.has_learned else "failed"
            fields = {"subject": subject, "figure": self.new_classes, "detail": detail}
            return [
                *claims,
                Check.model_validate(fields | {"name": "new classes", "status": status}),
            ]
        for name, (before, after) in self.damaged.items():
            claims.append(
                Check(
                    name="class accuracy",
                    status="failed",
                    detail=f"Accuracy on {short_name(name)} fell from {before:.0%} to {after:.0%}.",
                    subject=f"The change in clean accuracy on {short_name(name)}",
                    figure=after - before,
                    limit=-LARGE_DROP,
                    is_floor=True,
                    is_change=True,
                )
            )
        return claims


def compare_accuracy(pair: Releases) -> Accuracy:
    """Of a model and its retrained copy, whose first outputs are the model's."""
    with Bench(pair) as bench:
        gallery = bench.gallery()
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
        return accuracy._replace(has_learned=False)
    lowest = rate_interval(int(now_right[is_new].sum()), int(is_new.sum()))[0]
    return accuracy._replace(
        new_classes=float(now_right[is_new].mean()),
        all_classes=float(now_right[is_old | is_new].mean()),
        has_learned=lowest > 1 / learned,
    )


def _f1(answers: np.ndarray, truth: np.ndarray, output: int) -> float:
    """A class that was answered far too often loses images as that is mended, but gains by this."""
    is_said, is_own = says(answers, [output]) & (truth >= 0), truth == output
    return float(2 * (is_said & is_own).sum() / (is_said.sum() + is_own.sum()))


def drift_claims(pair: Releases) -> list[Check]:
    """That a second head or an embedding still gives what it did."""
    names, pipeline = list(other_outputs(pair.open(0))), pair.pipeline(0)
    if not names:
        return []
    images = pair.sample.fitted_by(pipeline.view.geometry)
    pixels = images.read(spread(np.arange(len(images)), DRIFT_IMAGES), pipeline.size)
    outputs = [pair.open(number).other_outputs(pixels, names) for number in (0, 1)]
    claims = []
    for name, old, new in zip(names, *outputs, strict=True):
        drift = float(np.square(new - old).mean() / max(old.var(0).mean(), 1e-12))
        claims.append(
            Check(
                name="other outputs",
                status="passed" if drift <= MOST_DRIFT else "failed",
                detail=(
                    f"The output {name!r} has moved by {drift:.0%} of its variance. "
                    f"{MOST_DRIFT:.0%} is allowed."
                ),
                subject=f"The change in the output {name!r}",
                figure=drift,
                limit=MOST_DRIFT,
            )
        )
    return claims
