"""From the flags that `audit`, `harden` and `update` share to settings and images."""

import time
from typing import TYPE_CHECKING, Any, get_args

from typer import Context

from cil_export.common.errors import InputError
from cil_export.common.settings import Wrapper
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings
from saecli.cli.groups import Auditing
from saecli.cli.inputs import Inputs
from saecli.cli.options import is_typed, settings_from, split
from saecli.common.budget import parse_eps
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.gate import Gate
from saecli.threats.goals import goals_implied_by
from saecli.workflows.audit.settings import AuditSettings, typed_targets

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet

SEARCH = "search"
_DEFENSES = ("none", *get_args(Wrapper))


class AuditFlags:
    def __init__(self, context: Context, flags: Auditing, inputs: Inputs, **attack: Any) -> None:
        self.flags, self.inputs, self.started = flags, inputs, time.monotonic()
        # A file's ε is for the other threats, but a typed one would be ignored.
        asked = split(flags.eps) if is_typed(context, "eps") or not flags.patch else []
        budgets = sorted({parse_eps(part) for part in asked if part != SEARCH})
        defenses = list(dict.fromkeys(split(flags.defense)))
        for name in defenses:
            if name not in _DEFENSES:
                raise InputError(f"--defense {name} is none of {', '.join(_DEFENSES)}.")
        scope = {"budgets": budgets, "search": SEARCH in asked, "compares": len(defenses) > 1}
        attack["clip"] = flags.clip or inputs.known.clip
        attack["preset"] = flags.preset or inputs.known.preset
        attack["method"] = "ensemble" if flags.per_image else "sae-plus"
        self.attack = settings_from(
            AttackSettings, context, target=None, eps=None, defense=None, **attack
        )
        self.settings = settings_from(AuditSettings, context, targets=flags.target, **scope)
        self.gate = gate_from(context)
        self.evaluations = {  # by defense; one under "" if none was named
            name: settings_from(EvaluationSettings, context, defense=name or None)
            for name in defenses or [""]
        }

    def settings_now(self, audits: int = 1) -> AuditSettings:
        """With its share of the time that is left, since reading the files counts too."""
        if self.settings.time_limit is None:
            return self.settings
        left = self.settings.time_limit - (time.monotonic() - self.started)
        return self.settings.model_copy(update={"time_limit": max(1, left) / audits})

    def attackers_images(self, attacks: bool = True) -> "tuple[ImageSet | None, ImageSet | None]":
        """The public images, fetched only if a threat needs them, and the informed ones."""
        inputs, informed = self.inputs, self.flags.informed
        public, own = self.flags.pood or inputs.known.pood, (inputs.dataset, inputs.known.dataset)
        others = [*self.attack.other_goals, *goals_implied_by(self.gate.limits)]
        has_targets = bool(typed_targets(self.attack, self.settings, self.gate.limits))
        needs_public = has_targets or not all(goal.examples for goal in others)
        if attacks and needs_public and self.attack.constraint.is_universal:
            public = public or DEFAULT_POOD
        return (
            inputs.public_images(public, "--pood", *own) if public else None,
            inputs.public_images(informed, "--informed") if informed else None,
        )


def gate_from(context: Context) -> Gate:
    if is_typed(context, "tolerance") and context.params["baseline"] is None:
        raise InputError("--tolerance has no effect without --baseline.")
    return settings_from(Gate, context)
