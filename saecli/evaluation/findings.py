"""What each sanity check looks for. A function gives its finding in words, or None."""

from collections.abc import Sequence
from itertools import pairwise

from saecli.common.intervals import near_chance
from saecli.data.names import NameIndex, short_name
from saecli.evaluation.result import ModelResult, Result
from saecli.evaluation.settings import Gate
from saecli.models.defenses import WRAPPERS
from saecli.perturbations.provenance import WEAK_SUCCESS

MIN_RECOGNITION = 0.1
RIVAL_SHARE = 0.5  # of another class's clean images, that get the target's output
MIN_LEAD = 0.05  # of δ over its controls, on f_1's own classes
MIN_UNBOUNDED_ASR = 0.5
FEWEST_STEPS = 24  # for files that don't say whether they converged


def _relied_on(result: Result, gate: Gate) -> Sequence[ModelResult]:
    """The judged models, and f_1, by which the attack is judged."""
    models = result.models
    return [models[0], models[-1]] if gate.judge == "last" and models[1:] else models


def _names(result: Result, models: Sequence[ModelResult]) -> str:
    return ", ".join(map(result.name_of, models))


def near_chance_accuracy(result: Result, gate: Gate) -> str | None:
    guessing = [
        model
        for model in _relied_on(result, gate)
        if model.clean_interval
        and near_chance(model.clean_interval[0], model.chance_accuracy or 0, model.classes)
    ]
    if not guessing:
        return None
    shown = ", ".join(f"{result.name_of(model)} {model.clean_accuracy:.1%}" for model in guessing)
    remedy = (
        "Check the order of the labels and the preprocessing. It also takes enough images, of two "
        "or more learned classes."
    )
    if all(is_ruined_by_defense(model) for model in guessing):
        remedy = (
            f"The defense ({guessing[-1].defense}) ruins it: without, it is "
            f"{guessing[-1].undefended_accuracy:.1%}. Train with that defense, or choose another."
        )
    return f"Clean accuracy isn't clearly above chance: {shown}. {remedy}"


def is_ruined_by_defense(model: ModelResult) -> bool:
    """For a model that is near chance."""
    bare = model.undefended_accuracy or 0
    return bare > 1.5 * (model.clean_accuracy or 0) and not near_chance(bare, 0, model.classes)


def better_preprocessing(result: Result, gate: Gate) -> str | None:
    found = [
        f"{result.name_of(model)} scores {better.current_accuracy:.1%} on {better.images} images "
        f"with {model.preprocessing}, but {better.accuracy:.1%} with {better.flags}."
        for model in _relied_on(result, gate)
        if (better := model.better_preprocessing)
    ]
    remedy = "Ask its owner which is right, and declare that by flags or in its sequence file."
    return " ".join([*found, remedy]) if found else None


def no_labelled_images(result: Result, gate: Gate) -> str | None:
    if not (unchecked := [m for m in _relied_on(result, gate) if m.clean_accuracy is None]):
        return None
    return (
        "Without labelled images of its classes, nothing shows that "
        f"{result.name_of(unchecked[0])} "
        "is fed rightly. Give some with --dataset."
    )


def wrong_order(result: Result, gate: Gate) -> str | None:
    for earlier, later in pairwise(result.models):
        is_earlier_task = later.task and earlier.task and later.task < earlier.task
        if later.classes < earlier.classes or (
            later.classes == earlier.classes and is_earlier_task
        ):
            cause = "has fewer classes" if later.classes < earlier.classes else "is an earlier task"
            return (
                f"{result.name_of(later)} {cause} than {result.name_of(earlier)} before it. "
                "Give the models oldest first, as paths or in a sequence file."
            )
    return None


def _excused_by_name(result: Result, start: int) -> list[ModelResult]:
    """The models before `start` that nothing shows to be older than it, nearest first."""
    models, is_linked, found = result.models, True, []
    for place in reversed(range(start)):
        model, is_linked = models[place], is_linked and models[place + 1].follows
        is_earlier_task = 0 < (model.task or 0) < (models[start].task or 0)
        if not (is_linked or is_earlier_task or model.classes < models[start].classes):
            found.append(model)
    return found


def unknown_order(result: Result, gate: Gate) -> str | None:
    """Only where the order decides the verdict: a model that it excuses is beyond a limit."""
    start = len(result.models) - len(gate.judged(result.models))
    for model in _excused_by_name(result, start):
        is_fooled = gate.max_asr is not None and model.asr_interval[1] > gate.max_asr
        is_inaccurate = (model.clean_interval or (1, 1))[0] < (gate.min_clean_accuracy or 0)
        if is_fooled or (is_inaccurate and gate.judge == "last"):
            return (
                f"Nothing but the alphabet puts {result.name_of(model)}, with ASR {model.asr:.1%}, "
                f"before {result.name_of(result.models[start])}, and so excuses it as an old "
                "release. "
                "List the models, oldest first, in a sequence file."
            )
    return None


def unknown_newest(result: Result, gate: Gate) -> str | None:
    if gate.measures_all or not (rivals := _excused_by_name(result, len(result.models) - 1)):
        return None
    return (
        f"Nothing but the alphabet makes {result.name_of(result.models[-1])} newer than "
        f"{_names(result, rivals)}. List the models, oldest first, in a sequence file."
    )


def unknown_target(result: Result, gate: Gate) -> str | None:
    if not (ignorant := [m for m in _relied_on(result, gate) if not m.knows_target]):
        return None
    return (
        f"{short_name(result.target)} is not among the learned classes of "
        f"{_names(result, ignorant)}, so a low ASR there means nothing. Check how their labels "
        "spell it."
    )


def _recall(result: Result, model: ModelResult) -> str:
    rivals = [
        f", but {share:.0%} of {short_name(name)}'s images get it"
        for name, share in _rivals(model).items()
    ]
    return f"{result.name_of(model)} (recall {model.recognition:.0%}{''.join(rivals)})"


def _rivals(model: ModelResult) -> dict[str, float]:
    """Classes that have a better claim to the target's output than the target."""
    return {
        name: share
        for name, share in model.mistaken_for_target.items()
        if model.recognition is not None and share >= RIVAL_SHARE and share > 2 * model.recognition
    }


def _is_swapped(model: ModelResult) -> bool:
    return bool(_rivals(model)) and (model.recognition or 0) < MIN_RECOGNITION


def swapped_target(result: Result, gate: Gate) -> str | None:
    if not (found := [_recall(result, m) for m in _relied_on(result, gate) if _is_swapped(m)]):
        return None
    return (
        f"The output called {short_name(result.target)} means another class in {', '.join(found)}. "
        "Check the order of each release's labels."
    )


def unrecognised_target(result: Result, gate: Gate) -> str | None:
    target, found = short_name(result.target), []
    for model in _relied_on(result, gate):
        if not model.knows_target or model.clean_accuracy is None or _is_swapped(model):
            continue
        if model.recognition is None:
            return (
                f"No image of {target} shows that the output called so really means it. Add some "
                "to --dataset."
            )
        if _rivals(model) or model.recognition < MIN_RECOGNITION:
            found.append(_recall(result, model))
    if not found:
        return None
    return (
        f"Clean images of {target} hardly get its output in {', '.join(found)}. The labels are in "
        "another order, or the model has forgotten the target. Check the labels of each release."
    )


def fading_target(result: Result, gate: Gate) -> str | None:
    best, fading = 0.0, []
    for model in result.models:
        recall = model.recognition
        if recall is not None and MIN_RECOGNITION <= recall <= best / 2:
            fading.append(f"{result.name_of(model)} (recall {recall:.0%})")
        best = max(best, recall or 0)
    if not fading:
        return None
    return (
        f"Recall of {short_name(result.target)} on clean images has halved in {', '.join(fading)}. "
        "A model that is forgetting the target is not robust."
    )


def empty_perturbation(result: Result, gate: Gate) -> str | None:
    return None if result.largest_change else "δ changes no pixel. Check --delta and --delta-range."


def unspent_budget(result: Result, gate: Gate) -> str | None:
    if not 0 < result.largest_change <= result.eps / 2:
        return None
    return (
        f"δ changes no pixel by more than {result.largest_change} levels, so it doesn't test "
        f"ε = {result.eps}. Check --eps and --delta-range."
    )


def other_target(result: Result, gate: Gate) -> str | None:
    aimed = result.facts.settings.target
    if aimed is None or NameIndex([aimed]).candidates(result.target):
        return None
    return (
        f"δ was made for the target {short_name(aimed)}, not {short_name(result.target)}. "
        "Leave --target out."
    )


def other_size(result: Result, gate: Gate) -> str | None:
    first = result.models[0]
    if not (first.size and result.size) or first.size == result.size:
        return None
    return (
        f"δ is {list(result.size)} and {result.name_of(first)} takes {list(first.size)}. Resizing "
        "the perturbed images changes δ's effect. Attack that model itself."
    )


def is_strong(result: Result) -> bool:
    own = result.strength
    return bool(own and own.lead_interval[0] > 0 and own.asr - own.control >= MIN_LEAD)


def weak_attack(result: Result, gate: Gate) -> str | None:
    own, support, first = result.strength, result.support, result.name_of(result.models[0])
    if is_strong(result) or (support and support.is_strong):
        return None
    if support and (support.unbounded_asr or 0) >= MIN_UNBOUNDED_ASR:
        return None
    if own is None:
        return f"No image of {first}'s other classes shows that δ works. Add some to --dataset."
    remedy = (
        f"Try {result.facts.stronger}, or more images. saecli audit can tell a robust model from "
        "a weak attack."
    )
    if support and support.unbounded_asr is not None:
        remedy = (
            f"With no limit on δ the attack still only reaches {support.unbounded_asr:.0%}, so the "
            "model's gradients mislead it. Try other --pood images, or --informed."
        )
    return (
        f"On {first}'s own classes, δ ({own.asr:.1%}) is hardly or no better than random noise "
        f"or no perturbation ({own.control:.1%}), so a low ASR says little. {remedy}"
    )


def noise_does_better(result: Result, gate: Gate) -> str | None:
    limits = [
        (m.controls, m.asr, gate.max_asr, result.name_of(m)) for m in gate.judged(result.models)
    ]
    for controls, asr, limit, name in [
        *limits,
        (result.controls, result.sasr, gate.max_sasr, "average"),
    ]:
        if limit is not None and asr <= limit < (rate := max(controls.noise, controls.clean)):
            return (
                f"On {name}, random noise or no perturbation reaches {rate:.1%}, which is beyond "
                f"the limit though δ ({asr:.1%}) isn't. Retrain or harden the model."
            )
    return None


def has_converged(result: Result) -> bool:
    """True too where a file can't say."""
    facts = result.facts
    if facts.converged is None:
        return not facts.history or (facts.settings.steps or FEWEST_STEPS) >= FEWEST_STEPS
    return facts.converged


def unconverged_attack(result: Result, gate: Gate) -> str | None:
    if result.support.converged if result.support else has_converged(result):
        return None
    return (
        "The attack stopped before its loss had levelled off, so a longer one may find a far "
        "higher ASR. Give it more --steps, or more time."
    )


def low_success(result: Result, gate: Gate) -> str | None:
    success = result.facts.pood_success
    if success is None or max(success, result.models[0].asr) >= WEAK_SUCCESS:
        return None
    return (
        f"δ only reached {success:.0%} on the model that it was made against. A stronger attack "
        f"({result.facts.stronger}) may find a higher ASR."
    )


def unadapted_attack(result: Result, gate: Gate) -> str | None:
    models = gate.judged(result.models) if gate.judge == "last" else result.models
    present = {part for model in models for part in (model.defense or "").split(" + ")}
    if not (unknown := sorted(present.intersection(WRAPPERS) - {result.facts.settings.defense})):
        return None
    return (
        f"The attack wasn't adapted to the defense ({', '.join(unknown)}), so ASR may be too low. "
        f"Attack with --defense {unknown[0]}."
    )


def foreign_surrogate(result: Result, gate: Gate) -> str | None:
    made_against = result.facts.surrogate_sha256
    if made_against is None or any(model.sha256 == made_against for model in result.models):
        return None
    return "δ was made against none of these models."


def other_preprocessing(result: Result, gate: Gate) -> str | None:
    facts = result.facts
    for model in result.models:
        is_surrogate = model.sha256 == facts.surrogate_sha256
        if is_surrogate and facts.preprocessing not in (None, model.preprocessing):
            return (
                f"δ was made with {result.name_of(model)} fed by {facts.preprocessing}, not by "
                f"{model.preprocessing}. Attack again, with the right preprocessing."
            )
    return None


def unlearned_outputs(result: Result, gate: Gate) -> str | None:
    found = []
    for model in result.models:
        if model.to_unlearned > 0.01:
            found.append(
                f"{result.name_of(model)} sends {model.to_unlearned:.0%} of the perturbed "
                "images to "
                "classes that it hasn't learned. If those are masked in service, set "
                "mask_unlearned = true."
            )
        if (
            model.unused_outputs
            and result.models[1:]
            and len({m.classes for m in result.models}) == 1
        ):
            found.append(
                f"{result.name_of(model)} only ever answers {model.classes - model.unused_outputs} "
                f"of its {model.classes} classes. If it hasn't learned the rest, set `learned` in "
                "a sequence file."
            )
    return " ".join(found) or None


def changed_weights(result: Result, gate: Gate) -> str | None:
    if not (changed := [model for model in result.models if not model.is_as_exported]):
        return None
    return (
        f"The weights of {_names(result, changed)} differ from those that saecli exported. Unless "
        "you changed them, the file is damaged: run saecli export again."
    )
