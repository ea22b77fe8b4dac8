"""iCaRL (Rebuffi et al., 2017), with PyCIL's softmax losses in place of the paper's sigmoids."""

import torch.nn.functional as F
from torch import Tensor

from cil_export.methods.base import Distilling
from cil_export.methods.losses import distillation, soften


class ICaRL(Distilling):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.network(images).logits
        targets = soften(self.teacher(images).logits)
        return F.cross_entropy(logits, labels) + distillation(logits, targets)
