"""What the attacks that end in a network share: the budget, smoothing, and the export."""

import copy
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.common.pixels import to_images
from cil_export.common.tracing import trace
from saecli.common.budget import LEVELS
from saecli.perturbations.per_image import open_generator

# In levels. Less than rounding to 8 bits changes.
EXPORT_TOLERANCE = 0.5


def within_budget(proposed: Tensor, clean: Tensor, eps: int) -> Tensor:
    return (clean + (proposed - clean).clamp(-eps / LEVELS, eps / LEVELS)).clamp(0, 1)


def blur(images: Tensor) -> Tensor:
    """A 3×3 Gaussian of σ 1, with zero padding."""
    side = (-(torch.arange(-1.0, 2, device=images.device) ** 2) / 2).softmax(0)
    return F.conv2d(images, (side[:, None] * side).expand(3, 1, 3, 3), padding=1, groups=3)


def on_multiple_of(side: int, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """For a network whose halvings only undo at multiples of `side`."""
    height, width = images.shape[2:]
    if height % side == width % side == 0:
        return network(images)
    padded = F.pad(images, (0, -width % side, 0, -height % side), mode="replicate")
    return network(padded)[:, :, :height, :width]


class Aimed(nn.Module):
    """A conditional generator, with its condition fixed to one target's."""

    condition: Tensor

    def __init__(self, generator: nn.Module, condition: Tensor) -> None:
        super().__init__()
        self.generator = generator
        self.register_buffer("condition", condition[None].detach().contiguous())

    def forward(self, images: Tensor) -> Tensor:
        return self.generator(images, self.condition)


@torch.no_grad()
def export_generator(module: nn.Module, pixels: np.ndarray) -> bytes:
    """As ONNX, once onnxruntime gives torch's images for `pixels`."""
    frozen = copy.deepcopy(module).cpu().eval().requires_grad_(False)
    images = to_images(torch.from_numpy(np.concatenate([pixels, pixels[:1]]))).contiguous()
    graph = trace(frozen, images, ["perturbed"]).SerializeToString()
    exported = open_generator(graph, "The generator")(images.numpy())
    error = LEVELS * np.abs(exported - frozen(images).numpy()).max()
    if not error <= EXPORT_TOLERANCE:
        raise RuntimeError(f"The ONNX generator differs from torch's by {error:.2g} levels.")
    return graph
