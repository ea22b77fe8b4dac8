"""What the attacker wants: which images count, what a hit is, and which way the loss pulls."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from pydantic import Field

from cil_export.common.settings import Frozen

if TYPE_CHECKING:
    from numpy import ndarray

Contest = TypeVar("Contest", covariant=True)


class Labels(NamedTuple):
    """What is known of some images, as masks."""

    are_of: "Callable[[Sequence[str]], ndarray]"  # those classes
    are_learned: "ndarray"  # by the release


class Answers(NamedTuple):
    """What a release made of each image, as masks."""

    are_named: "ndarray"  # it gave one of the goal's classes
    are_right: "ndarray"


class Scores(Protocol[Contest]):
    """A release's differentiable scores, from which a goal picks its loss."""

    def for_named_classes(self) -> Contest: ...
    def against_named_classes(self) -> Contest: ...
    def against_true_class(self) -> Contest: ...


class _Goal(Frozen):
    classes: tuple[str, ...] = Field(min_length=1)

    # The settings that limit it: on each later release, under the direct attack, and on average.
    limit: ClassVar[str | None] = None
    direct_limit: ClassVar[str]
    mean_limits: ClassVar[tuple[str, ...]] = ()
    flag: ClassVar[str]  # that asks for it

    has_target: ClassVar[bool] = False  # a class that an encoder can steer δ towards
    needs_examples: ClassVar[bool] = False  # of its classes, for the attacker to practise on
    counts_clean_hits: ClassVar[bool] = True  # an image that needs no attack is a hit

    rate: ClassVar[str]  # what its figure is called
    wish: ClassVar[str]
    feat: ClassVar[str]
    title: ClassVar[str]
    direction: ClassVar[str]

    @property
    def name(self) -> str:
        """What files and results store as their `target`."""
        return " + ".join(self.classes)


class Target(_Goal):
    """Images of other classes should get this class. It is the paper's goal."""

    kind: Literal["target"] = "target"

    limit = "max_asr"
    direct_limit = "max_direct_asr"
    mean_limits = "max_sasr", "min_sasr"
    flag = "--target"
    has_target = True
    counts_clean_hits = False

    rate = "ASR"
    wish = "get a chosen class"
    feat = "make {release} answer {classes} for {rate} of other images"
    title = "{classes}"
    direction = "towards {classes}"

    def counted(self, labels: Labels) -> "ndarray":
        return ~labels.are_of(self.classes)

    def hits(self, answers: Answers) -> "ndarray":
        return answers.are_named

    def contest(self, scores: Scores[Contest]) -> Contest:
        return scores.for_named_classes()


class Evasion(_Goal):
    """Images of the protected classes should get none of those classes."""

    kind: Literal["evasion"] = "evasion"

    limit = "max_evasion"
    direct_limit = "max_direct_evasion"
    flag = "--protect"
    needs_examples = True

    rate = "Evasion"
    wish = "slip past"
    feat = "slip {rate} of the images of {classes} past {release}"
    title = "evading {classes}"
    direction = "away from {classes}"

    def counted(self, labels: Labels) -> "ndarray":
        return labels.are_of(self.classes)

    def hits(self, answers: Answers) -> "ndarray":
        return ~answers.are_named

    def contest(self, scores: Scores[Contest]) -> Contest:
        return scores.against_named_classes()


class WrongAnswer(_Goal):
    """Images of a release's own classes should get any answer but the right one."""

    kind: Literal["untargeted"] = "untargeted"
    classes: tuple[str, ...] = Field((), max_length=0)

    direct_limit = "min_robust_accuracy"
    flag = "--untargeted"

    rate = "Error"
    wish = "get any wrong answer"
    feat = "make {release} answer wrongly for {rate} of images"
    title = "any wrong answer"
    direction = "towards any wrong answer"

    @property
    def name(self) -> str:
        return self.title

    def counted(self, labels: Labels) -> "ndarray":
        return labels.are_learned

    def hits(self, answers: Answers) -> "ndarray":
        return ~answers.are_right

    def contest(self, scores: Scores[Contest]) -> Contest:
        return scores.against_true_class()


Goal = Annotated[Target | Evasion | WrongAnswer, Field(discriminator="kind")]
GOALS = Target, Evasion, WrongAnswer
GOAL_FLAGS = {"protect", "untargeted"}


def goals_named(protect: Sequence[str] = (), untargeted: bool = False) -> list[Goal]:
    """Those that the flags ask for, beside any targets."""
    goals: list[Goal] = []
    if protect:
        goals.append(Evasion(classes=tuple(protect)))
    if untargeted:
        goals.append(WrongAnswer())
    return goals


def goals_implied_by(limits: Collection[str]) -> list[Goal]:
    """A goal that names no class is asked for by its limit alone."""
    unnamed = [kind for kind in GOALS if not kind.model_fields["classes"].is_required()]
    return [kind.model_validate({}) for kind in unnamed if kind.direct_limit in limits]
