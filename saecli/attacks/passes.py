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


class Waiting(NamedTuple):
    """A loss that lacks only a network's logits for these images."""

    network: Network
    images: Tensor
    finish: Callable[[Tensor], Tensor]


Loss = Tensor | Waiting  # one for each image


def computed(losses: Sequence[Loss]) -> list[Tensor]:
    """With one pass for each network."""
    done = {row: loss for row, loss in enumerate(losses) if isinstance(loss, Tensor)}
    waiting = {row: loss for row, loss in enumerate(losses) if isinstance(loss, Waiting)}
    for network in dict.fromkeys(loss.network for loss in waiting.values()):
        rows = {row: loss for row, loss in waiting.items() if loss.network == network}
        images = [loss.images for loss in rows.values()]
        with SoftGradients() if network.is_soft else nullcontext():
            logits = network.surrogate(torch.cat(images)).logits
        for row, own in zip(rows, logits.split([*map(len, images)]), strict=True):
            done[row] = rows[row].finish(own)
    return [done[row] for row in range(len(losses))]
