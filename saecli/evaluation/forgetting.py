"""Which clean images each release gets right, class by class, so that any two can be paired."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cil_export.common.keys import key_of
from saecli.common.intervals import Interval, paired_loss
from saecli.common.names import match_classes
from saecli.data.dataset import ImageSet, by_class
from saecli.evaluation.bench import Bench
from saecli.evaluation.gallery import Gallery
from saecli.evaluation.meanings import FEWEST_MISTAKES, PLAIN_RECALL, SWAPPED_SHARE
from saecli.evaluation.result import ClassRecall, Recalls, pack, unpack
from saecli.models.heads import is_right


def measure_recalls(bench: Bench, gallery: Gallery, numbers: range) -> tuple[Recalls, ...]:
    """Of the releases of those numbers."""
    releases, newest = bench.releases, bench.releases.pipeline(len(bench.releases) - 1)
    take = gallery.clean(newest.view).take
    each = (pixels for places in gallery.chunks(newest.size) for pixels in take(places))
    hashes = np.array([hashlib.sha256(pixels.data).hexdigest() for pixels in each])
    order, measured = hashes.argsort(kind="stable"), []  # so that the files' order doesn't matter
    for number in numbers:
        pipeline, outputs = releases.pipeline(number), releases.outputs[number]
        answers, truth = bench.answers(pipeline, gallery), outputs.truth(gallery.images)
        right = is_right(answers, truth)
        members = {truth[order[own[0]]]: order[own] for own in by_class(truth[order])}
        wrong = answers[(truth >= 0) & (answers[:, 0] >= 0) & (answers[:, 0] != truth), 0]
        taken, classes = np.bincount(wrong, minlength=len(outputs.classes)), {}
        untested = set(releases.untested[number])
        for output in outputs.learned:
            places = members.get(output, order[:0])
            classes[outputs.classes[output]] = ClassRecall(
                images=len(places),
                right=right[places].sum(),
                taken=taken[output],
                answers=pack(right[places]),
                images_sha256=key_of(hashes[places].tolist()),
                is_untested=outputs.classes[output] in untested,
                seems_to_mean=_other_meaning(gallery.images, answers, output, right[places]),
            )
        measured.append(
            Recalls(
                release=releases.names[number],
                as_fed=pipeline.model.as_fed,
                problem_type=pipeline.model.head.problem_type,
                threshold=pipeline.model.head.threshold,
                defense=pipeline.defenses,
                pipeline=pipeline.key,
                classes=classes,
            )
        )
    return tuple(measured)


def _other_meaning(
    images: ImageSet, answers: np.ndarray, output: int, is_right: np.ndarray
) -> str | None:
    """A forgotten class's output goes to hardly any image. A misnamed one goes to another class."""
    if not len(is_right) or is_right.mean() >= PLAIN_RECALL:
        return None
    sizes = np.bincount(images.labels + 1)[1:]
    taken = np.bincount(images.labels + 1, answers[:, 0] == output)[1:]
    is_rival = taken >= np.maximum(FEWEST_MISTAKES, (is_right.mean() + SWAPPED_SHARE) * sizes)
    return images.class_names[is_rival.argmax()] if is_rival.any() else None


class Loss(NamedTuple):
    """Whether each of the same images was right, and is."""

    was_right: np.ndarray
    is_right: np.ndarray

    @property
    def before(self) -> float:
        return float(self.was_right.mean())

    @property
    def after(self) -> float:
        return float(self.is_right.mean())

    @property
    def drop(self) -> float:
        return round(self.before - self.after, 9)

    @property
    def interval(self) -> Interval:
        return paired_loss(self.was_right, self.is_right)

    @property
    def newly_wrong(self) -> float:
        """As a share of all the images."""
        return float((self.was_right & ~self.is_right).mean())


class Forgetting:
    """From one release to another, on the classes that both have."""

    def __init__(self, before: Recalls, after: Recalls, *, since: int | None = None) -> None:
        """`since` is the place of `before` among the releases, from the end, if it is one."""
        self.before, self.after, self.since = before, after, since
        earlier = list(before.classes.values())
        places = match_classes(list(after.classes), list(before.classes))
        self.shared = {
            name: (earlier[place], own)
            for (name, own), place in zip(after.classes.items(), places, strict=True)
            if place >= 0
        }
        self.unpaired = [
            name
            for name, (old, new) in self.shared.items()
            if old.images_sha256 != new.images_sha256
        ]

    @classmethod
    def of(cls, releases: Sequence[Recalls], baseline: Recalls | None) -> "Forgetting | None":
        """Since the baseline, or else since the last release that isn't the newest once more."""
        if baseline and releases:
            return cls(baseline, releases[-1])
        if len(releases) < 2:
            return None
        places = range(-2, -len(releases) - 1, -1)
        since = next((n for n in places if releases[n].pipeline != releases[-1].pipeline), -2)
        return cls(releases[since], releases[-1], since=since)

    @cached_property
    def by_class(self) -> dict[str, Loss]:
        """Worst first. A class without the same images on both sides is left out."""
        losses = {
            name: Loss(*(unpack(own.answers, own.images) for own in pair))
            for name, pair in self.shared.items()
            if pair[1].images and name not in self.unpaired
        }
        return dict(sorted(losses.items(), key=lambda item: -item[1].drop))

    @cached_property
    def overall(self) -> Loss | None:
        if self.unpaired or not self.by_class:
            return None
        return Loss(*map(np.concatenate, zip(*self.by_class.values(), strict=True)))
