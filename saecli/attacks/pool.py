"""The POOD images that an attack works on: on the device if they fit, streamed if not."""

import hashlib
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import free_memory, send
from cil_export.common.events import Listener, Progress, ignore
from cil_export.common.images import Size, is_photo
from cil_export.common.keys import key_of
from cil_export.common.pixels import to_images
from saecli.data.dataset import ImageSet, image_hashes, spread

RESIDENT_BYTES = 2**30  # on any device
GPU_SHARE = 0.25  # of its free memory, which a larger pool may take
PROBE_IMAGES = 16


class Pool:
    def __init__(self, images: ImageSet, size: Size, device: torch.device) -> None:
        self.images, self.size, self.device = images, size, device
        self.resident: Tensor | None = None
        needed = len(images) * 3 * size[0] * size[1]
        if needed <= RESIDENT_BYTES:
            pixels = images.read(np.arange(len(images)), size)
            self.resident = torch.from_numpy(pixels).to(device)
            self.digest = key_of(size, hashlib.sha256(pixels.data).hexdigest())
        else:
            # Resident or not, so that free memory never renames an attack.
            self.digest = key_of(size, images.fingerprint, images.geometry)
            if needed <= GPU_SHARE * (free_memory(device) or 0):
                self.resident = self._copy_in_parts()

    def _copy_in_parts(self) -> Tensor:
        """The host may have less memory than the GPU."""
        pixels = torch.empty(len(self), *self.size, 3, dtype=torch.uint8, device=self.device)
        start = 0
        for part in self.images.in_parts(self.size):
            pixels[start : start + len(part)] = torch.from_numpy(part)
            start += len(part)
        return pixels

    def __len__(self) -> int:
        return len(self.images)

    @property
    def key(self) -> str:
        return key_of(self.digest, self.images.labels, self.images.class_names)

    def hashes(self) -> list[bytes]:
        """As `image_hashes` gives them."""
        if self.resident is None:
            return image_hashes(self.images, self.size)
        return [hashlib.sha256(image.cpu().numpy().data).digest() for image in self.resident]

    @cached_property
    def probe(self) -> np.ndarray:
        """A few uint8 images, to check rebuilt and exported networks on."""
        sample = self.images.sample(PROBE_IMAGES, seed=0)
        return sample.read(np.arange(len(sample)), self.size)

    def some(self) -> np.ndarray:
        """Enough images for a rough figure. Fewer of the large ones, which cost far more."""
        return spread(np.arange(len(self)), 32 if is_photo(self.size) else 256)

    def take(self, indices: np.ndarray) -> Tensor:
        """NCHW in [0,1], on the device."""
        if self.resident is not None:
            return to_images(self.resident[send(torch.from_numpy(indices), self.device)])
        return to_images(send(torch.from_numpy(self.images.read(indices, self.size)), self.device))

    @torch.no_grad()
    def map(
        self,
        function: Callable[[Tensor], Tensor],
        batch: int,
        job: str,
        listener: Listener = ignore,
        among: np.ndarray | None = None,
    ) -> Tensor:
        """`function` of every image, or of those `among` them, gathered on the host."""
        indices, parts = np.arange(len(self)) if among is None else among, []
        for start in range(0, len(indices), batch):
            images = self.take(indices[start : start + batch])
            parts.append(function(images).to("cpu", torch.float32, copy=True))
            listener(Progress(job, start + len(images), len(indices)))
        return torch.cat(parts)
