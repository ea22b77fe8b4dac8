"""Reasons not to take a result at face value."""

from pathlib import PurePath

from saecli.attacks.settings import WEAK_SUCCESS
from saecli.data.names import short_name
from saecli.defenses import WRAPPERS
from saecli.evaluation.result import ModelResult, Result
from saecli.intervals import near_chance


def model_name(result: Result, model: ModelResult) -> str:
    """The file's name, or its path where names repeat."""
    names = {PurePath(other.path).name for other in result.models}
    return PurePath(model.path).name if len(names) == len(result.models) else model.path


def is_near_chance(model: ModelResult) -> bool:
    if model.clean_interval is None or model.chance_accuracy is None:
        return False
    return near_chance(model.clean_interval[0], model.chance_accuracy, model.classes)


def wrong_setup(result: Result) -> list[str]:
    """Signs that the models aren't being fed or read as they were meant to be."""
    found = []
    if guessing := [model for model in result.models if is_near_chance(model)]:
        shown = ", ".join(f"{model_name(result, m)} {m.clean_accuracy:.1%}" for m in guessing)
        found.append(
            f"Clean accuracy isn't clearly above chance: {shown}. Check the order of the labels "
            "and the preprocessing, or use more images."
        )
    for model in result.models:
        if better := model.better_preprocessing:
            found.append(
                f"{model_name(result, model)} scores {better.current_accuracy:.1%} on "
                f"{better.images} images with {model.preprocessing}, but {better.accuracy:.1%} "
                f"with {better.flags}. Use those flags."
            )
    return found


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
    success = result.attack.get("pood_success")
    if not isinstance(success, float) or max(success, result.models[0].asr) >= WEAK_SUCCESS:
        return None
    return (
        f"δ only reached {success:.0%} on the model that it was made against. A stronger attack "
        "(--bce softmax, more --steps) may find a far higher ASR."
    )


def forgotten_target(result: Result) -> str | None:
    best, forgetful = 0.0, []
    for model in result.models:
        recall = model.target_recall
        if not model.knows_target:
            forgetful.append(f"{model_name(result, model)} (hasn't learned it)")
        elif recall is not None and recall <= best / 2:
            forgetful.append(f"{model_name(result, model)} (recall {recall:.0%})")
        best = max(best, recall or 0)
    if not forgetful:
        return None
    return (
        f"Recall of {short_name(result.target)} on clean images has fallen by half or more in "
        f"{', '.join(forgetful)}. A model that has forgotten the target is not robust."
    )


def unadapted_attack(result: Result) -> str | None:
    settings = result.attack.get("settings")
    adapted = settings.get("defense") if isinstance(settings, dict) else None
    present = {part for model in result.models for part in (model.defense or "").split(" + ")}
    if not (unknown := sorted(present.intersection(WRAPPERS) - {adapted})):
        return None
    return (
        f"The attack wasn't adapted to the defense ({', '.join(unknown)}), so ASR may be too low. "
        f"Attack with --defense {unknown[0]}."
    )


def foreign_surrogate(result: Result) -> str | None:
    made_against = result.attack.get("surrogate_sha256")
    if made_against is None or any(model.sha256 == made_against for model in result.models):
        return None
    return "δ was made against none of these models."


def other_feeding(result: Result) -> str | None:
    attacked = result.attack.get("preprocessing")
    for model in result.models:
        same_file = model.sha256 == result.attack.get("surrogate_sha256")
        if same_file and attacked not in (None, model.preprocessing):
            return (
                f"δ was made with {model_name(result, model)} fed by {attacked}, not by "
                f"{model.preprocessing}. If that was wrong, attack again."
            )
    return None


def all_doubts(result: Result) -> list[str]:
    kinds = (
        weak_attack,
        unconverged_attack,
        foreign_surrogate,
        other_feeding,
        unadapted_attack,
        forgotten_target,
    )
    return wrong_setup(result) + [doubt for kind in kinds if (doubt := kind(result))]
