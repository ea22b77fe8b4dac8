"""What hardening cost on clean images, on average and in each class."""

from typing import NamedTuple

import numpy as np

from saecli.common.intervals import paired_difference, z_for
from saecli.data.dataset import by_class
from saecli.data.names import short_name
from saecli.evaluation.bench import Bench
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.result import Check
from saecli.models.heads import NO_ANSWER, is_right

LARGE_DROP = 0.1  # in one class


class Change(NamedTuple):
    before: float
    after: float


class Accuracy(NamedTuple):
    overall: Change
    damaged: dict[str, Change]  # the classes whose paired interval shows a large drop
    images: int

    def checks(self, max_drop: float) -> list[Check]:
        (before, after), checks = self.overall, []
        detail = (
            f"Clean accuracy went from {before:.1%} to {after:.1%} on {self.images:,} images, and "
            f"may fall by {100 * max_drop:g} points."
        )
        is_lost = before - after > max_drop + 1e-9
        detail += " More --steps usually win some back." * is_lost
        checks.append(
            Check(name="max-accuracy-drop", status="failed" if is_lost else "passed", detail=detail)
        )
        for name, (before, after) in self.damaged.items():
            detail = f"Accuracy on {short_name(name)} fell from {before:.0%} to {after:.0%}."
            checks.append(Check(name="class accuracy", status="failed", detail=detail))
        return checks


def compare_accuracy(pair: Lineup) -> Accuracy:
    """Of a model and its hardened copy. A label that hardening has switched on is a mistake too."""
    with Bench(pair) as bench:
        truth, old, new = pair.outputs[0].truth(bench.images), bench.answers(0), bench.answers(1)
    is_new_mistake = (new != old) & (new != truth[:, None]) & (new != NO_ANSWER)
    known = truth >= 0
    was_right = is_right(old, truth)[known]
    now_right = (is_right(new, truth) & ~is_new_mistake[:, 1:].any(1))[known]
    classes = by_class(truth[known])
    z = z_for(0.05 / len(classes))  # so that chance alone fails none of many classes
    damaged = {
        pair.outputs[0].classes[truth[known][members[0]]]: Change(
            was_right[members].mean(), now_right[members].mean()
        )
        for members in classes
        if paired_difference(now_right[members], was_right[members], z)[1] < -LARGE_DROP
    }
    overall = Change(float(was_right.mean()), float(now_right.mean()))
    return Accuracy(overall, damaged, int(np.sum(known)))
