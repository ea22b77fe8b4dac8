"""From the models' answers to their rates. Answers are as `Head.answers` gives them."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from saecli.common.intervals import (
    chance_agreement,
    mean_rate_interval,
    paired_difference,
    rate_interval,
)
from saecli.data.dataset import UNLABELLED, ImageSet
from saecli.evaluation.matching import Outputs
from saecli.evaluation.result import Confusion, Controls, Strength, pack
from saecli.models.heads import is_right, says
from saecli.threats.goals import Answers, Goal

OTHER_ANSWERS = 5
CONFUSIONS = 8


@dataclass(frozen=True)
class Trial:
    """One model's answers on the images that an attack is tried on."""

    outputs: Outputs
    goal: Goal
    images: ImageSet
    wanted: list[int]  # the outputs of the goal's classes
    truth: np.ndarray  # −1 outside the learned classes
    counted: np.ndarray
    clean: np.ndarray
    noisy: np.ndarray
    perturbed: np.ndarray
    sources: np.ndarray  # which try each row of `perturbed` is from, counted from 1; 0 if clean

    @classmethod
    def of(
        cls,
        outputs: Outputs,
        goal: Goal,
        images: ImageSet,
        counted: np.ndarray,
        passes: list[np.ndarray],
    ) -> "Trial":
        """`passes` are the answers to the clean images, to the control, and to each try."""
        clean, noisy, *tries = passes
        wanted, truth = outputs.outputs_of(goal.classes), outputs.truth(images)
        trial = cls(outputs, goal, images, wanted, truth, counted, clean, noisy, clean, truth)
        hits = np.array([trial.hits(answers) for answers in (clean, *tries)])
        hits[0] &= goal.counts_clean_hits
        sources = np.where(hits.any(0), hits.argmax(0), 1)
        perturbed = np.array([clean, *tries])[sources, np.arange(len(clean))]
        noisy = np.where(hits[0, :, None], clean, noisy)
        return replace(trial, noisy=noisy, perturbed=perturbed, sources=sources)

    def hits(self, answers: np.ndarray) -> np.ndarray:
        return self.goal.hits(Answers(says(answers, self.wanted), is_right(answers, self.truth)))

    def rate(self, answers: np.ndarray) -> float:
        return float(self.hits(answers)[self.counted].mean())

    def answer_name(self, one_image: np.ndarray) -> str:
        return self.outputs.name_of(self.shown(one_image)[0])

    def shown(self, answers: np.ndarray) -> np.ndarray:
        """One answer for each image: the goal's class if that is on, or else the top one."""
        is_wanted = says(answers, self.wanted) & ~np.isin(answers[:, 0], self.wanted)
        return np.where(is_wanted, (self.wanted or [0])[0], answers[:, 0])


def clean_figures(
    outputs: Outputs,
    wanted: list[int],
    truth: np.ndarray,
    answers: np.ndarray,
    undefended: np.ndarray | None,
    z: float,
) -> dict[str, Any]:
    """The fields of a ModelResult that need no attack."""
    known, right, answered = truth >= 0, is_right(answers, truth), says(answers, wanted)
    is_own, has_labels = np.isin(truth, wanted), known.any()
    return {
        "clean_accuracy": _share(right, known),
        "clean_interval": rate_interval(int(right.sum()), int(known.sum()), z)
        if has_labels
        else None,
        # Shifted, so that no answer is one more class.
        "chance_accuracy": (
            chance_agreement(truth[known] + 1, answers[known, 0] + 1) if has_labels else None
        ),
        "undefended_accuracy": (
            None if undefended is None else _share(is_right(undefended, truth), known)
        ),
        "target_recall": _share(answered, is_own),
        "knows_target": bool(np.isin(wanted, outputs.learned).any()),
        "top_interval": rate_interval(
            int((answers[known, 0] == truth[known]).sum()), int(known.sum()), z
        ),
        "classes_sha256": outputs.sha256,
    }


def attack_figures(trial: Trial, is_tried: np.ndarray, z: float) -> dict[str, Any]:
    """The fields of a ModelResult that follow from the attack."""
    outputs, images, truth, counted = trial.outputs, trial.images, trial.truth, trial.counted
    hits, shown = trial.hits(trial.perturbed), trial.shown(trial.perturbed)
    right = is_right(trial.perturbed, truth)
    strays = Counter(shown[counted & ~says(trial.perturbed, trial.wanted) & ~right].tolist())
    labelled = counted & (images.labels != UNLABELLED)
    sizes = np.bincount(images.labels[labelled])
    class_hits = np.bincount(images.labels[labelled], hits[labelled])
    is_astray = labelled & (truth >= 0) & (shown != truth)  # other classes were never right
    moves = Counter(zip(images.labels[is_astray].tolist(), shown[is_astray].tolist(), strict=True))
    return {
        "asr": trial.rate(trial.perturbed),
        "asr_interval": rate_interval(int(hits[counted].sum()), int(counted.sum()), z),
        "controls": Controls(clean=trial.rate(trial.clean), noise=trial.rate(trial.noisy)),
        "asr_by_class": {
            images.class_names[label]: class_hits[label] / sizes[label]
            for label in np.flatnonzero(sizes)
        },
        "other_answers": {
            outputs.name_of(output): count / counted.sum()
            for output, count in strays.most_common(OTHER_ANSWERS)
        },
        "confusions": [
            Confusion(
                true_class=images.class_names[label],
                answer=outputs.name_of(output),
                images=count,
                out_of=sizes[label],
            )
            for (label, output), count in moves.most_common(CONFUSIONS)
        ],
        "images": int(counted.sum()),
        "needed_no_attack": int(trial.hits(trial.clean)[counted].sum()),
        "attacked_accuracy": _share(right, truth >= 0),
        "still_correct": _share(right, counted) if (truth >= 0).any() else None,
        "to_unlearned": np.mean((shown >= 0) & ~np.isin(shown, outputs.learned)),
        "hits": pack(hits[is_tried]),
        "counted": pack(counted[is_tried]),
        "learned": pack(truth[is_tried] >= 0),
    }


def summarise(trials: list[Trial], is_tried: np.ndarray, z: float) -> dict[str, Any]:
    """The fields of a Result that span the models."""
    hits = np.stack([trial.hits(trial.perturbed) for trial in trials])
    counted = np.stack([trial.counted for trial in trials])
    rates, first = [trial.rate(trial.perturbed) for trial in trials], trials[0]
    # Without labels, nothing tells f_1's own classes from the others.
    is_learned = first.counted & (first.truth >= 0) if (first.truth >= 0).any() else first.counted
    return {
        "sasr": np.mean(rates),
        "sasr_interval": mean_rate_interval(hits, counted, z),
        "sasr_after_first": np.mean(rates[1:]) if rates[1:] else None,
        "survival": _share(hits.min(0), counted.min(0)) or 0,
        "controls": Controls(
            clean=fmean([trial.rate(trial.clean) for trial in trials]),
            noise=fmean([trial.rate(trial.noisy) for trial in trials]),
        ),
        "advantage_interval": _lead(first, first.counted),
        "strength": _strength(first, is_learned) if is_learned.any() else None,
        "images": int(is_tried.sum()),
    }


def _share(flags: np.ndarray, among: np.ndarray) -> float | None:
    return float(flags[among].mean()) if among.any() else None


def _lead(trial: Trial, among: np.ndarray) -> tuple[float, float]:
    hits, controls = trial.hits(trial.perturbed), map(trial.hits, (trial.clean, trial.noisy))
    return min(paired_difference(hits[among], control[among]) for control in controls)


def _strength(trial: Trial, among: np.ndarray) -> Strength:
    return Strength(
        asr=trial.hits(trial.perturbed)[among].mean(),
        control=max(trial.hits(control)[among].mean() for control in (trial.clean, trial.noisy)),
        lead_interval=_lead(trial, among),
    )
