"""What a sanity check is given, and what it finds."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from saecli.common.budget import flag_of
from saecli.evaluation.result import Check, ModelResult, Result
from saecli.judge.claims import Claim
from saecli.judge.gate import Gate


class Effect(Enum):
    VOIDS = "No pass or failure"
    BLOCKS = "No pass"
    BLOCKS_RATES = "No pass on an attack's rate"
    WARNS = "A warning"


class Scope(NamedTuple):
    result: Result
    claims: Sequence[Claim]
    gate: Gate

    @property
    def relied_on(self) -> Sequence[ModelResult]:
        """Those that are judged or compared with, and the attacker's, which judges the attack."""
        models, numbers = self.result.models, {claim.since or -1 for claim in self.claims} | {-1}
        if models[0].stands_in:  # we labelled it, and earlier releases may lack the goal's class
            numbers |= {claim.release or -1 for claim in self.claims}
        else:
            numbers |= {-len(models)} if self.gate.judge == "last" else {*range(-len(models), 0)}
        return [models[number] for number in sorted(numbers)]

    def names(self, models: Sequence[ModelResult]) -> str:
        return ", ".join(map(self.result.name_of, models))


Find = Callable[[Scope], str | None]  # its docstring is its line in the manual


class SanityCheck(NamedTuple):
    name: str
    find: Find
    effect: Effect
    accepted_by: str  # a field of Gate


class Checks(list[SanityCheck]):
    def add(self, name: str, effect: Effect, accepted_by: str = "") -> Callable[[Find], Find]:
        def add(find: Find) -> Find:
            self.append(SanityCheck(name, find, effect, accepted_by))
            return find

        return add


class Finding(NamedTuple):
    name: str
    text: str
    effect: Effect
    accepted_by: str = ""
    is_accepted: bool = False

    def blocks(self, claim: Claim) -> bool:
        return self.concerns(claim) and not self.is_accepted

    def concerns(self, claim: Claim) -> bool:
        if self.effect == Effect.WARNS:
            return False
        return self.effect != Effect.BLOCKS_RATES or claim.threat is not None

    @property
    def note(self) -> str:
        return (
            f"{self.text} {flag_of(self.accepted_by)} accepts this."
            if self.is_accepted
            else self.text
        )

    def as_check(self) -> Check:
        remedy = f" If it is as it should be, give {flag_of(self.accepted_by)}."
        detail = self.text + remedy if self.accepted_by else self.text
        return Check(name=self.name, status="inconclusive", detail=detail)


def other_reading(checks: Sequence[Check], is_measured: bool) -> list[Finding]:
    """For scores that fit a multi-label head too. `checks` are the claims under that reading.

    One that is merely close to its limit is no objection. Nor is a reading under which the
    releases are plainly guessing, and so weren't measured.
    """
    failures = [check.detail for check in checks if check.status == "failed"]
    if is_measured:
        open_ones = (check for check in checks if check.status == "inconclusive")
        failures += [check.detail for check in open_ones if check.figure is None or check.is_bound]
    if not failures:
        return []
    text = (
        "Nothing says which head the models have, and their clean scores fit a multi-label one "
        f"too. Read that way, the gate wouldn't pass: {failures[0]} Give --problem-type "
        "single-label or --problem-type multi-label."
    )
    return [Finding("head", text, Effect.BLOCKS)]
