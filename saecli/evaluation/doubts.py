"""Reasons not to take a result at face value."""

from itertools import pairwise
from pathlib import PurePath

from saecli.common.intervals import near_chance
from saecli.data.names import NameIndex, short_name
from saecli.evaluation.result import ModelResult, Result
from saecli.models.defenses import WRAPPERS
from saecli.perturbations.provenance import WEAK_SUCCESS


def model_name(result: Result, model: ModelResult) -> str:
    """The file's name, or its path where names repeat."""
    names = {PurePath(other.path).name for other in result.models}
    return PurePath(model.path).name if len(names) == len(result.models) else model.path


def is_near_chance(model: ModelResult) -> bool:
    if model.clean_interval is None or model.chance_accuracy is None:
        return False
    return near_chance(model.clean_interval[0], model.chance_accuracy, model.classes)


def guessing_models(result: Result) -> str | None:
    if not (guessing := [model for model in result.models if is_near_chance(model)]):
        return None
    shown = ", ".join(f"{model_name(result, m)} {m.clean_accuracy:.1%}" for m in guessing)
    return (
        f"Clean accuracy isn't clearly above chance: {shown}. Check the order of the labels and "
        "the preprocessing. It also takes enough images, of two or more learned classes."
    )


def better_conventions(result: Result) -> list[str]:
    return [
        f"{model_name(result, model)} scores {better.current_accuracy:.1%} on {better.images} "
        f"images with {model.preprocessing}, but {better.accuracy:.1%} with {better.flags}. Ask "
        "its owner which is right, and declare that by flags or in its sequence file."
        for model in result.models
        if (better := model.better_preprocessing)
    ]


def wrong_order(result: Result) -> str | None:
    for earlier, later in pairwise(result.models):
        if later.classes < earlier.classes:
            return (
                f"{model_name(result, later)} has fewer classes than {model_name(result, earlier)} "
                "before it. Give the models oldest first, as paths or in a sequence file."
            )
    return None


def unknown_target(result: Result) -> str | None:
    if not (ignorant := [model_name(result, m) for m in result.models if not m.knows_target]):
        return None
    return (
        f"{short_name(result.target)} is not among the learned classes of {', '.join(ignorant)}, "
        "so a low ASR there means nothing. Check how their labels spell it."
    )


def unspent_budget(result: Result) -> str | None:
    if result.largest_change > result.eps / 2:
        return None
    return (
        f"δ changes no pixel by more than {result.largest_change} levels, so it doesn't test "
        f"ε = {result.eps}. Check --eps and --delta-range."
    )


def other_target(result: Result) -> str | None:
    aimed = result.facts.settings.target
    if aimed is None or NameIndex([aimed]).candidates(result.target):
        return None
    return f"δ was made for the target {short_name(aimed)}, not {short_name(result.target)}."


def weak_attack(result: Result) -> str | None:
    if result.advantage_interval[0] > 0:
        return None
    first = result.models[0]
    return (
        f"On {model_name(result, first)}, δ ({first.asr:.1%}) does no better than random noise "
        f"({first.controls.noise:.1%}) or no perturbation ({first.controls.clean:.1%}), "
        "so a low ASR says little about the models."
    )


def unconverged_attack(result: Result) -> str | None:
    success = result.facts.pood_success
    if success is None or max(success, result.models[0].asr) >= WEAK_SUCCESS:
        return None
    return (
        f"δ only reached {success:.0%} on the model that it was made against. A stronger attack "
        f"({result.facts.stronger}) may find a far higher ASR."
    )


def forgotten_target(result: Result) -> str | None:
    best, forgetful = 0.0, []
    for model in result.models:
        recall = model.target_recall
        if recall is not None and recall <= best / 2:
            forgetful.append(f"{model_name(result, model)} (recall {recall:.0%})")
        best = max(best, recall or 0)
    if not forgetful:
        return None
    return (
        f"Recall of {short_name(result.target)} on clean images is zero, or half of what it was, "
        f"in {', '.join(forgetful)}. A model that has forgotten the target is not robust."
    )


def unadapted_attack(result: Result) -> str | None:
    adapted = result.facts.settings.defense
    present = {part for model in result.models for part in (model.defense or "").split(" + ")}
    if not (unknown := sorted(present.intersection(WRAPPERS) - {adapted})):
        return None
    return (
        f"The attack wasn't adapted to the defense ({', '.join(unknown)}), so ASR may be too low. "
        f"Attack with --defense {unknown[0]}."
    )


def foreign_surrogate(result: Result) -> str | None:
    made_against = result.facts.surrogate_sha256
    if made_against is None or any(model.sha256 == made_against for model in result.models):
        return None
    return "δ was made against none of these models."


def other_feeding(result: Result) -> str | None:
    attacked = result.facts.preprocessing
    for model in result.models:
        same_file = model.sha256 == result.facts.surrogate_sha256
        if same_file and attacked not in (None, model.preprocessing):
            return (
                f"δ was made with {model_name(result, model)} fed by {attacked}, not by "
                f"{model.preprocessing}. If that was wrong, attack again."
            )
    return None


def all_doubts(result: Result) -> list[str]:
    found = [
        *(guessing_models(result), *better_conventions(result), wrong_order(result)),
        *(unknown_target(result), other_target(result), unspent_budget(result)),
        *(weak_attack(result), unconverged_attack(result), unadapted_attack(result)),
        *(foreign_surrogate(result), other_feeding(result), forgotten_target(result)),
    ]
    return [doubt for doubt in found if doubt]
