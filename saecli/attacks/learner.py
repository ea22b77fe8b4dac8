"""What the attack loop trains: a δ, or a network."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from saecli.attacks.passes import Loss, Network


class Batch(NamedTuple):
    clean: Tensor
    indices: Tensor  # in the pool
    drawn: Tensor  # each image's row of `Learner.draw`
    start: int = 0  # its first image's place in the whole batch


class Sampling(NamedTuple):
    """The images that a costly term sees."""

    stride: int = 1  # every so-manyth of a batch
    among: np.ndarray | None = None  # those places hold only these images of the pool


class Learner(nn.Module):
    """All that training changes is in the state dictionary, so resuming needs no code."""

    weights: dict[str, float]  # by term, in the order of `losses`
    keep: np.ndarray | None = None  # the pool's images to train on, as a mask or indices
    job = "Attacking"
    sampling = Sampling()
    warm_up = 0.0  # the share of the steps over which the rate first rises
    penalties: tuple[str, ...] = ()  # terms that have a gradient whatever the networks do
    serves_all_targets = False  # then it is trained once, and only `product` differs
    keeps_checkpoint = False  # of its last step, since more work follows it
    variant: object = None  # plain values that it derived, and that its result depends on
    facts: Mapping[str, object] = {}  # the settings that it chose, which the file records
    network: Network | None = None  # that its losses wait for, if others may share the pass

    def optimisers(self, rate: float) -> list[Optimizer]:
        """Each with one group of parameters."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> Iterator[Loss]:
        """Each term's loss for each image. One at a time, so that they share the memory."""
        raise NotImplementedError

    def product(self) -> Tensor | nn.Module:
        """δ, or a module from clean to perturbed images."""
        raise NotImplementedError

    def trained_by(self, term: str) -> list[nn.Parameter]:
        return list(self.parameters())

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Randomness that must not depend on the micro-batch."""
        return torch.empty(count, 0)

    def adjust_gradients(self, gradients: dict[str, list[Tensor]]) -> None:
        """Change each term's in place, before they are summed."""

    def after_step(self, ends_epoch: bool) -> None:
        pass
