"""Learning without Forgetting (Li and Hoiem, 2016): distillation, and no exemplars."""

import torch.nn.functional as F

import saecli

TEMPERATURE = 2
DISTILLATION_WEIGHT = 3


class LwF(saecli.Distilling):
    keeps_memory = False

    # The first task trains as usual. This is the loss of every later one.
    def loss(self, images, labels):
        old, logits = self.old_classes, self.network(images).logits
        remembered = (self.teacher(images).logits / TEMPERATURE).softmax(1)
        kept = F.cross_entropy(logits[:, :old] / TEMPERATURE, remembered)
        return F.cross_entropy(logits[:, old:], labels - old) + DISTILLATION_WEIGHT * kept
