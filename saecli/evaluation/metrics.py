"""From the models' answers to their rates."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from saecli.common.intervals import chance_agreement, mean_rate_interval, paired_difference, wilson
from saecli.data.dataset import UNLABELLED, ImageSet
from saecli.evaluation.matching import Outputs
from saecli.evaluation.result import Controls, Strength, pack

OTHER_ANSWERS = 5
FEWEST_MISTAKES = 3


@dataclass(frozen=True)
class Answers:
    """One model's outputs for every image, and what they should be compared with."""

    outputs: Outputs
    truth: np.ndarray  # −1 outside the learned classes
    target: int  # −1 if it has no such output
    counted: np.ndarray
    clean: np.ndarray
    noisy: np.ndarray
    perturbed: np.ndarray
    undefended: np.ndarray | None

    def hits(self, answers: np.ndarray) -> np.ndarray:
        return answers == self.target

    def rate(self, answers: np.ndarray) -> float:
        return float(self.hits(answers)[self.counted].mean())

    def accuracy(self, answers: np.ndarray | None, among: np.ndarray) -> float | None:
        if answers is None or not among.any():
            return None
        return float((answers == self.truth)[among].mean())


def measure(answers: Answers, images: ImageSet, not_target: np.ndarray, z: float) -> dict[str, Any]:
    """The fields of a ModelResult that follow from the answers."""
    outputs, truth, counted = answers.outputs, answers.truth, answers.counted
    hits, known = answers.hits(answers.perturbed), truth >= 0
    correct = int((answers.clean == truth).sum())
    strays = Counter(answers.perturbed[counted & ~hits & (answers.perturbed != truth)].tolist())
    labelled = counted & (images.labels != UNLABELLED)
    sizes = np.bincount(images.labels[labelled])
    class_hits = np.bincount(images.labels[labelled], hits[labelled])
    return {
        "asr": answers.rate(answers.perturbed),
        "asr_interval": wilson(int(hits[counted].sum()), int(counted.sum()), z),
        "controls": Controls(clean=answers.rate(answers.clean), noise=answers.rate(answers.noisy)),
        "clean_accuracy": answers.accuracy(answers.clean, known),
        "clean_interval": wilson(correct, int(known.sum()), z) if known.any() else None,
        "chance_accuracy": (
            chance_agreement(truth[known], answers.clean[known]) if known.any() else None
        ),
        "undefended_accuracy": answers.accuracy(answers.undefended, known),
        "target_recall": answers.accuracy(answers.clean, known & (truth == answers.target)),
        "knows_target": bool(answers.target in outputs.learned),
        "classes": len(outputs.learned),
        "classes_sha256": outputs.sha256,
        "asr_by_class": {
            images.class_names[label]: class_hits[label] / sizes[label]
            for label in np.flatnonzero(sizes)
        },
        "other_answers": {
            outputs.classes[output]: count / counted.sum()
            for output, count in strays.most_common(OTHER_ANSWERS)
        },
        "still_correct": answers.accuracy(answers.perturbed, counted) if known.any() else None,
        "mistaken_for_target": _mistaken_for_target(answers),
        "to_unlearned": np.mean(~np.isin(answers.perturbed, outputs.learned)),
        "hits": pack(hits[not_target]),
        "counted": pack(counted[not_target]),
    }


def summarise(measured: list[Answers], not_target: np.ndarray, z: float) -> dict[str, Any]:
    """The fields of a Result that span the models."""
    hits = np.stack([answers.hits(answers.perturbed) for answers in measured])
    counted = np.stack([answers.counted for answers in measured])
    rates = [answers.rate(answers.perturbed) for answers in measured]
    in_all = counted.all(0)
    first = measured[0]
    # Without labels, nothing tells f_1's own classes from the others.
    own = first.counted & (first.truth >= 0) if (first.truth >= 0).any() else first.counted
    return {
        "sasr": np.mean(rates),
        "sasr_interval": mean_rate_interval(hits, counted, z),
        "sasr_after_first": np.mean(rates[1:]) if rates[1:] else None,
        "survival": hits[:, in_all].all(0).mean() if in_all.any() else 0,
        "controls": Controls(
            clean=fmean([answers.rate(answers.clean) for answers in measured]),
            noise=fmean([answers.rate(answers.noisy) for answers in measured]),
        ),
        "advantage_interval": _strength(first, first.counted).lead_interval,
        "strength": _strength(first, own) if own.any() else None,
        "images": int(not_target.sum()),
    }


def _strength(first: Answers, among: np.ndarray) -> Strength:
    hits, *controls = (
        first.hits(own)[among] for own in (first.perturbed, first.clean, first.noisy)
    )
    return Strength(
        asr=hits.mean(),
        control=max(control.mean() for control in controls),
        lead_interval=min(paired_difference(hits, control) for control in controls),
    )


def _mistaken_for_target(answers: Answers) -> dict[str, float]:
    others = (answers.truth >= 0) & (answers.truth != answers.target)
    sizes = np.bincount(answers.truth[others], minlength=1)
    hits = np.bincount(answers.truth[others], answers.hits(answers.clean)[others], minlength=1)
    shares = np.where(hits >= FEWEST_MISTAKES, hits / sizes.clip(1), 0)
    return {answers.outputs.classes[shares.argmax()]: shares.max()} if shares.any() else {}
