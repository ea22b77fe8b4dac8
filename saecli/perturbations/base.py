"""What every kind of perturbation has, and what their files share."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cil_export.common.images import Size
from saecli.common.budget import LEVELS
from saecli.common.inputs import MIB
from saecli.perturbations.provenance import Provenance
from saecli.threats.threat import Threat

FORMAT = 1
MAX_FILE_BYTES = 256 * MIB
CHECKSUM = "content_sha256"
TEXT_FIELDS = ("method", "clip", "surrogate_sha256", "preprocessing")

Applier = Callable[[np.ndarray], np.ndarray]  # from uint8 [N,H,W,3] to the same


class AnyPerturbation:
    target: str
    eps: int
    provenance: dict[str, Any]
    name: str

    if TYPE_CHECKING:  # a field of some kinds, and derived in others

        @property
        def size(self) -> Size: ...

        @property
        def sha256(self) -> str: ...

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def save(self, path: str | Path) -> None:
        raise NotImplementedError

    def recorded_as(self, name: str, provenance: dict[str, Any]) -> Self:
        return replace(self, name=name, provenance=provenance)  # type: ignore[type-var]

    @cached_property
    def facts(self) -> Provenance:
        return Provenance.model_validate(self.provenance)

    @property
    def threat(self) -> Threat:
        return self.facts.threat_for(self.target, self.eps)

    @property
    def picture(self) -> np.ndarray | None:
        """uint8 [H,W,3], if it is the same for every image."""
        return None

    def apply_to_photos(
        self, photos: list[np.ndarray], apply: Applier | None = None
    ) -> list[np.ndarray]:
        """uint8 [H,W,3] of any sizes. Each change is made at our size, and then enlarged."""
        changes = self._changes_for(photos, apply or self.apply)
        return [
            add_levels(photo, enlarged(change, photo.shape[:2]))
            for photo, change in zip(photos, changes, strict=True)
        ]

    def _changes_for(self, photos: list[np.ndarray], apply: Applier) -> list[np.ndarray]:
        raise NotImplementedError


def enlarged(levels: np.ndarray, size: Size) -> np.ndarray:
    """[H,W,3], by the nearest pixel, so that no change loses its strength."""
    if levels.shape[:2] == size:
        return levels
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(levels.shape, size, strict=False)
    )
    return levels[rows][:, columns]


def stretched(levels: np.ndarray, eps: int) -> np.ndarray:
    """As a picture, in which −ε is black and +ε is white."""
    return ((levels / eps + 1) / 2 * LEVELS).round().clip(0, LEVELS).astype(np.uint8)


def add_levels(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    total = np.add(pixels, levels, dtype=np.int16)
    return total.clip(0, LEVELS, out=total).astype(np.uint8)


def to_metadata(
    target: str, eps: int, provenance: dict[str, Any], content: bytes
) -> dict[str, str]:
    facts = {k: v if k in TEXT_FIELDS else json.dumps(v) for k, v in provenance.items()}
    facts[CHECKSUM] = json.dumps(hashlib.sha256(content).hexdigest())
    return {"format": str(FORMAT), "target": target, "eps": str(eps), **facts}
