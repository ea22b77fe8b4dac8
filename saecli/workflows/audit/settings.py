"""What an audit covers, and how it spends its time. Imports no torch."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cil_export.common.settings import Frozen
from saecli.common.budget import parse_eps
from saecli.evaluation.settings import Fraction

DEFAULT_FOLDER = Path("sae-audit")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"


def _duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(f"(?:{_PART})+", text := value.strip().lower()):
        raise ValueError(f"{value} is no length of time; write it as 90s, 3m or 1h30m")
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_PART, text))


class AuditSettings(Frozen):
    """Without `targets` or `budgets`, the attack's own target and ε stand."""

    targets: tuple[str, ...] = ()
    budgets: tuple[Annotated[int, BeforeValidator(parse_eps)], ...] = ()
    max_direct_asr: Fraction | None = None
    fail_fast: bool = False
    time_limit: Annotated[float, BeforeValidator(_duration), Field(gt=0)] | None = None  # seconds
