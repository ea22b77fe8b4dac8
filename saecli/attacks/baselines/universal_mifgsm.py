"""MI-FGSM with one δ and one momentum for all images, as the paper may have run it."""

from typing import Any

import torch
from torch.optim import Optimizer

from saecli.attacks.baselines.uap import Uap


class UniversalMifgsm(Uap):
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
