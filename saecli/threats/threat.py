"""One question about an attacker, stored with each perturbation and result."""

from typing import Any, Literal, Self

from cil_export.common.settings import Frozen
from saecli.threats.channel import Channel
from saecli.threats.constraints import Constraint, SharedDelta
from saecli.threats.goals import Goal, Target

AttackerName = Literal["inherited", "informed", "direct"]
Release = Literal["first", "judged"]


class Knowledge(Frozen):
    """What an attack may read."""

    release: Release = "first"  # a release that leaked stands for the first
    is_informed: bool = False  # it has images like the task's

    @property
    def attacker(self) -> AttackerName:
        if self.release == "judged":
            return "direct"
        return "informed" if self.is_informed else "inherited"


class Threat(Frozen):
    knowledge: Knowledge = Knowledge()
    goal: Goal
    constraint: Constraint
    channel: Channel = Channel()

    @classmethod
    def of_paper(cls, target: str, eps: int, attacker: AttackerName = "inherited") -> Self:
        knowledge = Knowledge(
            release="judged" if attacker == "direct" else "first",
            is_informed=attacker == "informed",
        )
        goal, constraint = Target(classes=(target,)), SharedDelta(eps=eps)
        return cls(knowledge=knowledge, goal=goal, constraint=constraint)

    def with_(self, **parts: Any) -> Self:
        return self.model_copy(update=parts)

    def at(self, eps: int) -> Self:
        if eps == self.constraint.eps:
            return self
        return self.with_(constraint=self.constraint.model_copy(update={"eps": eps}))

    @property
    def is_direct(self) -> bool:
        return self.knowledge.release == "judged"

    def having(self, release: Release) -> Self:
        return self.with_(knowledge=self.knowledge.model_copy(update={"release": release}))

    @property
    def limits(self) -> tuple[str, ...]:
        """The settings that limit it in an audit."""
        if self.is_direct:
            return (self.goal.direct_limit,)
        return tuple(filter(None, (self.goal.limit, *self.goal.mean_limits)))

    @property
    def needs_public_images(self) -> bool:
        return self.constraint.is_universal and not self.goal.examples

    @property
    def kind(self) -> object:
        """The same for threats that differ only in their classes. Reports give each a row."""
        return self.is_direct, self.goal.kind, self.constraint

    @property
    def techniques(self) -> dict[str, str]:
        """In MITRE ATLAS, release 2026.11."""
        crafting = (
            {"AML.T0043.000": "White-Box Optimization"}
            if self.is_direct
            else {"AML.T0043.002": "Black-Box Transfer"}
        )
        return crafting | {"AML.T0015": "Evade AI Model"}
