"""A release's pipeline in torch, for attacking and training.

A step that has no torch form is run as it really is, and only its gradient is approximated
(Athalye et al., 2018).
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.common.images import Size
from cil_export.common.pixels import to_images, to_pixels, with_smoothing_noise
from saecli.models.defenses import JPEG_QUALITY, TRANSFORMS
from saecli.models.heads import Head
from saecli.models.pipeline import Pipeline, with_shorter_side
from saecli.models.smooth_jpeg import smooth_jpeg
from saecli.models.surrogate import Answer, Surrogate, mixed

_SMALLEST_SHARE, _LARGEST_SHARE = 1e-30, 1 - 1e-7  # that float32 can tell from 0 and from 1
MEDIAN_REACH = 4 / 255


class Differentiable:
    def __init__(
        self,
        pipeline: Pipeline,
        surrogate: Surrogate,
        columns: list[int],
        is_per_image: bool = False,
    ) -> None:
        self.is_per_image = is_per_image
        self.pipeline, self.surrogate, self.columns = pipeline, surrogate, columns
        self.head = pipeline.model.head
        self._columns = torch.tensor(columns, device=surrogate.device)

    def answer(self, images: Tensor, every_output: bool = False) -> Answer:
        """It has a logit for each of `columns`, unless `every_output`."""
        answer = self.surrogate(self.through_channel(images))
        logits = self.for_each_output(answer.logits)
        return answer._replace(logits=logits if every_output else logits[:, self._columns])

    def for_each_output(self, logits: Tensor) -> Tensor:
        """From the surrogate's logits."""
        if self.head.squashed_by == "Sigmoid" and not self.surrogate.gives_logits:
            logits = _logit(logits)
        return for_each_class(logits, self.head)

    def through_channel(self, images: Tensor) -> Tensor:
        if self.pipeline.simulated_size:
            images = _really(self.pipeline.uploaded, images, self._smooth_upload(images))
        return through_defense(images, self.pipeline.channel.defense, self.is_per_image)

    def _smooth_upload(self, images: Tensor) -> Tensor:
        (rows, columns), (down, across) = self._placing_and_fitting
        photos = rows @ images @ columns.T
        for step, value in self.pipeline.channel.steps:
            if step == "resize":
                size = with_shorter_side((photos.shape[2], photos.shape[3]), value)
                photos = F.interpolate(photos, size, mode="bilinear", antialias=True)
            else:
                photos = smooth_jpeg(photos, value, self.is_per_image)
        return down @ photos @ across.T

    @cached_property
    def _placing_and_fitting(self) -> list[list[Tensor]]:
        """As a matrix for each axis: from an image to its photo, and from the upload back."""
        pipeline, size = self.pipeline, self.pipeline.simulated_size
        assert size
        size = pipeline.view.uploaded_size(size)
        placing, fitting = [], []
        for axis, (start, stop) in enumerate(pipeline.view.geometry.seen(size, pipeline.size)):
            step = (stop - start) / pipeline.size[axis]
            centres = start + step * (np.arange(pipeline.size[axis]) + 0.5) - 0.5
            placing.append(np.eye(pipeline.size[axis])[pipeline.photo_sources[axis]])
            distances = np.abs(np.arange(size[axis]) - centres[:, None])
            weights = (1 - distances / max(1, step)).clip(0)
            fitting.append(weights / weights.sum(1, keepdims=True))
        return [
            [torch.tensor(matrix).float().to(self.surrogate.device) for matrix in matrices]
            for matrices in (placing, fitting)
        ]


def real_logits(pipeline: Pipeline, pixels: np.ndarray) -> Tensor:
    """A logit for each class, from onnxruntime, for an attack's images. Smoothing draws once."""
    model, defense = pipeline.model, pipeline.channel.defense
    pixels = pipeline.uploaded(pixels)
    if pipeline.channel.is_random:
        pixels = to_pixels(with_smoothing_noise(to_images(torch.tensor(pixels))))
    elif defense:
        pixels = TRANSFORMS[defense](pixels)
    mixture = model.behind_squashing
    if mixture:
        members = [torch.from_numpy(own).float() for own in model.other_outputs(pixels, [*mixture])]
        return for_each_class(mixed(members, mixture), model.head)
    outputs = torch.from_numpy(model.outputs(pixels))
    if model.gives_labels:
        return F.one_hot(outputs[:, 0].long(), len(model.classes())).float()
    logits = outputs.float()
    if model.head.squashed_by == "Softmax":
        logits = logits.clamp(min=_SMALLEST_SHARE).log()
    elif model.head.squashed_by == "Sigmoid":
        logits = _logit(logits)
    return for_each_class(logits, model.head)


def _logit(shares: Tensor) -> Tensor:
    return shares.clamp(_SMALLEST_SHARE, _LARGEST_SHARE).logit()


def for_each_class(logits: Tensor, head: Head) -> Tensor:
    """A binary head's score and its threshold become two logits, of which the higher wins."""
    if head.problem_type != "binary":
        return logits
    score = logits[:, -1:]
    if logits.shape[1] == 2 and head.squashed_by != "Sigmoid":
        score = score - logits[:, :1]
    return F.pad(score, (1, 0), value=head.threshold_logit)


def enlarged(images: Tensor, size: Size) -> Tensor:
    """As δ is brought to a photo's size: no change loses its strength."""
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="nearest-exact")


def through_defense(images: Tensor, defense: str | None, is_per_image: bool = False) -> Tensor:
    return _DEFENSES[defense](images, is_per_image) if defense else images


def _really(
    transform: Callable[[np.ndarray], np.ndarray], images: Tensor, smooth: Tensor
) -> Tensor:
    """`transform` forwards, and its `smooth` part backwards."""
    transformed = to_images(torch.from_numpy(transform(to_pixels(images)))).to(images.device)
    return smooth + (transformed - smooth).detach()


def _jpeg(images: Tensor, is_per_image: bool) -> Tensor:
    return _really(TRANSFORMS["jpeg"], images, smooth_jpeg(images, JPEG_QUALITY, is_per_image))


def _median(images: Tensor, is_per_image: bool) -> Tensor:
    """In one image, the pixels near a median must move with it. A batch spreads its gradient."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    corners = [padded[..., :-1, :-1], padded[..., :-1, 1:], padded[..., 1:, :-1], images]
    values = torch.stack(corners, -1)
    median = values.kthvalue(3).values
    if not is_per_image:
        return median
    shares = (-(values - median[..., None]).detach().abs() / MEDIAN_REACH).softmax(-1)
    return median.detach() + (shares * (values - values.detach())).sum(-1)


_DEFENSES: dict[str, Callable[[Tensor, bool], Tensor]] = {
    "jpeg": _jpeg,
    "bit-depth": lambda images, _: _really(TRANSFORMS["bit-depth"], images, images),
    "median": _median,
    "smoothing": lambda images, _: with_smoothing_noise(images),
}
