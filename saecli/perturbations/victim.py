"""The release inside a stored per-image attack, with gradients if it has any."""

import math
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import free_memory
from cil_export.common.pixels import to_images
from saecli.models.classifier import OnnxClassifier
from saecli.models.contest import Contest, Scores
from saecli.models.costs import largest_batch, saved_bytes
from saecli.models.differentiable import Differentiable, real_logits
from saecli.models.pipeline import Pipeline
from saecli.models.slopes import Survey, survey, varying
from saecli.models.spec import ModelIO, ModelSpec
from saecli.models.surrogate import Unattackable
from saecli.models.surrogate_checks import checked_surrogate
from saecli.perturbations.iteration import Iteration
from saecli.threats.channel import Channel

CHECK_IMAGES = 16
DRAWS = 20  # of a random defense, averaged in every step. With one, an attack stalls early
CPU_BATCH_PIXELS = 2**16
LARGEST_BATCH = 1024


class Victim:
    """`truth` is each image's right answer, as a place in the plan's answerable outputs."""

    def __init__(
        self, graph: bytes, plan: Iteration, device: torch.device, provider: str, pixels: np.ndarray
    ) -> None:
        """`pixels` are images to check the rebuilt model on."""
        self.plan, self.device, size = plan, device, (pixels.shape[1], pixels.shape[2])
        self._folder, model = _opened(graph, plan.io, plan.labels, provider)
        channel = Channel(upload=plan.upload, defense=plan.defense)
        self.pipeline = Pipeline(model, size, channel, plan.photo_size)
        self.draws = DRAWS if channel.is_random else 1
        self.named = [plan.answerable.index(output) for output in plan.outputs]
        self.differentiable: Differentiable | None = None
        self.batch = plan.micro_batch or max(2, CPU_BATCH_PIXELS // math.prod(size) // self.draws)
        try:
            surrogate = checked_surrogate(model, pixels[:CHECK_IMAGES], self.batch, device=device)
        except Unattackable:
            if plan.optimiser != "ensemble":  # which has attacks that need no gradient
                raise
            return
        self.differentiable = Differentiable(
            self.pipeline, surrogate, list(plan.answerable), is_per_image=True
        )
        probe = to_images(torch.tensor(pixels[:CHECK_IMAGES])).to(device)
        self.varies = varying(self.differentiable, probe, list(plan.answerable), self.named)
        free = free_memory(device)
        if free and not plan.micro_batch:
            self.batch = largest_batch(self._bytes_for, free, LARGEST_BATCH)

    def contest(self, images: Tensor, truth: Tensor) -> Contest:
        return self._contest(self._logits(images), truth)

    def survey(self, pixels: np.ndarray, truth: Tensor, bound: float) -> Survey:
        assert self.differentiable
        parts, slopes = [], self.differentiable.surrogate.slopes
        for places in torch.arange(len(pixels)).split(self.batch):
            images = to_images(torch.tensor(pixels)[places].to(self.device)).requires_grad_()
            contest_of = partial(self._contest, truth=truth[places].to(self.device))
            logits = self._logits(images)
            parts.append(survey(images, logits, contest_of, self.varies, bound, slopes))
        return Survey(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    def real_contest(self, pixels: np.ndarray, truth: Tensor) -> Contest:
        return self._contest(self._real_logits(pixels), truth)

    def own_answers(self, pixels: np.ndarray) -> Tensor:
        return self._real_logits(pixels).argmax(1)

    def _logits(self, images: Tensor) -> Tensor:
        assert self.differentiable
        count = len(images)
        if images.is_cuda:  # batches shrink as images break, and cuDNN plans anew for each shape
            spare = max(0, min(self.batch, 2 ** (count - 1).bit_length()) - count)
            images = torch.cat([images, images[:1].detach().expand(spare, -1, -1, -1)])
        copies = images.repeat(self.draws, 1, 1, 1) if self.draws > 1 else images
        return self._averaged(self.differentiable.answer(copies).logits)[:count]

    def _real_logits(self, pixels: np.ndarray) -> Tensor:
        copies = np.tile(pixels, (self.draws, 1, 1, 1)) if self.draws > 1 else pixels
        return self._averaged(real_logits(self.pipeline, copies)[:, self.plan.answerable])

    def _contest(self, logits: Tensor, truth: Tensor) -> Contest:
        head = self.pipeline.model.head
        return self.plan.goal.contest(Scores(logits, head, self.named, lambda: truth))

    def _averaged(self, logits: Tensor) -> Tensor:
        """The mean probability stands for the vote (Salman et al., 2019)."""
        if self.draws == 1:
            return logits
        each_draw, head = logits.unflatten(0, (self.draws, -1)), self.pipeline.model.head
        if head.problem_type == "multi-label" or head.squashed_by == "Sigmoid":
            return each_draw.mean(0)
        return each_draw.log_softmax(2).logsumexp(0)

    def _bytes_for(self, count: int) -> int:
        images = torch.zeros(count, 3, *self.pipeline.size, device=self.device, requires_grad=True)
        truth = torch.zeros(count, dtype=torch.long, device=self.device)
        return saved_bytes(lambda: self.contest(images, truth))


@lru_cache(maxsize=2)
def _opened(
    graph: bytes, io: ModelIO, labels: tuple[str, ...] | None, provider: str
) -> tuple[TemporaryDirectory[str], OnnxClassifier]:
    """The model's file lasts as long as its folder is held."""
    folder = TemporaryDirectory()
    path = Path(folder.name, "surrogate.onnx")
    path.write_bytes(graph)
    return folder, OnnxClassifier(ModelSpec(path, labels, io), provider)
