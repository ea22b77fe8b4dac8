"""The one table of sanity checks. Warnings, verdicts, reports and the manual all come from it."""

from collections.abc import Sequence

from saecli.common.budget import flag_of
from saecli.evaluation.result import Result
from saecli.judge import attack_checks, release_checks
from saecli.judge.claims import Claim
from saecli.judge.findings import Finding, SanityCheck, Scope
from saecli.judge.gate import Gate

BEFORE_ANY_ATTACK = release_checks.OF_THE_SETUP
SANITY_CHECKS = [*BEFORE_ANY_ATTACK, *release_checks.OF_THE_TARGET, *attack_checks.OF_THE_ATTACK]


def findings(
    result: Result, claims: Sequence[Claim], gate: Gate, checks: list[SanityCheck] = SANITY_CHECKS
) -> list[Finding]:
    scope, found = Scope(result, claims, gate), []
    for check in checks:
        text = check.find(scope)
        if text:
            is_accepted = bool(check.accepted_by and getattr(gate, check.accepted_by))
            found.append(Finding(check.name, text, check.effect, check.accepted_by, is_accepted))
    return found


def overrides(gate: Gate) -> list[str]:
    settings = dict.fromkeys(check.accepted_by for check in SANITY_CHECKS)
    return [flag_of(name) for name in settings if name and getattr(gate, name)]
