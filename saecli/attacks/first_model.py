"""f_1 as an attack sees it: differentiable, and behind the channel that it adapts to."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.images import Size
from cil_export.common.keys import key_of
from cil_export.common.pixels import to_images
from saecli.attacks.pool import Pool
from saecli.common.names import match_classes
from saecli.models.differentiable import Differentiable, for_each_class
from saecli.models.pipeline import Pipeline
from saecli.models.surrogate import Surrogate, Unattackable

# A mask is −∞, or a number such as −1e4: far below the top score, and by the same on any image.
MASKED_GAP = 5000
MASKED_VARIATION = 0.01  # of that gap


class FirstModel(Differentiable):
    """`learned` and `answerable` leave out any outputs that the model's own graph masks."""

    def __init__(self, pipeline: Pipeline, surrogate: Surrogate, pool: Pool) -> None:
        self.classifier, self.pool = pipeline.model, pool
        probe = to_images(torch.from_numpy(pool.probe)).to(pool.device)
        images = torch.cat([probe, torch.zeros_like(probe[:1]), torch.ones_like(probe[:1])])
        is_masked = _is_masked(for_each_class(surrogate(images).logits, self.classifier.head))
        self.learned = [n for n in self.classifier.learned().tolist() if not is_masked[n]]
        self.answerable = [n for n in pipeline.answerable if not is_masked[n]]
        super().__init__(pipeline, surrogate, self.learned)
        self._resized: dict[Size, Differentiable | None] = {}
        self._truths: dict[bytes, np.ndarray] = {}

    @property
    def key(self) -> str:
        return key_of(self.pipeline, self.pool)

    def at(self, size: Size) -> Differentiable | None:
        """For images of another size, if its graph allows that."""
        if size not in self._resized:
            try:
                surrogate = self.surrogate.at(size)
            except Unattackable:
                return self._resized.setdefault(size)
            self._resized[size] = Differentiable(self.pipeline, surrogate, self.learned)
        return self._resized[size]

    def stages(self) -> list[str]:
        return self.surrogate.stages()

    def read_layers(self, *names: str) -> None:
        self.surrogate.read_layers(*names)

    def column_of(self, target: int) -> int:
        """Among the logits that `answer` gives."""
        if target not in self.learned:
            raise InputError(
                f"{self.classifier.path} masks {self.classifier.classes()[target]!r}, so it hasn't "
                "learned it. Say which classes it has with `learned` in a sequence file."
            )
        return self.learned.index(target)

    def true_outputs(self, places: np.ndarray) -> np.ndarray:
        """Of those pool images. One of no learned class counts as what the model takes it for."""
        if places.tobytes() not in self._truths:
            pool, learned = self.pool, np.array(self.learned)
            matches = match_classes(pool.images.class_names, self.classifier.classes())
            labelled = np.array([*matches, -1])[pool.images.labels[places]]
            # Behind a random defense, it mustn't matter which attack asks first.
            with torch.random.fork_rng([pool.device] if pool.device.type == "cuda" else []):
                torch.manual_seed(0)
                batch = self.surrogate.batch
                logits = pool.map(lambda x: self.answer(x).logits, batch, "", among=places)
            own = learned[logits.argmax(1).numpy()]
            self._truths[places.tobytes()] = np.where(np.isin(labelled, learned), labelled, own)
        return self._truths[places.tobytes()]

    @cached_property
    def logit_spread(self) -> float:
        """How far f_1's logits typically move from one POOD image to another."""
        sample, batch = self.pool.some(), self.surrogate.batch
        parts = np.split(sample, range(batch, len(sample), batch))
        logits = torch.cat([self.surrogate(self.pool.take(part)).logits for part in parts])
        logits = for_each_class(logits, self.head)[:, self.learned]
        leads = logits - logits.mean(1, keepdim=True)
        deviation = leads.var(0, correction=0).mean().sqrt().item()
        if not deviation > 0:
            raise InputError(
                f"{self.classifier.path} gives every POOD image the same scores. Give more images "
                "as --pood, and check its preprocessing with saecli inspect."
            )
        return deviation


def _is_masked(logits: Tensor) -> list[bool]:
    nearest, farthest = (logits.amax(1, keepdim=True) - logits).aminmax(dim=0)
    return ((nearest > MASKED_GAP) & (nearest >= (1 - MASKED_VARIATION) * farthest)).tolist()
