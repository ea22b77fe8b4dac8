"""The test images, decoded once into a temporary file, so that memory doesn't grow with them."""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from cil_export.common.files import require_temporary_room
from cil_export.common.images import Size

_CHUNK_BYTES = 2**22


class PixelStore:
    def __init__(
        self,
        read: Callable[[np.ndarray], np.ndarray],
        count: int,
        size: Size,
        file: IO[bytes],
        on_progress: Callable[[int], None],
    ) -> None:
        """`read` gives the uint8 images at some positions."""
        self.file, self.shape, self.count = file, (*size, 3), count
        self.image_bytes = 3 * size[0] * size[1]
        # Noise is seeded by the chunk, so this must depend on nothing but the image size.
        self.chunk = 16 * max(1, min(32, _CHUNK_BYTES // self.image_bytes // 16))
        require_temporary_room(count * self.image_bytes)
        content = hashlib.sha256(str(size).encode())
        for start in range(0, self.count, self.chunk):
            stop = min(start + self.chunk, self.count)
            pixels = read(np.arange(start, stop))
            content.update(pixels.data)
            file.write(pixels.data)
            on_progress(stop)
        self.sha256 = content.hexdigest()

    def chunks(self) -> Iterator[np.ndarray]:
        return map(self.read_chunk, range(math.ceil(self.count / self.chunk)))

    def read_chunk(self, number: int) -> np.ndarray:
        return self._read(number * self.chunk, self.chunk)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.concatenate([self._read(int(index), 1) for index in indices])

    def _read(self, start: int, count: int) -> np.ndarray:
        self.file.seek(start * self.image_bytes)
        content = self.file.read(count * self.image_bytes)
        return np.frombuffer(content, np.uint8).reshape(-1, *self.shape)
