"""JPEG with a useful gradient. Only that gradient is used, since the real one runs forwards."""

from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from saecli.models.defenses import through_jpeg
from saecli.models.preprocessing import LUMA

BLOCK = 8
LEAST_SLOPE = 0.1


def smooth_jpeg(images: Tensor, quality: int, is_per_image: bool = False) -> Tensor:
    """JPEG keeps colour at half the resolution, and rounds each block's frequencies."""
    cosines, luma_steps, colour_steps, to_planes, to_rgb = _constants(quality, images.device)
    luma, colour = torch.einsum("pc,nchw->nphw", to_planes, images).split([1, 2], 1)
    colour = _rounded(F.avg_pool2d(colour, 2, ceil_mode=True), cosines, colour_steps, is_per_image)
    colour = F.interpolate(colour, images.shape[2:], mode="bilinear")
    planes = torch.cat([_rounded(luma, cosines, luma_steps, is_per_image), colour], 1)
    return torch.einsum("cp,nphw->nchw", to_rgb, planes)


def _rounded(planes: Tensor, cosines: Tensor, steps: Tensor, is_per_image: bool) -> Tensor:
    """With a cubic's slope, after Shin and Song (2017), so δ goes where it tips the rounding."""
    height, width = planes.shape[2:]
    padded = F.pad(planes, (0, -width % BLOCK, 0, -height % BLOCK), mode="replicate")
    blocks = padded.unflatten(2, (-1, BLOCK)).unflatten(4, (-1, BLOCK)).transpose(3, 4)
    frequencies = cosines @ blocks @ cosines.T
    in_steps = frequencies.detach() / steps
    slopes = (12 * (in_steps - in_steps.round()).square()).clamp(min=LEAST_SLOPE)  # 1 on average
    if not is_per_image:  # a strong frequency tips at other places in the next image
        slopes = slopes.where(in_steps.abs() < 1, 1)
    slopes[..., 0, 0] = 1  # a block's mean has steps of about one level
    blocks = cosines.T @ (slopes * frequencies) @ cosines
    return blocks.transpose(3, 4).reshape(padded.shape)[..., :height, :width]


@cache
def _constants(quality: int, device: torch.device) -> list[Tensor]:
    """The cosine transform; Pillow's two tables, in [0,1] units; to YCbCr, and back."""
    places = torch.arange(BLOCK)
    cosines = F.normalize((torch.pi * places[:, None] * (places + 0.5) / BLOCK).cos())
    tables = through_jpeg(Image.new("RGB", (BLOCK, BLOCK)), quality).quantization  # type: ignore[attr-defined]
    steps = [torch.tensor(tables[number]).view(BLOCK, BLOCK) / 255 for number in (0, 1)]
    luma = torch.tensor(LUMA)
    blue, red = ((torch.eye(3)[channel] - luma) / (2 - 2 * luma[channel]) for channel in (2, 0))
    to_planes = torch.stack([luma, blue, red])
    return [own.to(device) for own in (cosines, *steps, to_planes, to_planes.inverse())]
