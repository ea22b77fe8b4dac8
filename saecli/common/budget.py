"""Budgets and rates as users type them. ε is in whole levels of 255."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from cil_export.common.errors import InputError

LEVELS = 255


def parse_eps(text: str | int) -> int:
    """`32` and `32/255` both mean 32 levels."""
    match = re.fullmatch(r"\s*(\d{1,9}\.?\d*|\.\d+)\s*(/\s*255(?:\.0*)?\s*)?", str(text))
    levels = float(match[1]) if match else -1
    if match and not match[2] and 0 < levels < 1:
        nearest = max(1, round(levels * LEVELS))
        raise InputError(
            f"--eps {text} is below one level. ε is counted in levels of 255: "
            f"write --eps {nearest} or --eps {nearest}/255."
        )
    if not 1 <= levels <= LEVELS or levels % 1:
        raise InputError(
            f"--eps {text} is not a whole number of levels from 1 to 255. "
            "Write it as --eps 32 or --eps 32/255."
        )
    return int(levels)


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _fraction(value: Any) -> float:
    text = str(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = -1
    if not 0 <= number <= 1:
        raise ValueError(f"{value} is not a rate; write a fraction such as 0.3, or 30%")
    return number


Fraction = Annotated[float, BeforeValidator(_fraction)]
