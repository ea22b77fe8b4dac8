"""PyCIL's training augmentation: by the batch for thumbnails, by the image for photographs."""

import math
import random

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cil_export.common.devices import send
from cil_export.common.pixels import to_images

PADDING = 4
BRIGHTNESS = 63 / 255


def augment_thumbnails(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """uint8 NHWC to channels-last floats: pad, crop, flip and brighten each image."""
    count, height, width, _ = pixels.shape
    draws = send(torch.rand(4, count, 1, generator=generator), pixels.device)
    top, left = (draws[:2] * (2 * PADDING + 1)).long()
    rows = top + torch.arange(height, device=pixels.device)
    columns = left + torch.arange(width, device=pixels.device)
    columns = torch.where(draws[2] < 0.5, columns.flip(1), columns)
    image = torch.arange(count, device=pixels.device)
    padded = F.pad(pixels, (0, 0, PADDING, PADDING, PADDING, PADDING))
    cropped = padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]
    brightness = 1 + BRIGHTNESS * (2 * draws[3] - 1)
    return (to_images(cropped) * brightness[:, :, None, None]).clamp_(0, 1)


def augment_photograph(image: Image.Image, side: int, rng: random.Random) -> Image.Image:
    """A random crop of 8–100% of the area and aspect 3/4–4/3, resized, then maybe flipped."""
    width = height = min(image.size)
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        drawn = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < drawn[0] <= image.width and 0 < drawn[1] <= image.height:
            width, height = drawn
            break
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height))
    crop = crop.resize((side, side), Image.Resampling.BILINEAR)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop
