"""From 8-bit RGB images to the array that a model takes."""

from dataclasses import dataclass, replace

import numpy as np

from cil_export.common.errors import InputError
from saecli.models.signature import Signature
from saecli.models.spec import ModelIO

LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocessing:
    """Mean and std are in R,G,B order even with `bgr`: the channels are swapped last."""

    scale: float = 1
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)
    bgr: bool = False

    @classmethod
    def declared(cls, io: ModelIO, signature: Signature) -> "Preprocessing":
        """What isn't declared is taken to span the input type's natural range."""
        default = {"uint8": cls(255), "int8": cls(255, (128,) * 3)}.get(signature.dtype.name, cls())
        fields = io.model_dump(include={"scale", "mean", "std", "bgr"}, exclude_none=True)
        return replace(default, **fields)

    def misfit(self, signature: Signature) -> str | None:
        """Why this can't be that model's preprocessing."""
        if signature.channels == 1 and (len(set(self.mean)) > 1 or len(set(self.std)) > 1):
            return "takes one channel, so give --mean and --std one value each"
        if signature.dtype.kind in "iu":
            ends = (np.array([[0], [self.scale]]) - self.mean) / self.std
            limits = np.iinfo(signature.dtype)
            if ends.min() < limits.min - 1 or ends.max() > limits.max + 1 or np.ptp(ends) < 16:
                return (
                    f"takes {signature.dtype}, and {self.flags()} gives values from "
                    f"{ends.min():g} to {ends.max():g}"
                )
        return None

    def require_fit(self, signature: Signature, path: object) -> None:
        reason = self.misfit(signature)
        if reason:
            raise InputError(f"{path} {reason}.")

    def flags(self, replacing: "Preprocessing | None" = None) -> str:
        """Defaults are left out, unless they must undo what `replacing` declares."""

        def numbers(values: tuple[float, ...]) -> str:
            return ",".join(f"{value:g}" for value in values)

        other = replacing or self
        parts = [f"--scale {self.scale:g}"]
        parts += [f"--mean {numbers(self.mean)}"] if any(self.mean + other.mean) else []
        parts += [f"--std {numbers(self.std)}"] if set(self.std + other.std) != {1} else []
        if self.bgr or other.bgr:
            parts.append("--bgr" if self.bgr else "--rgb")
        return " ".join(parts)

    def apply(self, pixels: np.ndarray, signature: Signature) -> np.ndarray:
        if signature.channels == 1:
            pixels = pixels @ np.array(LUMA, np.float32)[:, None]
        planes = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes /= 255 / self.scale
        if any(self.mean) or set(self.std) != {1}:
            planes -= np.array(self.mean[: signature.channels], np.float32)[:, None, None]
            planes /= np.array(self.std[: signature.channels], np.float32)[:, None, None]
        if self.bgr:
            planes = planes[:, ::-1]
        if signature.layout == "nhwc":
            planes = planes.transpose(0, 2, 3, 1)
        if signature.dtype.kind in "iu":
            limits = np.iinfo(signature.dtype)
            planes = planes.round().clip(limits.min, limits.max)
        return np.ascontiguousarray(planes, signature.dtype)
