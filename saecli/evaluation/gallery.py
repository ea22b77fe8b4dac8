"""Test images as a release gets them, decoded once into files so that memory doesn't grow."""

import hashlib
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from cil_export.common.events import Listener, Progress
from cil_export.common.files import require_temporary_room
from cil_export.common.images import Size
from cil_export.common.keys import key_of
from saecli.common.names import name_key
from saecli.data.dataset import ImageSet
from saecli.models.pipeline import View
from saecli.threats.channel import NO_UPLOAD

Take = Callable[[np.ndarray], np.ndarray]  # the uint8 images at some places
Edit = Callable[[np.ndarray, list[np.ndarray]], list[np.ndarray]]  # of photos, given their places

_CHUNK_BYTES = 2**22
_PHOTOS_AT_ONCE = 16  # at their full size, on an upload path
GPU_IMAGES = 512  # that are handed over together, or its batches would never fill


class Shown(NamedTuple):
    """Images after a view. `key` identifies their pixels."""

    key: object
    take: Take


def chunk_length(size: Size) -> int:
    """Noise is seeded by the chunk, so this must depend on nothing but the images' size."""
    return 16 * max(1, min(32, _CHUNK_BYTES // (3 * size[0] * size[1]) // 16))


class Gallery:
    def __init__(self, images: ImageSet, files: ExitStack, listener: Listener) -> None:
        self.images, self.files, self.listener = images, files, listener
        self._clean: dict[View, Shown] = {}

    def chunks(self, size: Size, at_least: int = 1) -> list[np.ndarray]:
        length = chunk_length(size) * math.ceil(at_least / chunk_length(size))
        return np.split(np.arange(len(self.images)), range(length, len(self.images), length))

    def clean(self, view: View) -> Shown:
        if view not in self._clean:
            read = partial(self.read, view=view)
            self._clean[view] = self.stored(read, view.size, "Reading images", self.files)
        return self._clean[view]

    def sha256(self, view: View) -> str:
        true_classes = np.array([*map(name_key, self.images.class_names), ""])[self.images.labels]
        return key_of(self.clean(view).key, true_classes.tolist())

    def read(self, places: np.ndarray, view: View, edit: Edit | None = None) -> np.ndarray:
        """`edit` is the attacker's."""
        if view.upload == NO_UPLOAD:
            if edit:
                return np.stack(edit(places, list(self.clean(view).take(places))))
            return self.images.fitted_by(view.geometry).read(places, view.size)
        shown: list[np.ndarray] = []
        for part in np.split(places, range(_PHOTOS_AT_ONCE, len(places), _PHOTOS_AT_ONCE)):
            photos = [np.asarray(self.images.open(int(place))) for place in part]
            shown += (
                view.attacked(photos, partial(edit, part)) if edit else map(view.received, photos)
            )
        return np.stack(shown)

    def stored(
        self, read: Take, size: Size, job: str, files: ExitStack, at_least: int = 1
    ) -> Shown:
        """It lasts until `files` is closed. `read` gets `at_least` so many images at a time."""
        count, image_bytes = len(self.images), 3 * size[0] * size[1]
        require_temporary_room(count * image_bytes)
        file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        content = hashlib.sha256(str(size).encode())
        for places in self.chunks(size, at_least):
            pixels = np.ascontiguousarray(read(places))
            content.update(pixels.data)
            file.write(pixels.data)
            self.listener(Progress(job, places[-1] + 1, count))

        def take(places: np.ndarray) -> np.ndarray:
            pixels = np.empty((len(places), *size, 3), np.uint8)
            for image, place in zip(pixels, places, strict=True):
                file.seek(int(place) * image_bytes)
                file.readinto(image.data)
            return pixels

        return Shown(content.hexdigest(), take)
