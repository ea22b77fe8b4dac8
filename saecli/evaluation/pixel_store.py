"""The test images, decoded once into a temporary file, so that memory doesn't grow with them."""

import hashlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from cil_export.events import Listener, Progress
from cil_export.images import Size
from saecli.data.dataset import ImageSet

_CHUNK_BYTES = 2**22


class PixelStore:
    def __init__(self, images: ImageSet, size: Size, file: IO[bytes], listener: Listener) -> None:
        self.file, self.shape, self.count = file, (*size, 3), len(images)
        self.image_bytes = 3 * size[0] * size[1]
        # Noise is seeded by the chunk, so this must depend on nothing but the image size.
        self.chunk = 16 * max(1, min(32, _CHUNK_BYTES // self.image_bytes // 16))
        content = hashlib.sha256(str(size).encode())
        for start in range(0, self.count, self.chunk):
            stop = min(start + self.chunk, self.count)
            pixels = images.read(np.arange(start, stop), size)
            content.update(pixels.data)
            file.write(pixels.data)
            listener(Progress("Reading images", stop, self.count))
        self.sha256 = content.hexdigest()

    def chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, self.chunk):
            yield self._read(start, self.chunk)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.concatenate([self._read(int(index), 1) for index in indices])

    def _read(self, start: int, count: int) -> np.ndarray:
        self.file.seek(start * self.image_bytes)
        content = self.file.read(count * self.image_bytes)
        return np.frombuffer(content, np.uint8).reshape(-1, *self.shape)
