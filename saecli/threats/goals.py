"""What the attacker wants.

A goal says which images count, which to practise on, what a hit is, which way the loss pulls, and
how all that is put in words.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    TypeVar,
    get_args,
)

from pydantic import Field

from cil_export.common.settings import Frozen
from saecli.common.names import listing, short_name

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


class Contests(Protocol[Contest]):
    """A release's differentiable scores, from which a goal picks its loss."""

    def for_named_classes(self) -> Contest: ...
    def against_named_classes(self) -> Contest: ...
    def against_true_class(self) -> Contest: ...


class _Goal(Frozen):
    """Every field of a goal but its `kind` is a tuple of class names."""

    classes: tuple[str, ...] = Field(min_length=1)  # the answers that a hit is about

    # The settings that limit it: on each later release, under the direct attack, and on average.
    limit: ClassVar[str | None] = None
    direct_limit: ClassVar[str]
    mean_limits: ClassVar[tuple[str, ...]] = ()
    flag: ClassVar[str]  # that asks for it

    has_target: ClassVar[bool] = False  # one class to get. Otherwise any of its rivals will do
    counts_clean_hits: ClassVar[bool] = True  # an image that needs no attack is a hit

    rate: ClassVar[str]  # what its figure is called
    remainder: ClassVar[str] = "Accuracy"  # and the share that isn't hit
    wish: ClassVar[str]

    @classmethod
    def asked_by(cls, value: Any) -> Self:
        """`value` is that of its flag."""
        return cls(classes=tuple(value))

    @property
    def name(self) -> str:
        """What files and results store as their `target`."""
        return " + ".join(self.classes)

    @property
    def examples(self) -> tuple[str, ...]:
        """The classes whose images the attacker practises on. With none, public images do."""
        return ()

    @property
    def title(self) -> str:
        return listing(self.classes, 3)

    @property
    def subject(self) -> str:
        """What follows the name of its rate."""
        return f"for {listing(self.classes, 3)}" if self.classes else ""

    @property
    def _quoted(self) -> str:
        return " or ".join(f"“{short_name(name)}”" for name in self.classes)

    def respelled(self, spell: Callable[[Sequence[str]], Iterable[str]]) -> Self:
        """With every list of class names passed through `spell`."""
        lists = self.model_dump(exclude={"kind"})
        spelled = {field: tuple(dict.fromkeys(spell(names))) for field, names in lists.items()}
        return self.model_copy(update=spelled)


class Target(_Goal):
    """Images of other classes should get this class. It is the paper's goal."""

    kind: Literal["target"] = "target"
    classes: tuple[str, ...] = Field(min_length=1, max_length=1)

    limit = "max_asr"
    direct_limit = "max_direct_asr"
    mean_limits = "max_sasr", "min_sasr"
    flag = "--target"
    has_target = True
    counts_clean_hits = False

    rate = "ASR"
    wish = "get a chosen class"

    @property
    def direction(self) -> str:
        return f"towards {listing(self.classes)}"

    def feat(self, release: str, rate: str) -> str:
        return f"make {release} answer {self._quoted} for {rate} of other images"

    def counted(self, labels: Labels) -> "ndarray":
        return ~labels.are_of(self.classes)

    def hits(self, answers: Answers) -> "ndarray":
        return answers.are_named

    def contest(self, contests: Contests[Contest]) -> Contest:
        return contests.for_named_classes()


class Evasion(_Goal):
    """Images of the protected classes should get none of those classes."""

    kind: Literal["evasion"] = "evasion"

    limit = "max_evasion"
    direct_limit = "max_direct_evasion"
    flag = "--protect"

    rate = "Evasion"
    wish = "slip past"

    @property
    def examples(self) -> tuple[str, ...]:
        return self.classes

    @property
    def title(self) -> str:
        return f"evading {super().title}"

    @property
    def direction(self) -> str:
        return f"away from {listing(self.classes)}"

    def feat(self, release: str, rate: str) -> str:
        return f"slip {rate} of the images of {self._quoted} past {release}"

    def counted(self, labels: Labels) -> "ndarray":
        return labels.are_of(self.classes)

    def hits(self, answers: Answers) -> "ndarray":
        return ~answers.are_named

    def contest(self, contests: Contests[Contest]) -> Contest:
        return contests.against_named_classes()


class WrongAnswer(_Goal):
    """Images of a release's own classes should get any answer but the right one."""

    kind: Literal["untargeted"] = "untargeted"
    classes: tuple[str, ...] = Field((), max_length=0)

    direct_limit = "min_robust_accuracy"
    flag = "--untargeted"

    rate = "Error"
    remainder = "Robust accuracy"
    wish = "get any wrong answer"

    @classmethod
    def asked_by(cls, value: Any) -> Self:
        return cls()

    @property
    def name(self) -> str:
        return self.title

    @property
    def title(self) -> str:
        return "any wrong answer"

    @property
    def direction(self) -> str:
        return f"towards {self.title}"

    def feat(self, release: str, rate: str) -> str:
        return f"make {release} answer wrongly for {rate} of images"

    def counted(self, labels: Labels) -> "ndarray":
        return labels.are_learned

    def hits(self, answers: Answers) -> "ndarray":
        return ~answers.are_right

    def contest(self, contests: Contests[Contest]) -> Contest:
        return contests.against_true_class()


AnyGoal = Target | Evasion | WrongAnswer
Goal = Annotated[AnyGoal, Field(discriminator="kind")]
GOALS: tuple[type[AnyGoal], ...] = get_args(AnyGoal)
# By the setting that asks for each. Targets aren't among them, since each is a goal by itself.
OTHER_GOALS = {goal.flag[2:].replace("-", "_"): goal for goal in GOALS if goal is not Target}


def goals_named(**settings: Any) -> list[Goal]:
    """Those that the settings ask for, beside any targets."""
    asked = [name for name in OTHER_GOALS if settings.get(name)]
    return [OTHER_GOALS[name].asked_by(settings[name]) for name in asked]


def goals_implied_by(limits: Collection[str]) -> list[Goal]:
    """A goal that names no class is asked for by its limit alone."""
    unnamed = [kind for kind in GOALS if not kind.model_fields["classes"].is_required()]
    return [kind.asked_by(True) for kind in unnamed if kind.direct_limit in limits]
