"""A sticker: its colours, and how it is put on an image and saved."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from cil_export.common.errors import InputError
from cil_export.common.files import derive_seed, write_atomically
from cil_export.common.images import Size
from cil_export.common.keys import key_of
from saecli.common.budget import LEVELS
from saecli.perturbations.base import AnyPerturbation, Applier, to_metadata
from saecli.threats.constraints import Sticker


@dataclass(frozen=True, eq=False)
class Patch(AnyPerturbation):
    """`colours` is float32 [3,S,S] in [0,1]. `size` is that of the model that it was made for."""

    colours: np.ndarray
    size: Size
    target: str
    provenance: dict[str, Any] = field(default_factory=dict)
    name: str = "δ"

    eps = LEVELS

    def __post_init__(self) -> None:
        is_colour = 0 <= self.colours.min() <= self.colours.max() <= 1
        if not (is_colour and isinstance(self.threat.constraint, Sticker)):
            raise InputError(f"{self.name} is no whole patch. Make it again.")

    @property
    def share(self) -> float:
        constraint = self.threat.constraint
        assert isinstance(constraint, Sticker)
        return constraint.share

    @property
    def sha256(self) -> str:
        return key_of(self.share, hashlib.sha256(self.colours.tobytes()).hexdigest())

    @property
    def picture(self) -> np.ndarray:
        return (self.colours.transpose(1, 2, 0) * LEVELS).round().astype(np.uint8)

    def with_random_colours(self, seed: int) -> "Patch":
        """A control: what covering the image does by itself."""
        colours = np.random.RandomState(seed).randint(0, 2, self.colours.shape)
        return replace(self, colours=colours.astype(np.float32))

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [N,H,W,3]. An image's own pixels seed its pose, so the pose never changes."""
        import torch

        from cil_export.common.pixels import to_images, to_pixels
        from saecli.perturbations.pasting import POSE_VALUES, paste

        seeds = (derive_seed(hashlib.sha256(image.tobytes()).hexdigest()) for image in pixels)
        poses = [np.random.RandomState(seed % 2**32).rand(POSE_VALUES) for seed in seeds]
        images, colours = to_images(torch.tensor(pixels)), torch.tensor(self.colours)
        return to_pixels(paste(images, colours, self.share, torch.tensor(np.array(poses, "f"))))

    def apply_to_photos(
        self, photos: list[np.ndarray], apply: Applier | None = None
    ) -> list[np.ndarray]:
        return [self.apply(photo[None])[0] for photo in photos]

    def save(self, path: str | Path) -> None:
        colours = np.ascontiguousarray(self.colours, np.float32)
        facts = {**self.provenance, "kind": "patch", "size": self.size}
        metadata = to_metadata(self.target, self.eps, facts, colours.tobytes())
        write_atomically(Path(path), save({"patch": colours}, metadata))
