"""A plain universal perturbation: one loss on one model, and no more."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from saecli.attacks.first_model import FirstModel
from saecli.attacks.objective import Objective
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Term, Universal


class Uap(Universal):
    def __init__(
        self, settings: AttackSettings, objective: Objective, pool: Pool, model: FirstModel
    ) -> None:
        unit = model.logit_spread if settings.loss == "margin" else 1

        def loss(images: Tensor, indices: Tensor) -> Tensor:
            contest = objective(images, indices)
            if settings.loss == "cross-entropy":
                return contest.cross_entropy()
            # Flat on both sides, so that it spends itself on the images that can still be won.
            return (contest.margin() / unit).atan()

        super().__init__([Term("surrogate", 1, loss)], pool.size, settings)
        self.augments = False

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam([self.delta], self.rate_for_budget(rate))]
