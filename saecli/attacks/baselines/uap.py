"""A plain universal perturbation: one loss on one model, and no more."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from saecli.attacks.first_model import FirstModel
from saecli.attacks.objective import Objective
from saecli.attacks.passes import Network
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Term, Universal
from saecli.models.contest import TO_A_TIE, Contest


class Uap(Universal):
    def __init__(
        self, settings: AttackSettings, objective: Objective, pool: Pool, model: FirstModel
    ) -> None:
        unit = model.logit_spread if settings.loss == "margin" else 1

        def loss(contest: Contest) -> Tensor:
            if settings.loss in TO_A_TIE:
                return TO_A_TIE[settings.loss](contest)
            if objective.focus.is_linear:
                return contest.logit_loss(runner_up_weight=0)
            if settings.loss == "cross-entropy":
                return contest.cross_entropy()
            # Flat on both sides, so that it spends itself on the images that can still be won.
            return (contest.margin() / unit).atan()

        super().__init__([Term("surrogate", 1, partial(objective.loss, loss))], pool.size, settings)
        self.augments, self.network = False, Network(model.surrogate)

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam([self.delta], self.rate_for_budget(rate))]


class UniversalMifgsm(Uap):
    """MI-FGSM with one δ and one momentum for all images, as the paper may have run it."""

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [_SignOfMomentum([self.delta], {"lr": self.rate_for_budget(rate)})]


class _SignOfMomentum(Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (delta,) = group["params"]
        momentum = self.state[delta].setdefault("momentum", torch.zeros_like(delta))
        momentum += delta.grad / delta.grad.abs().mean().clamp(min=1e-30)
        delta -= group["lr"] * momentum.sign()
