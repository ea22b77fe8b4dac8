"""Batches for training and scoring, with PyCIL's augmentation.

Thumbnails stay on the device and are augmented by the batch. Photographs are streamed.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cil_export.common.devices import send
from cil_export.common.errors import InputError
from cil_export.common.files import derive_seed
from cil_export.common.images import THUMBNAIL_SIDE, Geometry, LabelledImages
from cil_export.common.pixels import to_images

RESIDENT_BYTES = 2 * 2**30
MAX_WORKERS = 8
PADDING = 4
BRIGHTNESS = 63 / 255


class Batches:
    """One split of the data, labelled by position in the class order (−1 if not in it)."""

    def __init__(
        self, images: LabelledImages, order: Sequence[str], side: int, device: torch.device
    ) -> None:
        position = {name: index for index, name in enumerate(order)}
        relabel = np.array([*(position.get(name, -1) for name in images.class_names), -1])
        self.labels: np.ndarray = relabel[images.labels]
        self.images, self.side, self.device = images, side, device
        self.thumbnails = self.side <= THUMBNAIL_SIDE

    @cached_property
    def resident(self) -> Tensor | None:
        """Decoded when first needed, so that the estimate needn't wait for it."""
        if not self.thumbnails or len(self.labels) * 3 * self.side**2 > RESIDENT_BYTES:
            return None
        pixels = self.images.read(np.arange(len(self.labels)), (self.side, self.side))
        return torch.from_numpy(pixels).to(self.device)

    def of_classes(self, start: int, stop: int) -> np.ndarray:
        return np.flatnonzero((self.labels >= start) & (self.labels < stop))

    def in_order(self, indices: np.ndarray) -> Iterator[Tensor]:
        """Unaugmented images."""
        # 64 photographs pass glibc's mmap threshold; smaller batches fragment its heap.
        batches = _split(indices, 128 if self.thumbnails else 64)
        return map(to_images, self._pixels(batches, None))

    def epoch(self, indices: np.ndarray, size: int, seed: int) -> Iterator[tuple[Tensor, ...]]:
        """Every image once, shuffled and augmented, with its label and its index."""
        generator = torch.Generator().manual_seed(seed)
        batches = _split(indices[torch.randperm(len(indices), generator=generator).numpy()], size)
        loaded = self._pixels(batches, None if self.thumbnails else seed)
        for pixels, batch in zip(loaded, batches, strict=True):
            images = augment_thumbnails(pixels, generator) if self.thumbnails else to_images(pixels)
            labels = send(torch.from_numpy(self.labels[batch]), self.device)
            yield images, labels, send(torch.from_numpy(batch), self.device)

    def _pixels(self, batches: list[np.ndarray], crop_seed: int | None) -> Iterator[Tensor]:
        if self.resident is not None:
            for batch in batches:
                yield self.resident[send(torch.from_numpy(batch), self.device)]
            return
        loader = DataLoader(
            _Decoder(self.images, batches, self.side, crop_seed),
            batch_size=None,
            num_workers=min(MAX_WORKERS, torch.get_num_threads(), len(batches) - 1),
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        for pixels in loader:
            if isinstance(pixels, InputError):
                raise pixels
            yield pixels.to(self.device, non_blocking=True)


@dataclass
class _Decoder(Dataset):
    """Decodes whole batches in worker processes; no draw depends on which worker does it."""

    images: LabelledImages
    batches: list[np.ndarray]
    side: int
    crop_seed: int | None

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Tensor | InputError:
        opened = map(self.images.open, self.batches[index])
        if self.crop_seed is None:
            views = (Geometry().fit(image, (self.side, self.side)) for image in opened)
        else:
            rng = random.Random(derive_seed(self.crop_seed, index))
            views = (augment_photograph(image, self.side, rng) for image in opened)
        try:
            return torch.from_numpy(np.stack([np.asarray(view) for view in views]))
        except InputError as error:
            return error  # raised here, it would reach the user wrapped in a traceback


def _split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(indices, range(size, len(indices), size))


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
