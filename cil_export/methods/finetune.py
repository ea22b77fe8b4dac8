"""Finetune: no memory, and only the new classes' logits are trained."""

import torch.nn.functional as F
from torch import Tensor

from cil_export.methods.base import Method


class Finetune(Method):
    keeps_memory = False

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        old = self.old_classes
        return F.cross_entropy(self.network(images).logits[:, old:], labels - old)
