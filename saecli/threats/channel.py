"""What lies between the attacker and the model."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from cil_export.common.settings import Frozen, Wrapper

NO_UPLOAD = "none"
_RANGES = {"resize": (8, 4096), "jpeg": (1, 100)}


def upload_steps(upload: str | None) -> list[tuple[str, int]]:
    steps = []
    for step in upload.split(",") if upload and upload != NO_UPLOAD else []:
        name, _, value = step.partition("=")
        if name not in _RANGES or not value.isdecimal():
            raise ValueError(
                f"{step!r} is no step; write resize=256, jpeg=75, or both with a comma"
            )
        if not _RANGES[name][0] <= int(value) <= _RANGES[name][1]:
            raise ValueError(f"{name} takes {' to '.join(map(str, _RANGES[name]))}, not {value}")
        steps.append((name, int(value)))
    return steps


def _spelled(value: Any) -> str:
    text = ",".join(value) if isinstance(value, list | tuple) else str(value)
    steps = upload_steps(re.sub(r"\s", "", text.lower()).replace("jpg=", "jpeg="))
    return ",".join(f"{name}={number}" for name, number in steps) or NO_UPLOAD


Upload = Annotated[str, BeforeValidator(_spelled)]


class Channel(Frozen):
    upload: Upload = NO_UPLOAD  # acts on the whole photo, before the model's own preprocessing
    defense: Wrapper | None = None  # acts on what the model is about to get

    @property
    def steps(self) -> list[tuple[str, int]]:
        return upload_steps(self.upload)

    @property
    def title(self) -> str:
        parts = []
        if self.steps:
            parts.append(f"through {self.upload}")
        if self.defense:
            parts.append(f"behind {self.defense}")
        return " and ".join(parts)

    @property
    def is_random(self) -> bool:
        return self.defense == "smoothing"

    def behind(self, defense: Wrapper | None) -> "Channel":
        return Channel(upload=self.upload, defense=defense)
