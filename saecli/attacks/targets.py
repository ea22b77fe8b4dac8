"""From the targets that a user typed to f_1's classes."""

from collections.abc import Sequence

from cil_export.common.errors import InputError
from saecli.common.names import name_key, short_name, synonyms
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelSpec
from saecli.threats.goals import GOALS, Goal, Target

ALL = "all"


def expand_targets(
    typed: Sequence[str], learned: Sequence[str], everything: Sequence[str] = ()
) -> list[str]:
    """A text is first taken whole, since a class may have a comma in its name, or be called all.

    Otherwise `all` stands for `everything`, or for the learned classes.
    """
    names, spellings = [], set(map(_spelling, learned))
    for text in typed:
        if _spelling(text) in spellings or short_name(text) != text:  # as WordNet has it
            names.append(text)
        elif name_key(text) == ALL:
            names += everything or learned
        else:
            names += [part.strip() for part in text.split(",") if part.strip()] or [text]
    return names


def goals_to_attack(
    targets: Sequence[str], others: Sequence[Goal], learned: Sequence[str] = ()
) -> list[Goal]:
    """Each gets a δ of its own, so they must be of one kind."""
    goals: list[Goal] = [Target(classes=(name,)) for name in expand_targets(targets, learned)]
    flags = [Target.flag] if targets else []
    flags += [goal.flag for goal in others]
    if not flags:
        raise InputError(f"Say what δ is for, with {' or '.join(goal.flag for goal in GOALS)}.")
    if len(flags) > 1:
        raise InputError(f"One δ serves one goal. Give {flags[0]} or {flags[1]}, not both.")
    return goals + [with_classes_expanded(goal, learned) for goal in others]


def with_classes_expanded(goal: Goal, learned: Sequence[str]) -> Goal:
    return goal.respelled(lambda names: expand_targets(names, learned))


def _spelling(name: str) -> str:
    """Names usually match by their first words too, which would take "road,table" for road."""
    return name_key(",".join(synonyms(name)))


def learned_classes(spec: ModelSpec) -> tuple[str, ...]:
    model = OnnxClassifier(spec)
    classes = model.classes()
    return tuple(classes[output] for output in model.learned())


def later_labels(models: Sequence[ModelSpec]) -> list[str]:
    """The class names declared for the models after f_1. None of those is opened."""
    return [name for later in models[1:] for name in later.labels or ()]
