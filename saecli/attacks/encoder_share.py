"""How many images the encoder sees. It goes by operations, so it is the same on every machine."""

import math

import numpy as np

from saecli.attacks.declaration import Attack
from saecli.attacks.learner import Sampling
from saecli.data.dataset import interleave

# Forwards and backwards. The paper's ViT-B/32 takes half of this, and SigLIP's ViT-B/16 twice.
COSTLY_OPERATIONS = 32e9
# Embedding an image costs half a pass, so each of a costly encoder's is used this many times.
USES = 4
FEWEST_IMAGES = 128


def encoder_sampling(
    attack: Attack, operations: int, batch: int, steps: int, labels: np.ndarray, may_thin: bool
) -> Sampling:
    """`operations` are those of one forward pass, and `labels` the pool's."""
    stride = attack.encoder_stride
    if 2 * operations < COSTLY_OPERATIONS:
        return Sampling(stride)
    if may_thin:
        affordable = max(1, int(attack.encoder_work / (2 * operations)))
        stride = max(stride, math.ceil(batch / affordable))
    passes = steps * math.ceil(batch / stride)
    count = min(passes, max(FEWEST_IMAGES, passes // USES))
    return Sampling(stride, np.sort(interleave(labels, 0)[:count]) if count < len(labels) else None)
