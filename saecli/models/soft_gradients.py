"""Letting gradients through a network's ReLUs and max-pools, even where they are closed.

A target's features are off on most photos, so the exact gradient can't see them, and an attack may
wander for a long time before it takes off. A max-pool passes its gradient to single pixels, which
draws noise that only this network reads. The outputs stay exact.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from saecli.models.operators.windows import window_means

# Both are per standard deviation of a layer's input.
RELU_SHARPNESS = 4.5
POOL_SHARPNESS = 2
LARGEST_EXPONENT = 40


class SoftGradients(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_softened = func in _SOFT_FORMS and args[0].ndim == 4
        soft = _SOFT_FORMS[func](*args, **kwargs) if is_softened else None
        if soft is None:
            return func(*args, **kwargs)
        # No gradient depends on the soft values, so the exact ones can take their place.
        soft.detach().copy_(func(args[0].detach(), *args[1:], **kwargs))
        return soft


def _spread(values: Tensor) -> Tensor:
    sample = values.detach()[:, :, ::2, ::2].nan_to_num(neginf=0)  # a pool's padding is −∞
    centred = sample - sample.mean((1, 2, 3), keepdim=True)  # faster than torch's std
    return centred.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-6)  # of each image


def _soft_relu(values: Tensor) -> Tensor:
    return values * (values.detach() * (RELU_SHARPNESS / _spread(values))).sigmoid_()


def _soft_max_pool(
    values: Tensor,
    kernel: list[int],
    dilation: list[int],
    return_indices: bool = False,
    **window: Any,
) -> Tensor | None:
    """Each window's gradient is shared out by a softmax."""
    if set(dilation) != {1}:  # torch has no such average
        return None
    scale = POOL_SHARPNESS / _spread(values)
    exponents = values * scale
    exponents.detach().clamp_max_(LARGEST_EXPONENT).clamp_min_(-LARGEST_EXPONENT)
    weights = exponents.exp_()
    return window_means(weights, kernel, **window).log() / scale


_SOFT_FORMS: dict[object, Callable[..., Tensor | None]] = {
    torch.relu: _soft_relu,
    F.max_pool2d: _soft_max_pool,
}
