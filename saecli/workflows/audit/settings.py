"""What an audit covers, and how it spends its time. Imports no torch."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from cil_export.common.errors import InputError
from cil_export.common.settings import Frozen, added_later
from cil_export.plan import TIMM, BackboneName
from saecli.attacks.settings import AttackSettings
from saecli.common.budget import parse_eps
from saecli.judge.gate import Gate, Limits
from saecli.threats.goals import Target, goals_implied_by

DEFAULT_FOLDER = Path("sae-audit")
LARGEST_SEARCHED = 32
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
    fail_fast: bool = False
    time_limit: Annotated[float, BeforeValidator(_duration), Field(gt=0)] | None = None  # seconds
    search: bool = False  # for the breaking budget
    quick_search: bool = False  # by short attacks alone, so a smaller budget may break it too
    leaked: Path | None = None  # the release that stands for f_1
    backbone: BackboneName | None = added_later()  # a stand-in for f_1 is made from it
    ray: str | None = None  # the address of a cluster, whose workers share out the goals
    needs_pass: bool = False  # with fail_fast, it stops at the first claim that doesn't hold
    compares: bool = False  # with another audit, so every attack runs even after a failure

    @model_validator(mode="after")
    def _names_one_attacker(self) -> Self:
        if self.backbone and not self.backbone.startswith(TIMM):
            raise ValueError("--backbone must be a pretrained one, such as timm:resnet18.a1_in1k")
        if self.backbone and self.leaked:
            raise ValueError("--backbone is for an attacker who has no release, so not --leaked")
        return self

    def require_limit(self, gate: Gate) -> None:
        if self.fail_fast and not gate.judges:
            raise InputError("--fail-fast has no effect without a limit, such as --max-asr.")


def typed_targets(attack: AttackSettings, settings: AuditSettings, limits: Limits) -> list[str]:
    """With no target, every class is one, unless only other goals were asked about."""
    typed = list(settings.targets or filter(None, [attack.target]))
    is_limited = bool(limits.keys() & {Target.limit, Target.direct_limit, *Target.mean_limits})
    if typed or attack.other_goals or (goals_implied_by(limits) and not is_limited):
        return typed
    return ["all"]
