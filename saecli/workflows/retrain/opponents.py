"""Where the perturbations that a model is trained on come from."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from saecli.attacks.forms import Form, repeated, tiles_for
from saecli.perturbations.base import AnyPerturbation

SHARED = 4  # perturbations, and one more that only the protected classes get
CLIMB = 0.125  # of the budget, a step. Larger ones make mostly noise, which only costs accuracy
SHIFT = 1 / 8  # of the side
OUTLINE_SHARE = 0.2  # of a bank's draws
INVERTED_SHARE = 0.2
WEAKEST = 0.6  # of the budget


class Opponent(nn.Module):
    perturbed_share: float  # of a batch

    def draw(self, clean: Tensor, is_protected: Tensor) -> Tensor:
        """A perturbation for each image, in units of the budget."""
        raise NotImplementedError

    def after_step(self) -> None:
        pass


class Climbing(Opponent):
    """Universal adversarial training (Shafahi et al., 2020).

    A few shared perturbations climb the very loss that the weights descend, on one backward pass.
    """

    perturbed_share = 0.7

    def __init__(self, form: Form) -> None:
        super().__init__()
        self.size = form.shape[1:]
        self.shared = nn.ParameterList(map(torch.zeros, shared_shapes(form)))

    def draw(self, clean: Tensor, is_protected: Tensor) -> Tensor:
        slots = torch.randint(SHARED, (len(clean),), device=clean.device)
        whole = torch.stack([repeated(values, self.size) for values in self.shared])
        return whole[slots.masked_fill(is_protected, SHARED)]

    def after_step(self) -> None:
        for values in self.shared:
            values.add_(values.grad.sign(), alpha=CLIMB).clamp_(-1, 1)


class Banked(Opponent):
    """δs that were made beforehand. They are varied, so that the model ignores their whole kind."""

    perturbed_share = 0.6
    bank: Tensor

    def __init__(self, bank: Sequence[AnyPerturbation], form: Form) -> None:
        super().__init__()
        values = torch.stack([form.values_of(perturbation) for perturbation in bank])
        self.register_buffer("bank", values / form.bound, persistent=False)

    def draw(self, clean: Tensor, is_protected: Tensor) -> Tensor:
        kind, mirror, strength, sign = torch.rand(4, len(clean), 1, 1, 1, device=clean.device)
        chosen = self.bank[torch.randint(len(self.bank), (len(clean),), device=clean.device)]
        values = shifted(torch.where(kind < OUTLINE_SHARE, _outlines(clean.roll(1, 0)), chosen))
        values = torch.where(mirror < 0.5, values.flip(3), values)
        return torch.where(sign < INVERTED_SHARE, -values, values) * (WEAKEST + strength).clamp(
            0, 1
        )


def shared_shapes(form: Form) -> list[tuple[int, ...]]:
    """On photos most are tiles, as the audit's strongest attacks are."""
    whole, tiles = form.shape[1:], tiles_for(form)
    sizes = [tiles.stride, tiles.half, whole] if tiles else [whole]
    return [(3, *sizes[slot % len(sizes)]) for slot in range(SHARED)] + [(3, *sizes[0])]


def shifted(images: Tensor) -> Tensor:
    """The batch is moved as one. It is never mirrored, which may turn a left into a right."""
    height, width = images.shape[2:]
    down, across = (round(SHIFT * side) for side in (height, width))
    top, left = (int(torch.randint(2 * reach + 1, ())) for reach in (down, across))
    padded = F.pad(images, (across, across, down, down), mode="reflect")
    return padded[:, :, top : top + height, left : left + width]


def _outlines(images: Tensor) -> Tensor:
    """Photos' own detail at full strength. The δs that an encoder makes look like it."""
    window = 2 * max(1, round(images.shape[2] / 12)) + 1
    detail = images - F.avg_pool2d(images, window, 1, window // 2, count_include_pad=False)
    return (1.5 * detail / (detail.std((1, 2, 3), keepdim=True) + 1e-6)).clamp(-1, 1)
