"""A goal on one model: the loss that an attack descends, and how well a finished δ does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.keys import key_of
from cil_export.common.pixels import to_images
from saecli.attacks.first_model import FirstModel
from saecli.attacks.passes import Network, Waiting
from saecli.attacks.pool import PROBE_IMAGES, Pool
from saecli.data.dataset import spread
from saecli.models.contest import CLEAR_MARGIN, Contest, Scores
from saecli.models.differentiable import Differentiable
from saecli.models.heads import is_right, says
from saecli.models.slopes import survey, varying
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.goals import Answers, Goal

MOST_DISAGREEMENT = 0.25  # of the images


class Focus(NamedTuple):
    """A part of a goal, by the model's outputs. One δ may win a part, and nothing of the whole."""

    aim: int | None = None  # the one answer to go for, of several that would do
    source: int | None = None  # the one class whose images are to be moved
    is_linear: bool = False  # the attacker's images show little of it, so the loss never flattens


WHOLE_GOAL = Focus()


@dataclass(frozen=True)
class Objective:
    model: Differentiable
    goal: Goal
    outputs: list[int]  # of the goal's classes
    answerable: Tensor
    named: list[int]  # `outputs`, as places in `answerable`
    truth: Callable[[], Tensor]  # likewise, each pool image's class
    focus: Focus = WHOLE_GOAL  # likewise

    @property
    def key(self) -> str:
        return key_of(self.model.pipeline, self.goal, self.outputs, self.focus)

    @classmethod
    def of(
        cls, model: FirstModel, goal: Goal, outputs: list[int], focus: Focus = WHOLE_GOAL
    ) -> Self:
        for output in outputs:
            model.column_of(output)  # refuses a masked one
        answerable = torch.tensor(model.answerable, device=model.surrogate.device)
        named = [model.answerable.index(output) for output in outputs]

        @cache
        def truth() -> Tensor:
            outputs = torch.tensor(model.true_outputs(np.arange(len(model.pool))))
            return torch.searchsorted(answerable, outputs.to(answerable.device))

        aim, source = (own if own is None else model.answerable.index(own) for own in focus[:2])
        return cls(
            model, goal, outputs, answerable, named, truth, focus._replace(aim=aim, source=source)
        )

    def __call__(self, images: Tensor, indices: Tensor | None = None) -> Contest:
        """`indices` are the images' places in the pool."""
        return self.contest(self.logits(images), indices)

    def loss(
        self,
        of: Callable[[Contest], Tensor],
        images: Tensor,
        indices: Tensor,
        is_soft: bool = False,
    ) -> Waiting:
        """`of(self(images, indices))`, in a pass that other attacks may share."""

        def finish(logits: Tensor) -> Tensor:
            return of(self.contest(self.model.for_each_output(logits)[:, self.answerable], indices))

        network = Network(self.model.surrogate, is_soft)
        return Waiting(network, self.model.through_channel(images), finish)

    def logits(self, images: Tensor) -> Tensor:
        return self.model.answer(images, every_output=True).logits[:, self.answerable]

    def contest(self, logits: Tensor, indices: Tensor | None) -> Contest:
        def truth() -> Tensor:
            if indices is None:
                raise InputError(f"For {self.goal.flag}, call objective(images, indices).")
            return self.truth()[indices]

        aim, source, is_linear = self.focus
        if source is not None and is_linear:
            own = self.named[0] if aim is None else aim
            return Contest(logits[:, own, None], logits[:, source, None], 1)
        if source is not None:
            logits = logits.where((truth() == source)[:, None], logits.detach())
        if aim is not None:
            return Scores(logits, self.model.head, [aim], truth).for_named_classes()
        return self.goal.contest(Scores(logits, self.model.head, self.named, truth))


def try_out(
    model: FirstModel, goal: Goal, outputs: list[int], made: AnyPerturbation, places: np.ndarray
) -> tuple[float, bool]:
    """δ's success on those of the pool's images, and whether onnxruntime bears torch out."""
    pool, pipeline = model.pool, model.pipeline
    pixels = made.apply(pool.images.read(places, pool.size))
    answers, truth = pipeline.answers(pipeline.uploaded(pixels), 0), model.true_outputs(places)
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


def silent_share(objective: Objective, pool: Pool, made: AnyPerturbation) -> float:
    """Of a few pool images that need an attack, those that resist δ and never have a gradient."""
    surrogate = objective.model.surrogate
    if surrogate.slopes == "hidden":  # even if δ fools every image of the pool
        return 1
    places, batch = spread(pool.some(), PROBE_IMAGES), surrogate.batch
    varies = varying(
        objective.model, pool.take(places), objective.answerable.tolist(), objective.named
    )
    silent = attacked = 0
    for part in np.split(places, range(batch, len(places), batch)):
        contest_of = partial(objective.contest, indices=torch.tensor(part, device=pool.device))
        clean, is_flat = pool.images.read(part, pool.size), torch.tensor(True, device=pool.device)
        for pixels in clean, made.apply(clean):
            images = to_images(torch.tensor(pixels)).to(pool.device).requires_grad_()
            logits = objective.logits(images)
            found = survey(images, logits, contest_of, varies, 0, surrogate.slopes)
            is_flat, resists = is_flat & found.is_flat, contest_of(logits).margin() >= 0
            attacked += int(resists.sum()) if pixels is clean else 0
            if not is_flat.any():
                break
        silent += int((is_flat.any(1) & resists).sum())
    return silent / max(1, silent, attacked)
