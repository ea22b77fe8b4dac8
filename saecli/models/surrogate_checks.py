"""A surrogate is only used once onnxruntime has confirmed its outputs and its gradients."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import without_tf32
from cil_export.common.pixels import to_images
from saecli.models.classifier import OnnxClassifier
from saecli.models.surrogate import Surrogate, Unattackable

# Of the largest output, or of 1 if that is smaller.
FLOAT_TOLERANCE = 1e-3
# float16 and int8 arithmetic leave noise of their own.
LOSSY_TOLERANCE = 1e-2
MIN_LOSSY_CORRELATION = 0.95
BFLOAT16_TOLERANCE = 0.1  # of each logit's spread over the images
FEWEST_BFLOAT16_WEIGHTS = 100_000  # in convolutions
PROBE_LEVELS = 2
MIN_SHARE_MOVED = 0.75

_CPU = torch.device("cpu")
_SQUASH = {
    "Softmax": lambda logits: logits.softmax(1),
    "LogSoftmax": lambda logits: logits.log_softmax(1),
    "Sigmoid": torch.sigmoid,
    None: lambda logits: logits,
}


@without_tf32()
def checked_surrogate(
    model: OnnxClassifier,
    pixels: np.ndarray,
    batch: int,
    weights: Mapping[str, Tensor] | None = None,
    device: torch.device = _CPU,
) -> Surrogate:
    """Build the surrogate, and check it where it will run. `pixels` are a few real uint8 images."""
    surrogate = Surrogate(model, pixels.shape[1:3], batch, weights)
    surrogate.move_to(device)
    expected = model.outputs(pixels)
    model.decide(expected)  # refuses NaN
    images = to_images(torch.from_numpy(pixels)).requires_grad_()
    logits = surrogate(images.to(device)).logits.cpu()
    _check_outputs(model, _SQUASH[surrogate.removed](logits).detach().numpy(), expected)
    if surrogate.mixture or (surrogate.removed is None and model.head.squashed_by == "Softmax"):
        surrogate.unsquashes = True
        logits = surrogate(images.to(device)).logits.cpu()
    _check_gradients(surrogate, pixels, images, logits)
    surrogate.bears_bfloat16 = _bears_bfloat16(surrogate, images.detach(), logits.detach())
    return surrogate


def _bears_bfloat16(surrogate: Surrogate, images: Tensor, logits: Tensor) -> bool:
    """Whether it is faster, and its rounding is slight beside what tells two images apart."""
    kernels = [own for own in surrogate.network.constants.values() if own.ndim == 4]
    is_large = sum(own.numel() for own in kernels) >= FEWEST_BFLOAT16_WEIGHTS
    if not (is_large and surrogate.device == _CPU and surrogate.is_faster_in_bfloat16):
        return False
    with surrogate.in_bfloat16():
        rounded = surrogate(images).logits
    is_finite = logits.isfinite().all(0)  # unlearned classes may be masked with −∞
    errors = (rounded - logits)[:, is_finite].std(0, correction=0)
    return bool((errors <= BFLOAT16_TOLERANCE * logits[:, is_finite].std(0, correction=0)).all())


def _check_outputs(model: OnnxClassifier, rebuilt: np.ndarray, expected: np.ndarray) -> None:
    finite = np.isfinite(expected)  # unlearned classes may be masked with −∞
    rebuilt, expected = rebuilt[finite], expected[finite].astype(np.float32)
    error = np.abs(rebuilt - expected).max()
    tolerance = LOSSY_TOLERANCE if model.file.is_lossy else FLOAT_TOLERANCE
    if error <= tolerance * max(1, np.abs(expected).max()):
        return
    if not (model.file.is_lossy and np.corrcoef(rebuilt, expected)[0, 1] >= MIN_LOSSY_CORRELATION):
        raise Unattackable(model, f"rebuilt in torch, its outputs are off by {error:.2g}")


def _check_gradients(
    surrogate: Surrogate, pixels: np.ndarray, images: Tensor, logits: Tensor
) -> None:
    """The real model's lead over its runner-up must be wider along the gradient than against it.

    Stepping both ways cancels the curvature, which can outweigh the slope at the smallest step.
    """
    model, top = surrogate.model, logits.topk(min(2, logits.shape[1])).indices

    def lead(scores: Tensor) -> Tensor:
        first, *second = scores.gather(1, top).unbind(1)
        return first - sum(second)  # a binary head has no runner-up

    def real_lead(step: np.ndarray) -> Tensor:
        # Two sigmoids, or the like, may draw closer while their logits move apart.
        moved = (pixels + step).clip(0, 255).astype(np.uint8)
        if len(surrogate.mixture) == 1:
            (inner,) = model.other_outputs(moved, [*surrogate.mixture])
            return lead(torch.from_numpy(inner.astype(np.float64)).flatten(1))
        scores = torch.from_numpy(model.outputs(moved).astype(np.float64))
        return lead(scores.logit() if surrogate.removed == "Sigmoid" else scores)

    total = lead(logits).sum()
    gradient = torch.autograd.grad(total, images)[0] if total.requires_grad else 0 * images
    step = (PROBE_LEVELS * gradient.detach().sign()).permute(0, 2, 3, 1).numpy()
    if not step.any():
        raise Unattackable(model, "its gradient is zero or NaN")
    change = (real_lead(step) - real_lead(-step)).nan_to_num(0, 0, 0)
    # A saturated output may hide the change, so unchanged images aren't held against it.
    if (change > 0).sum() < MIN_SHARE_MOVED * (change != 0).sum():
        raise Unattackable(model, "its gradient doesn't point where its outputs really go")
