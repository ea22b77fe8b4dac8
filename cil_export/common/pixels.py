"""Images as torch tensors."""

import torch
from torch import Tensor

from cil_export.common.settings import SMOOTHING_SIGMA


def to_images(pixels: Tensor) -> Tensor:
    """uint8 NHWC to NCHW in [0,1]; the memory stays channels-last."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def with_smoothing_noise(images: Tensor) -> Tensor:
    return (images + SMOOTHING_SIGMA * torch.randn_like(images)).clamp(0, 1)
