"""The losses that serve any goal on any head."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.common.errors import InputError
from saecli.models.heads import Head

RUNNER_UP_WEIGHT = 0.2
CLEAR_MARGIN = 0.5  # in logits. Beyond it, a surrogate and its real model must agree
MASKED = -1e9  # in the place of −∞
MASK_BELOW = -1000  # a constant logit that is lower switches its class off


class NoRival(InputError):
    """The goal's classes are all that the release can answer, so there is nothing to attack."""


class Contest(NamedTuple):
    """A release gives one of `own` if the best of them beats the best of `rivals`."""

    own: Tensor
    rivals: Tensor
    pull: int  # 1 if the attacker wants `own` to win, and −1 if to lose

    def margin(self) -> Tensor:
        """Negative once the attack has succeeded."""
        return self.pull * (self.rivals.amax(1) - self.own.amax(1))

    def logit_loss(self, runner_up_weight: float = RUNNER_UP_WEIGHT) -> Tensor:
        """Mostly against the mean rival: the nearest one differs from model to model."""
        rivals = self.rivals.clamp(min=MASKED)
        rival = rivals.mean(1).lerp(rivals.amax(1), runner_up_weight)
        return self.pull * (rival - self.own.amax(1))

    def log_odds(self) -> Tensor:
        """Against success. Its gradient points as the cross-entropy's does, and never vanishes."""
        return self.pull * (self.rivals.logsumexp(1) - self.own.logsumexp(1))

    def in_units_of(self, unit: float) -> "Contest":
        return Contest(self.own / unit, self.rivals / unit, self.pull)

    def cross_entropy(self) -> Tensor:
        return F.softplus(self.log_odds())

    def sides(self) -> tuple[Tensor, Tensor]:
        """The scores that the attacker wants to win, and the best of the others as one column."""
        wanted, unwanted = (self.own, self.rivals) if self.pull > 0 else (self.rivals, self.own)
        return wanted, unwanted.amax(1, keepdim=True)

    def margins(self) -> Tensor:
        """One for each answer that would be a success."""
        wanted, unwanted = self.sides()
        return unwanted - wanted

    def to_ceiling(self) -> Tensor:
        """Raises the wanted scores, whatever the others do. At a ceiling, they may win a tie."""
        return -self.sides()[0].clamp(min=MASKED).mean(1)

    def to_floor(self) -> Tensor:
        """Lowers the best unwanted score, since a floor makes ties too."""
        return self.sides()[1][:, 0]


TO_A_TIE = {"ceiling": Contest.to_ceiling, "floor": Contest.to_floor}


@dataclass(frozen=True)
class Scores:
    """A goal picks its contest from these. `named` and `truth` are columns of `logits`."""

    logits: Tensor
    head: Head
    named: list[int]
    truth: Callable[[], Tensor]

    def for_named_classes(self) -> Contest:
        places = sorted(self.named)
        own = torch.stack([self.logits[:, place] for place in places], 1)
        gaps = zip([-1, *places], [*places, self.logits.shape[1]], strict=True)
        others = torch.cat([self.logits[:, after + 1 : before] for after, before in gaps], 1)
        if self.head.problem_type == "multi-label":
            others = others[:, :0]
        return Contest(own, self._with_threshold(own, others), 1)

    def against_named_classes(self) -> Contest:
        return self.for_named_classes()._replace(pull=-1)

    def against_true_class(self) -> Contest:
        truth, logits = self.truth()[:, None], self.logits
        columns = torch.arange(logits.shape[1], device=logits.device)
        if self.head.problem_type == "multi-label":  # any label on the wrong side is a mistake
            above = logits - self.head.threshold_logit
            return Contest(
                torch.zeros_like(above[:, :1]), above.where(columns != truth, -above), -1
            )
        others = logits.gather(1, columns[:-1] + (columns[:-1] >= truth))
        own = logits.gather(1, truth)
        return Contest(own, self._with_threshold(own, others), -1)

    def _with_threshold(self, own: Tensor, rivals: Tensor) -> Tensor:
        """A threshold is one more rival to beat."""
        head = self.head
        if head.threshold and head.problem_type != "binary":
            bar = torch.full_like(self.logits[:, :1], head.threshold_logit)
            if head.gives_some_shares:
                bar = torch.full_like(bar, math.log(head.threshold))
            elif head.problem_type == "single-label" and head.squashed_by != "Sigmoid":
                # The odds against all the rest. A share itself has no gradient when it is near 1.
                rest = torch.cat([own.sort(1).values[:, :-1], rivals], 1)
                bar = bar + rest.clamp(min=MASKED).logsumexp(1, keepdim=True)
            rivals = torch.cat([rivals, bar], 1)
        if not rivals.shape[1]:
            raise NoRival(
                "Every class that the attacker's release can answer is protected, so no image can "
                "slip past it. Protect fewer classes, or ask about wrong answers with --untargeted."
            )
        return rivals
