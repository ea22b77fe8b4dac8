"""Whether an attack worked on the one model that it saw. A weak δ reads as a robust model."""

import numpy as np
import torch

from cil_export.events import Listener, Message
from saecli.attacks.adaptation import through_defense
from saecli.attacks.pool import Pool
from saecli.attacks.settings import WEAK_SUCCESS, AttackSettings
from saecli.data.dataset import spread
from saecli.models.surrogate import Surrogate

CHECK_IMAGES = 256
# Beyond this many outputs, the sigmoid BCE spends itself on pushing the other classes down.
MANY_CLASSES = 20


def warn_of_many_classes(classes: int, settings: AttackSettings, listener: Listener) -> None:
    if classes > MANY_CLASSES and settings.bce == "sigmoid" and settings.surrogate_weight:
        text = f"With {classes} outputs, the sigmoid BCE is often weak. Try --bce softmax too."
        listener(Message(text, warning=True))


@torch.no_grad()
def pood_success(
    surrogate: Surrogate,
    pool: Pool,
    delta: torch.Tensor,
    target: int,
    defense: str | None,
    listener: Listener,
) -> float:
    """The share of POOD images, filtered out or not, that δ sends to the target on f_1."""
    sample = spread(np.arange(len(pool)), CHECK_IMAGES)
    hits = [
        surrogate(through_defense((pool.take(part) + delta).clamp(0, 1), defense)).logits.argmax(1)
        for part in np.split(sample, range(surrogate.batch, len(sample), surrogate.batch))
    ]
    share = (torch.cat(hits) == target).double().mean().item()
    if share < WEAK_SUCCESS:
        text = (
            f"δ fools this model on only {share:.0%} of the POOD images. Before reading that as "
            "robustness, try --bce softmax, more --steps or --no-augment."
        )
        listener(Message(text, warning=True))
    return share
