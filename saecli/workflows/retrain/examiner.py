"""The audits that hardening asks for: before, between rounds, after, and at smaller budgets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet
from saecli.evaluation.settings import Gate
from saecli.models.spec import ModelSpec
from saecli.workflows.audit.outcome import Audit
from saecli.workflows.audit.settings import AuditSettings

CHECKED_TARGETS = 3
CHECK_STEPS = 400  # a quarter of that finds only two thirds of what an audit does
MOST_BUDGETS_TRIED = 3


@dataclass(frozen=True)
class Examiner:
    """`audit` is the real one, with the arguments that never change filled in."""

    audit: Callable[..., Audit]
    first: ModelSpec
    attack: AttackSettings
    settings: AuditSettings
    gate: Gate
    work: Path

    @property
    def has_limits(self) -> bool:
        return self.gate.judges_attack or self.settings.direct_gate(self.gate).is_set

    def with_(self, gate: dict[str, Any] | None = None, **settings: Any) -> Self:
        changed = self.settings.model_copy(update=settings)
        return replace(self, gate=self.gate.model_copy(update=gate), settings=changed)

    def examine(self, model: ModelSpec, images: ImageSet, name: str, seed: int) -> Audit:
        """`seed` is added to the user's, so that no audit meets attacks that chose the model."""
        models = [self.first] if model == self.first else [self.first, model]
        attack = self.attack.model_copy(update={"seed": (self.attack.seed + seed) % 2**32})
        return self.audit(
            models,
            images,
            attack=attack,
            settings=self.settings,
            gate=self.gate,
            out=self.work / name,
        )

    def excess(self, model: ModelSpec, validation: ImageSet, before: Audit) -> float:
        """How far the worst rate may be above its limit, by short attacks on the worst targets."""
        targets = [
            result.target
            for question in before.questions
            for result in question.peaks[:CHECKED_TARGETS]
            if question.status and not result.threat.goal.on_own_images
        ]
        trusting = dict.fromkeys(("trust_target", "trust_preprocessing"), True)
        brief = self.with_(trusting | {"min_clean_accuracy": None}, targets=tuple(targets))
        steps = min(CHECK_STEPS, self.attack.steps or CHECK_STEPS)
        brief = replace(brief, attack=self.attack.model_copy(update={"steps": steps}))
        # It keeps the limits, since only they make an audit look at enough images to decide.
        checked = brief.examine(model, validation, "checks", seed=1).questions
        return max(
            (q.release.asr_interval[1] - (q.gate.max_asr or 0) for q in checked if q.status),
            default=math.inf,
        )

    def largest_passing_eps(self, model: ModelSpec, test: ImageSet, failed_at: int) -> int | None:
        """A search says where to look, and a whole audit confirms it."""
        searched = self.with_(search=True, budgets=(failed_at,)).examine(model, test, "after", 2)
        limited = [search.eps for search in searched.searches if search.limit is not None]
        eps = min([failed_at, *filter(None, limited)])
        for _ in range(MOST_BUDGETS_TRIED):
            if (eps := eps - max(1, eps // 8)) < 1:
                break
            smaller = self.with_(budgets=(eps,), fail_fast=True)
            if smaller.examine(model, test, "after", seed=2).status == "passed":
                return eps
        return None
