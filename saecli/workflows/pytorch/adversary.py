"""The adversary that `harden` trains against, for a team's own training loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cil_export.common.errors import InputError
from saecli.attacks.forms import form_of
from saecli.threats.channel import Channel
from saecli.threats.threat import Threat
from saecli.workflows.trainer.opponents import Opponent

ROUNDING = 0.02  # that an image may stray from [0,1], as after a bicubic resize


class Adversary(nn.Module):
    """Perturbs a batch of training images, and learns from the backward pass that follows.

    It has no parameters, so no optimiser, gradient scaler or DistributedDataParallel sees it. Only
    a gradient's sign matters to it. In evaluation mode it leaves the images alone.
    """

    def __init__(
        self,
        threat: Threat,
        size: int | tuple[int, int],
        steps: int = 400,
        *,
        mean: float | Sequence[float] = 0,
        std: float | Sequence[float] = 1,
    ) -> None:
        """Its budget grows over the first quarter of the training's `steps`.

        `mean` and `std` are what the images have been normalised with.
        """
        super().__init__()
        if threat.channel != Channel() or steps < 1:
            raise InputError(
                "An Adversary needs at least one step, and a threat without a channel. Put a "
                "defense or an upload path between it and your model."
            )
        self.size = (size, size) if isinstance(size, int) else tuple(size)
        form = form_of(threat.constraint, (self.size[0], self.size[1]))
        opponent = Opponent(form, not threat.constraint.is_universal)
        opponent.begin_round(0, steps)
        self._unregistered = (opponent,)
        self._normalisation = [torch.tensor(own).float().view(-1, 1, 1) for own in (mean, std)]
        self._has_checked = False

    def forward(self, images: Tensor, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`loss` gives your loss for such a batch. Only an attack on each image needs it."""
        if not (self.training and torch.is_grad_enabled()):
            return images
        opponent = self._caught_up().to(images.device)
        mean, std = self._normalisation = [own.to(images.device) for own in self._normalisation]
        pixels = images.float() * std + mean
        if not self._has_checked or pixels.shape[1:] != (3, *self.size):
            self._check(pixels, is_lacking=opponent.is_per_image and loss is None)

        def restored(attacked: Tensor) -> Tensor:
            return ((attacked - mean) / std).to(images.dtype)

        def gain(attacked: Tensor) -> Tensor:
            assert loss
            return loss(restored(attacked))

        is_protected = torch.zeros(len(images), dtype=torch.bool, device=images.device)
        attacked = opponent.attack(pixels, is_protected, gain)[0]
        if opponent.is_per_image:
            opponent.after_step()
        return restored(attacked)

    def _caught_up(self) -> Opponent:
        """It takes its step on the last batch, if a backward pass has come since."""
        (opponent,) = self._unregistered
        if any(values.grad is not None for values in opponent.shared):
            with torch.no_grad():
                opponent.after_step()
            opponent.zero_grad()
        return opponent

    def _check(self, pixels: Tensor, is_lacking: bool) -> None:
        """Once, since reading a value makes a GPU wait."""
        if pixels.shape[1:] != (3, *self.size):
            raise InputError(
                f"This Adversary is for RGB NCHW images of {self.size}, not {pixels.shape}."
            )
        low, high = float(pixels.min()), float(pixels.max())
        if low < -ROUNDING or high > 1 + ROUNDING:
            raise InputError(
                f"An Adversary needs pixels in [0,1], and these are from {low:.2f} to {high:.2f}. "
                "Give it the mean and std that they were normalised with."
            )
        if is_lacking:
            raise InputError("An attack on each image needs your loss: adversary(images, loss).")
        self._has_checked = True

    def get_extra_state(self) -> Tensor:
        """One tensor, which any kind of checkpoint can hold."""
        return torch.cat([own.flatten() for own in self._caught_up().state_dict().values()])

    def set_extra_state(self, state: Tensor) -> None:
        tensors = list(self._caught_up().state_dict().values())
        if len(state) != sum(own.numel() for own in tensors):
            raise InputError("That state is of an Adversary with another constraint or size.")
        for own, part in zip(tensors, state.split([own.numel() for own in tensors]), strict=True):
            own.copy_(part.view_as(own))
