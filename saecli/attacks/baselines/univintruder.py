"""UnivIntruder (Xu et al., 2025): one δ from CLIP and the class names, with no access to f_1."""

from torch import Tensor

from saecli.attacks.materials import Materials
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Term, Universal


def univintruder(materials: Materials, settings: AttackSettings, target: int) -> Universal:
    directions = materials.directions

    def loss(images: Tensor, indices: Tensor) -> Tensor:
        return -directions.towards_labels(images, indices).log_softmax(1)[:, target]

    keep = materials.out_of_distribution()
    return Universal([Term("clip", 1, loss)], materials.size, settings, keep)
