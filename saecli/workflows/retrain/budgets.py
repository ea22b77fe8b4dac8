"""Whether more training is worth it, and which budget a model that fails would hold."""

from collections.abc import Sequence

from cil_export.common.events import Message
from saecli.evaluation.result import Check
from saecli.models.spec import ModelSpec
from saecli.threats.goals import Target
from saecli.workflows.audit.audit import Request

# Of a limit. The held-out images are harder to move than the test images will be: the original was
# trained on them, and they are all of classes that it knows.
SAFE_SHARE = 0.7
MOST_BUDGETS_TRIED = 3


def open_claims(claims: Sequence[Check], older: set[str]) -> list[Check]:
    """Those on an attack's rate that aren't safely met, and that training bears on."""
    return [
        claim
        for claim in claims
        if claim.threat and claim.release not in older and not _is_safe(claim)
    ]


def _is_safe(claim: Check) -> bool:
    """With about one standard error to spare, since few images may be held out.

    That is a third of the way to the interval's end, which is a 99.8% one on an early sample.
    """
    if claim.figure is None or claim.interval is None or claim.limit is None:
        return True
    low, high = claim.interval
    if claim.is_floor:
        return 1 - (2 * claim.figure + low) / 3 <= SAFE_SHARE * (1 - claim.limit)
    return (2 * claim.figure + high) / 3 <= SAFE_SHARE * claim.limit


def breaking_eps(request: Request, models: Sequence[ModelSpec], claims: list[Check]) -> int | None:
    """For the goal of the first of those claims that failed."""
    failed = [c.threat for c in claims if c.threat and c.status == "failed" and not c.is_change]
    if not (failed and failed[0].constraint.has_budget):
        return None
    request = request.with_({"baseline": None}, search=True, quick_search=True, fail_fast=False)
    if isinstance(failed[0].goal, Target) and len(request.gate.rate_limits) == 1:
        request = request.with_(targets=failed[0].goal.classes)
    searches = request.audit(models).searches
    return min((s.eps for s in searches if s.eps and s.limit is not None), default=None)


def largest_passing_eps(
    request: Request, models: Sequence[ModelSpec], claims: list[Check]
) -> int | None:
    """The search says where to look, and a whole audit confirms it."""
    eps = breaking_eps(request, models, claims)
    if eps is None:
        return None
    request.clock(Message("The limits aren't met. Looking for the largest ε at which they are."))
    request = request.with_({"baseline": None}, fail_fast=True, needs_pass=True)
    for attempt in range(1, MOST_BUDGETS_TRIED + 1):
        eps -= max(1, eps * attempt // 8)
        if eps < 1 or request.clock.is_over:
            break
        if request.with_(budgets=(eps,)).audit(models).status == "passed":
            return eps
    return None
