"""Images as torch tensors."""

import numpy as np
import torch
from torch import Tensor

from cil_export.common.settings import SMOOTHING_SIGMA


def to_images(pixels: Tensor) -> Tensor:
    """uint8 NHWC to NCHW in [0,1]; the memory stays channels-last."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def to_pixels(images: Tensor) -> np.ndarray:
    return (images.detach() * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def with_smoothing_noise(images: Tensor) -> Tensor:
    return (images + SMOOTHING_SIGMA * torch.randn_like(images)).clamp(0, 1)
