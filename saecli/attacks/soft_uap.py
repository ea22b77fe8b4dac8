"""Our own attack on a model that the attacker has. docs/attacks.md gives the reasons."""

from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from saecli.attacks.catalogue import SoftOptions
from saecli.attacks.first_model import FirstModel
from saecli.attacks.objective import Objective
from saecli.attacks.passes import Network
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Term, Universal
from saecli.models.contest import Contest

BETAS = (0.7, 0.99)
WIDTH = 2  # of the loss's slope, in units of the logits' spread
OVERSHOOT = 1.5  # of the budget


class SoftUap(Universal):
    """Its values may overshoot the budget, so that one noisy batch doesn't undo a settled pixel.

    The images only ever get them cut back to it.
    """

    def __init__(
        self,
        settings: AttackSettings,
        objective: Objective,
        pool: Pool,
        model: FirstModel,
        options: SoftOptions,
    ) -> None:
        def loss(contest: Contest) -> Tensor:
            # Among tiny logits, as a cosine head's are, the odds wouldn't show the nearest rival.
            unit = min(1, model.logit_spread)
            odds = unit * contest.in_units_of(unit).log_odds()
            return (odds / (WIDTH * model.logit_spread)).atan()

        network = Network(model.surrogate, is_soft=not options.exact)
        term = Term("surrogate", 1, partial(objective.loss, loss, is_soft=network.is_soft))
        super().__init__([term], pool.size, settings)
        self.augments, self.network = False, network

    def optimisers(self, rate: float) -> list[Optimizer]:
        # The loss is nearly flat far from the boundary, and Adam's usual floor would stall it.
        return [torch.optim.Adam([self.delta], self.rate_for_budget(rate), BETAS, eps=1e-12)]

    def values(self) -> Tensor:
        values = super().values()
        return values.detach().clamp(-self.bound, self.bound) + (values - values.detach())

    def after_step(self, ends_epoch: bool) -> None:
        self.delta.clamp_(-OVERSHOOT * self.bound, OVERSHOOT * self.bound)
