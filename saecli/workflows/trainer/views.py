"""Random views of training images. None is mirrored, which may turn a left into a right."""

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_CROP = 0.6  # of the area
MOST_STRETCH = 0.14  # of a side, as a logarithm
SHIFT = 1 / 8  # of the side


def cropped(images: Tensor) -> Tensor:
    """A part of each, enlarged."""
    area, stretch, place = torch.rand(len(images), 4, device=images.device).split([1, 1, 2], 1)
    stretch = MOST_STRETCH * (2 * stretch - 1)
    side = (SMALLEST_CROP + (1 - SMALLEST_CROP) * area).sqrt()
    sides = (side * torch.cat([stretch, -stretch], 1).exp()).clamp(max=1)
    centres = (2 * place - 1) * (1 - sides)
    frames = torch.cat([sides.diag_embed(), centres[..., None]], 2)
    grid = F.affine_grid(frames, list(images.shape), align_corners=False)
    views = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.contiguous(memory_format=torch.channels_last)


def shifted(images: Tensor) -> Tensor:
    """The batch is moved as one."""
    height, width = images.shape[2:]
    down, across = (round(SHIFT * side) for side in (height, width))
    top, left = (int(torch.randint(2 * reach + 1, ())) for reach in (down, across))
    padded = F.pad(images, (across, across, down, down), mode="reflect")
    return padded[:, :, top : top + height, left : left + width]
