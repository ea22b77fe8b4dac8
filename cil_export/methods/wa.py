"""Weight Aligning (Zhao et al., 2020)."""

from torch import Tensor

from cil_export.methods.base import Distilling
from cil_export.methods.losses import blended_loss
from cil_export.networks.heads import align_weights


class WA(Distilling):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return blended_loss(self.network(images).logits, self.teacher(images).logits, labels)

    def finish_update(self) -> None:
        align_weights(self.network.head, self.old_classes)
