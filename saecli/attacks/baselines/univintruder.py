"""UnivIntruder (Xu et al., 2025): one δ from CLIP and the class names, with no access to f_1."""

from torch import Tensor

from saecli.attacks.pool import Pool
from saecli.attacks.semantics import Semantics, out_of_distribution
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Universal


def univintruder(
    settings: AttackSettings, target: int, pool: Pool, semantics: Semantics
) -> Universal:
    def loss(images: Tensor, indices: Tensor) -> Tensor:
        return -semantics.towards_labels(images, indices).log_softmax(1)[:, target]

    keep = out_of_distribution(pool, semantics)
    return Universal([semantics.term(1, loss)], pool.size, settings, keep)
