"""Dynamically Expandable Representation (Yan et al., 2021): one more backbone per task."""

import torch.nn.functional as F
from torch import Tensor

from cil_export.methods.base import Method
from cil_export.networks.heads import align_weights, linear_head


class DER(Method):
    def grow(self) -> None:
        self.network.add_backbone()
        super().grow()
        new_classes = self.classes - self.old_classes
        self.auxiliary = linear_head(self.network.backbone_width, new_classes + 1)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        output = self.network(images)
        auxiliary = self.auxiliary(output.features[:, -self.network.backbone_width :])
        old_or_which_new = (labels - self.old_classes + 1).clamp(min=0)
        return F.cross_entropy(output.logits, labels) + F.cross_entropy(auxiliary, old_or_which_new)

    def finish_update(self) -> None:
        align_weights(self.network.head, self.old_classes)
