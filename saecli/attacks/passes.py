"""Many attacks' images in one pass through a network, each attack a row of the batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from saecli.models.soft_gradients import SoftGradients
from saecli.models.surrogate import Surrogate


class Network(NamedTuple):
    surrogate: Surrogate
    is_soft: bool = False  # its gradients

    @property
    def is_in_bfloat16(self) -> bool:
        """Rounding flips some ReLUs, which only exact gradients notice."""
        return self.is_soft and self.surrogate.bears_bfloat16

    def logits(self, images: Tensor) -> Tensor:
        softening = SoftGradients() if self.is_soft else nullcontext()
        with softening, self.surrogate.in_bfloat16(self.is_in_bfloat16):
            return self.surrogate(images).logits


class Waiting(NamedTuple):
    """A loss that lacks only a network's logits for these images."""

    network: Network
    images: Tensor
    finish: Callable[[Tensor], Tensor]


Loss = Tensor | Waiting  # one for each image
Pass = Callable[[Network, Tensor], Tensor]  # from images to their logits


def computed(losses: Sequence[Loss], logits_of: Pass = Network.logits) -> list[Tensor]:
    """With one pass for each network."""
    done = {row: loss for row, loss in enumerate(losses) if isinstance(loss, Tensor)}
    waiting = {row: loss for row, loss in enumerate(losses) if isinstance(loss, Waiting)}
    for network in dict.fromkeys(loss.network for loss in waiting.values()):
        rows = {row: loss for row, loss in waiting.items() if loss.network == network}
        images = [loss.images for loss in rows.values()]
        logits = logits_of(network, torch.cat(images))
        for row, own in zip(rows, logits.split([*map(len, images)]), strict=True):
            done[row] = rows[row].finish(own)
    return [done[row] for row in range(len(losses))]
