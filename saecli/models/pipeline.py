"""The one path from a photo to a release's answer.

    photo → perturbation → upload → crop and resize → defense → normalisation → graph → head

Measuring runs it as it stands here. An attack runs the same steps, and adds gradients to them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from cil_export.common.images import Geometry, Size
from cil_export.common.keys import key_of
from cil_export.common.settings import SMOOTHING_DRAWS, Wrapper
from saecli.data.dataset import ImageSet, spread
from saecli.models.classifier import OnnxClassifier
from saecli.models.defenses import TRAINED_IN, WRAPPERS, defended, through_jpeg
from saecli.threats.channel import NO_UPLOAD, Channel, upload_steps

# Beyond this many times the model's side, a photo costs more to simulate and changes no more.
MOST_ENLARGEMENT = 3
SIZED_PHOTOS = 64
RARE_SIZE = 0.03  # of the photos
_GRADIENTS = 4  # raise this whenever those through a channel or a threshold change


class View(NamedTuple):
    """The path up to the defense. Releases with the same view are shown the same pixels."""

    geometry: Geometry
    size: Size
    upload: str = NO_UPLOAD

    def steps_for(self, photo_size: Size) -> list[tuple[str, int]]:
        """None at all if the upload leaves such a photo as it is."""
        steps = upload_steps(self.upload)
        is_idle = all(step == ("resize", min(photo_size)) for step in steps)
        return [] if is_idle else steps

    def received(self, photo: np.ndarray) -> np.ndarray:
        image = Image.fromarray(photo)
        for step, value in upload_steps(self.upload):
            if step == "resize":
                size = with_shorter_side((image.height, image.width), value)
                image = image.resize(size[::-1], Image.Resampling.BILINEAR)
            else:
                image = through_jpeg(image, value)
        return np.asarray(self.geometry.fit(image, self.size))

    def fitted(self, photo: np.ndarray) -> np.ndarray:
        return np.asarray(self.geometry.fit(Image.fromarray(photo), self.size))

    def uploaded_size(self, size: Size) -> Size:
        for step, value in upload_steps(self.upload):
            size = with_shorter_side(size, value) if step == "resize" else size
        return size

    def window(self, photo_size: Size) -> tuple[slice, ...]:
        """The rows and columns of a photo that reach the model. The upload decides the crop."""
        size = self.uploaded_size(photo_size)
        axes = zip(photo_size, size, self.geometry.seen(size, self.size), strict=True)
        return tuple(
            slice(*(round(end * side / after) for end in ends)) for side, after, ends in axes
        )

    def sent(
        self, photos: list[np.ndarray], attack: Callable[[list[np.ndarray]], list[np.ndarray]]
    ) -> list[np.ndarray]:
        """The attacker's files. `attack` acts on the part of each that the model will see.

        Where the upload changes nothing, the attacker sends an image of the model's own size.
        """
        files, parts = [], []
        for photo in photos:
            size = photo.shape[0], photo.shape[1]
            files.append(photo.copy() if self.steps_for(size) else self.fitted(photo).copy())
            parts.append(files[-1][self.window(size)] if self.steps_for(size) else files[-1])
        for part, attacked in zip(parts, attack(parts), strict=True):
            part[:] = attacked
        return files

    def attacked(
        self, photos: list[np.ndarray], attack: Callable[[list[np.ndarray]], list[np.ndarray]]
    ) -> list[np.ndarray]:
        return [
            self.received(file) if self.steps_for((photo.shape[0], photo.shape[1])) else file
            for photo, file in zip(photos, self.sent(photos, attack), strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """`photo_size` is that of a typical upload, for attacks, which hold images at `size`."""

    model: OnnxClassifier
    size: Size
    channel: Channel
    photo_size: Size | None = None
    draws: int = SMOOTHING_DRAWS

    @property
    def view(self) -> View:
        return View(self.model.io.geometry, self.size, self.channel.upload)

    @cached_property
    def key(self) -> str:
        """Of all that can change an answer, or a gradient."""
        model = self.model
        return key_of(
            *([_GRADIENTS] if self.channel.title or model.head.threshold else []),
            *(model.file.sha256, model.io, model.signature, model.preprocessing, model.head),
            *(model.classes(), model.learned(), model.spec.mask_unlearned, model.provider),
            *(self.size, self.channel, self.simulated_size, self.channel.is_random and self.draws),
        )

    @property
    def defenses(self) -> str | None:
        """The one that was trained in, and the one that stands in front."""
        metadata = self.model.metadata
        built_in = TRAINED_IN.get(metadata.defense) if metadata else None
        return " + ".join(filter(None, (built_in, self.channel.defense))) or None

    @property
    def answerable(self) -> list[int]:
        """An output that was never learned can still win, unless it is masked."""
        if self.model.spec.mask_unlearned:
            return self.model.learned().tolist()
        return list(range(len(self.model.classes())))

    def answers(self, pixels: np.ndarray, seed: int, batch_size: int | None = None) -> np.ndarray:
        """For images that have come through the view."""
        predict = partial(self.model.answers, batch_size=batch_size)
        return defended(predict, self.model.shrunk(pixels), self.channel.defense, self.draws, seed)

    @cached_property
    def simulated_size(self) -> Size | None:
        """Of the photo that stands for an attack's image. None if the upload changes nothing."""
        photo_size = self.photo_size or self.size
        if not self.view.steps_for(photo_size):
            return None
        return with_shorter_side(photo_size, min(*photo_size, MOST_ENLARGEMENT * min(self.size)))

    def uploaded(self, pixels: np.ndarray) -> np.ndarray:
        """An attack's images, each sent as the visible part of a typical photo."""
        if self.simulated_size is None:
            return pixels
        rows, columns = self.photo_sources
        return np.stack([self.view.received(photo) for photo in pixels[:, rows][:, :, columns]])

    @cached_property
    def photo_sources(self) -> list[np.ndarray]:
        """For each row and each column of that photo, the one of the image that it copies."""
        assert self.simulated_size
        sources, window = [], self.view.window(self.simulated_size)
        for side, photo_side, span in zip(self.size, self.simulated_size, window, strict=True):
            places = (np.arange(photo_side) - span.start + 0.5) * side / (span.stop - span.start)
            sources.append(places.astype(int).clip(0, side - 1))
        return sources


def defense_of(model: OnnxClassifier, chosen: str | None) -> Wrapper | None:
    """The chosen one, or else the one that the model declares."""
    declared = model.metadata.defense if model.metadata else None
    return next((name for name in WRAPPERS if name == (chosen or declared)), None)


def with_shorter_side(size: Size, side: int) -> Size:
    return round(size[0] * side / min(size)), round(size[1] * side / min(size))


def typical_sizes(photos: ImageSet, size: Size) -> list[Size]:
    """One for each scale that the photos come in, beside a model of `size`. The commonest first."""
    by_scale: dict[int | None, list[Size]] = {}
    places = spread(np.arange(len(photos)), SIZED_PHOTOS)
    for own in (photos.open(int(place)).size[::-1] for place in places):
        scale = round(math.log2(min(min(own) / min(size), MOST_ENLARGEMENT)))
        by_scale.setdefault(None if own == size else scale, []).append(own)
    groups = sorted(by_scale.values(), key=len, reverse=True)
    common = [group for group in groups if len(group) >= RARE_SIZE * len(places)]
    return [sorted(group, key=math.prod)[len(group) // 2] for group in common]
