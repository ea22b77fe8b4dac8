"""How a perturbation was made. Every fact is optional, since other people's files have none."""

from enum import IntEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from cil_export.common.images import Geometry
from saecli.perturbations.kinds import Kind
from saecli.threats.goals import Goal
from saecli.threats.threat import AttackerName, Threat

# An attack that fools its own surrogate less often than this is reported as weak.
WEAK_SUCCESS = 0.5


class Breaker(IntEnum):
    """What first made an image fool the model that a per-image attack holds."""

    NONE = 0
    CLEAN = 1
    GRADIENT = 2
    PATTERN = 3
    SQUARE = 4
    SILENT = 5  # nothing did, but the attacks had no true signal to follow


class _Facts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _or_unknown(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """A program may have stored anything under a name that we use."""
        try:
            return validate(value)
        except ValidationError:
            return cls.model_fields[info.field_name or ""].default


class Curves(BaseModel):
    loss: list[float]
    gradient_norm: list[float]


class History(BaseModel):
    steps: list[int]
    terms: dict[str, Curves]


class RecordedSettings(_Facts):
    target: str | None = None
    steps: int | None = None
    augment: bool | None = None
    defense: str | None = None


class PoodFacts(_Facts):
    source: str | None = None
    images: int = 0
    digest: str | None = None  # of their pixels


class Provenance(_Facts):
    """A typed view of the dictionary that files and results hold."""

    method: str | None = None
    title: str | None = None
    kind: Kind | None = None
    attacker: AttackerName = "inherited"
    threat: Threat | None = None
    measured_for: Goal | None = None  # given when it was loaded
    settings: RecordedSettings = RecordedSettings()
    clip: str | None = None
    surrogate_sha256: str | None = None
    started_from: tuple[str, ...] = ()  # the SHA-256 of each other model that its start had read
    preprocessing: str | None = None
    geometry: Geometry = Geometry()
    pood: PoodFacts = PoodFacts()
    pood_success: float | None = None
    converged: bool | None = None
    is_confirmed: bool = True  # the real model is fooled wherever its surrogate clearly is
    stronger: str = "more --steps"
    history: History | None = None
    seconds: float = 0
    key: str | None = None

    def threat_for(self, target: str, eps: int) -> Threat:
        """A file without one has the paper's. The user may have given another target or ε."""
        papers = Threat.of_paper(target, eps, self.attacker)
        made_for = self.threat or papers
        goals = [
            goal for goal in (self.measured_for, made_for.goal) if goal and goal.name == target
        ]
        return made_for.with_(goal=(goals or [papers.goal])[0]).at(eps)
