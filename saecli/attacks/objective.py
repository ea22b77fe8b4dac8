"""A goal on one model: the loss that an attack descends, and how well a finished δ does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.pixels import to_images
from saecli.attacks.first_model import FirstModel
from saecli.data.names import match_classes
from saecli.models.contest import Contest, Scores
from saecli.models.differentiable import Differentiable
from saecli.models.heads import is_right, says
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.goals import Answers, Goal

CLEAR_MARGIN = 0.5  # in logits
MOST_DISAGREEMENT = 0.25  # of the images


@dataclass(frozen=True)
class Objective:
    model: Differentiable
    goal: Goal
    outputs: list[int]  # of the goal's classes
    answerable: Tensor
    named: list[int]  # `outputs`, as places in `answerable`
    truth: Callable[[], Tensor]  # likewise, each pool image's class

    @classmethod
    def of(cls, model: FirstModel, goal: Goal, outputs: list[int]) -> Self:
        for output in outputs:
            model.column_of(output)  # refuses a masked one
        answerable = torch.tensor(model.answerable, device=model.surrogate.device)
        named = [model.answerable.index(output) for output in outputs]

        @cache
        def truth() -> Tensor:
            outputs = torch.tensor(_true_outputs(model, np.arange(len(model.pool))))
            return torch.searchsorted(answerable, outputs.to(answerable.device))

        return cls(model, goal, outputs, answerable, named, truth)

    def __call__(self, images: Tensor, indices: Tensor | None = None) -> Contest:
        """`indices` are the images' places in the pool."""

        def truth() -> Tensor:
            if indices is None:
                raise InputError(f"For {self.goal.flag}, call objective(images, indices).")
            return self.truth()[indices]

        logits = self.model.answer(images, every_output=True).logits[:, self.answerable]
        return self.goal.contest(Scores(logits, self.model.head, self.named, truth))


def try_out(
    model: FirstModel, goal: Goal, outputs: list[int], made: AnyPerturbation, places: np.ndarray
) -> tuple[float, bool]:
    """δ's success on those of the pool's images, and whether onnxruntime bears torch out."""
    pool, pipeline = model.pool, model.pipeline
    pixels = made.apply(pool.images.read(places, pool.size))
    answers, truth = pipeline.answers(pipeline.uploaded(pixels), 0), _true_outputs(model, places)
    hits = goal.hits(Answers(says(answers, outputs), is_right(answers, truth)))
    if pipeline.channel.is_random:
        return float(hits.mean()), True
    with torch.no_grad():
        images = to_images(torch.tensor(pixels)).to(pool.device)
        logits = [model.answer(part, True).logits for part in images.split(model.surrogate.batch)]
    columns = model.answerable
    scores = Scores(
        torch.cat(logits).cpu()[:, columns],
        model.head,
        [columns.index(output) for output in outputs],
        lambda: torch.tensor(np.searchsorted(columns, truth)),
    )
    is_denied = (goal.contest(scores).margin().numpy() < -CLEAR_MARGIN) & ~hits
    return float(hits.mean()), bool(is_denied.mean() <= MOST_DISAGREEMENT)


def _true_outputs(model: FirstModel, places: np.ndarray) -> np.ndarray:
    """An image of no learned class, as public ones are, counts as what the model takes it for."""
    pool, learned = model.pool, np.array(model.learned)
    matches = match_classes(pool.images.class_names, model.classifier.classes())
    labelled = np.array([*matches, -1])[pool.images.labels[places]]
    logits = pool.map(lambda x: model.answer(x).logits, model.surrogate.batch, "", among=places)
    return np.where(np.isin(labelled, learned), labelled, learned[logits.argmax(1).numpy()])
