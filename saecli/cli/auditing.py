"""From the flags that `audit`, `harden` and `update` share to settings and images."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, get_args

from typer import Context

from cil_export.common.errors import InputError
from cil_export.common.events import Listener
from cil_export.common.settings import Wrapper
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings
from saecli.cli.groups import Auditing
from saecli.cli.locations import public_images
from saecli.cli.options import is_typed, settings_from, split
from saecli.common.budget import parse_eps
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.gate import Gate
from saecli.threats.goals import goals_implied_by
from saecli.workflows.audit.settings import AuditSettings, typed_targets
from saecli.workflows.run_folder import Remembered

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet

SEARCH = "search"
_DEFENSES = ("none", *get_args(Wrapper))


@dataclass(frozen=True)
class AuditFlags:
    attack: AttackSettings
    settings: AuditSettings
    gate: Gate
    evaluations: dict[str, EvaluationSettings]  # by defense; one under "" if none was named
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def of(
        cls, context: Context, flags: Auditing, known: Remembered, **attack: Any
    ) -> "AuditFlags":
        # A file's ε is for the other threats, but a typed one would be ignored.
        asked = split(flags.eps) if is_typed(context, "eps") or not flags.patch else []
        budgets = sorted({parse_eps(part) for part in asked if part != SEARCH})
        defenses = list(dict.fromkeys(split(flags.defense)))
        for name in defenses:
            if name not in _DEFENSES:
                raise InputError(f"--defense {name} is none of {', '.join(_DEFENSES)}.")
        if is_typed(context, "tolerance") and flags.baseline is None:
            raise InputError("--tolerance has no effect without --baseline.")
        scope = {"budgets": budgets, "search": SEARCH in asked, "compares": len(defenses) > 1}
        attack |= {"clip": flags.clip or known.clip, "preset": flags.preset or known.preset}
        attack |= {"method": "ensemble" if flags.per_image else "sae-plus"}
        return cls(
            settings_from(AttackSettings, context, target=None, eps=None, defense=None, **attack),
            settings_from(AuditSettings, context, targets=flags.target, **scope),
            settings_from(Gate, context),
            {
                name: settings_from(EvaluationSettings, context, defense=name or None)
                for name in defenses or [""]
            },
        )

    def settings_now(self, audits: int = 1) -> AuditSettings:
        """With its share of the time that is left, since reading the files counts too."""
        if self.settings.time_limit is None:
            return self.settings
        left = self.settings.time_limit - (time.monotonic() - self.started)
        return self.settings.model_copy(update={"time_limit": max(1, left) / audits})

    def attackers_images(
        self,
        flags: Auditing,
        source: str,
        known: Remembered,
        listener: Listener,
        attacks: bool = True,
    ) -> "tuple[ImageSet | None, ImageSet | None]":
        """The public images, fetched only if a threat needs them, and the informed ones."""
        public = flags.pood or known.pood
        others = [*self.attack.other_goals, *goals_implied_by(self.gate.limits)]
        has_targets = bool(typed_targets(self.attack, self.settings, self.gate.limits))
        needs_public = has_targets or not all(goal.examples for goal in others)
        if attacks and needs_public and self.attack.constraint.is_universal:
            public = public or DEFAULT_POOD
        return (
            public_images(public, "--pood", [source, known.dataset], listener) if public else None,
            public_images(flags.informed, "--informed", [], listener) if flags.informed else None,
        )
