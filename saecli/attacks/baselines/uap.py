"""A plain targeted universal perturbation: a cross-entropy on one model, and no more."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from saecli.attacks.first_model import FirstModel
from saecli.attacks.loop import Batch
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Term, Universal, rate_for_budget


class Uap(Universal):
    def __init__(
        self, settings: AttackSettings, target: int, pool: Pool, model: FirstModel
    ) -> None:
        own = model.column_of(target)

        def loss(images: Tensor, indices: Tensor) -> Tensor:
            return -model.answer(images).logits.log_softmax(1)[:, own]

        super().__init__([Term("surrogate", 1, loss)], pool.size, settings)

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam([self.delta], rate_for_budget(rate, self.settings.eps))]

    def perturb(self, batch: Batch) -> Tensor:
        return (batch.clean + self.delta).clamp(0, 1)
