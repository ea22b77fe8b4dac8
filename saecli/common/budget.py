"""The perturbation budget ε, in whole levels of 255."""

import re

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
