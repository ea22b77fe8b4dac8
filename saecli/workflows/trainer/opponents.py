"""The attacks that a model is trained on."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from saecli.attacks.forms import STRIDE, Added, Form, has_room_for_crops, repeated
from saecli.common.budget import LEVELS

ATTACKED_SHARE = 0.7  # of a batch
SHARED = 4  # perturbations, and one more that only the protected classes get
CLIMB = 0.125  # of the budget, a step. Larger ones make mostly noise, which only costs accuracy
OWN_STEPS = (1, 0.5)  # of the budget. After a single step, a model learns to hide its gradient
RAMP_SHARE = 0.25  # of the first round, over which the budget grows
# A fresh attack with many steps is stronger than a live one, so each round adds to the budget.
MARGIN, MOST_MARGIN_LEVELS = 0.5, 5


class Opponent(nn.Module):
    """Universal adversarial training (Shafahi et al., 2020), or PGD on each image.

    A few shared perturbations climb the very loss that the weights descend, on one backward pass.
    All perturbations are held in units of the budget.
    """

    strength: Tensor

    def __init__(self, form: Form, is_per_image: bool) -> None:
        super().__init__()
        self.asked, self.form, self.is_per_image, self.growth = form, form, is_per_image, 1.0
        shapes = [] if is_per_image else shared_shapes(form)
        self.shared = nn.ParameterList(map(torch.zeros, shapes))
        self.register_buffer("strength", torch.zeros(()))

    def begin_round(self, number: int, steps: int) -> None:
        self.growth = 1 / (RAMP_SHARE * steps)
        # They can all settle on one side of a weakness, so a further round reverses half of them.
        for values in list(self.shared)[: SHARED // 2] if number else ():
            values.detach().neg_()
        if isinstance(self.asked, Added):
            margin = min(MARGIN * self.asked.eps, MOST_MARGIN_LEVELS) * (number + 1)
            self.form = replace(self.asked, eps=min(LEVELS, self.asked.eps + round(margin)))

    def attack(
        self, clean: Tensor, is_protected: Tensor, loss: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The images, and which of them it left clean. An attack on each image climbs `loss`."""
        attacked = self._attacked(clean, is_protected, loss)
        is_clean = torch.rand(len(clean), device=clean.device) >= ATTACKED_SHARE
        return clean.where(is_clean.view(-1, 1, 1, 1), attacked), is_clean

    def _attacked(
        self, clean: Tensor, is_protected: Tensor, loss: Callable[[Tensor], Tensor]
    ) -> Tensor:
        poses = torch.rand(len(clean), self.form.pose_values, device=clean.device)
        bound = self.form.bound * (self.strength + self.growth).clamp(max=1)
        if not self.is_per_image:
            slots = torch.randint(SHARED, (len(clean),), device=clean.device)
            whole = torch.stack([repeated(own, self.form.shape[1:]) for own in self.shared])
            values = whole[slots.masked_fill(is_protected, SHARED)]
            return self.form.apply(clean, bound * values, poses)
        values = 2 * torch.rand_like(clean) - 1
        for step in OWN_STEPS:
            attacked = self.form.apply(clean, bound * values.requires_grad_(), poses)
            (gradient,) = torch.autograd.grad(loss(attacked).sum(), values)
            values = (values.detach() + step * gradient.nan_to_num().sign()).clamp(-1, 1)
        return self.form.apply(clean, bound * values, poses)

    def after_step(self) -> None:
        self.strength += self.growth
        for values in self.shared:
            # A gradient scaler lets some steps overflow.
            values.add_(values.grad.nan_to_num().sign(), alpha=CLIMB).clamp_(-1, 1)


def shared_shapes(form: Form) -> list[tuple[int, int, int]]:
    """On photos most are tiles, which climb far faster than a whole δ."""
    _, height, width = form.shape
    sizes = [(height, width)]
    if has_room_for_crops(form):
        sizes = [(STRIDE, STRIDE), (height // 2, width // 2), *sizes]
    return [(3, *sizes[slot % len(sizes)]) for slot in range(SHARED)] + [(3, *sizes[0])]
