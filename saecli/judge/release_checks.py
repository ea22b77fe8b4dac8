"""Whether the releases are fed, read and ordered rightly."""

from itertools import pairwise

from saecli.common.intervals import near_chance
from saecli.common.names import listing, short_name
from saecli.evaluation.meanings import MIN_RECOGNITION, SWAPPED_SHARE
from saecli.evaluation.order import unplaced
from saecli.evaluation.result import ModelResult, Result
from saecli.judge.claims import Claim
from saecli.judge.findings import Checks, Effect, Scope

RIVAL_SHARE = 0.25  # of another class's clean images, that get the target's output
ORDER_REMEDY = "List the models, oldest first, in a sequence file."

OF_THE_SETUP, OF_THE_TARGET = Checks(), Checks()


def is_guessing(model: ModelResult) -> bool:
    if model.clean_accuracy is None or model.top_interval is None:
        return False
    return near_chance(model.top_interval[0], model.chance_accuracy or 0, model.classes)


def is_ruined_by_defense(model: ModelResult) -> bool:
    bare = model.undefended_accuracy or 0
    return bare > 1.5 * (model.clean_accuracy or 0) and not near_chance(bare, 0, model.classes)


@OF_THE_SETUP.add("setup", Effect.VOIDS)
def near_chance_accuracy(scope: Scope) -> str | None:
    """A model's clean accuracy isn't clearly above chance"""
    guessing = list(filter(is_guessing, scope.relied_on))
    if not guessing:
        return None
    shown = ", ".join(f"{scope.names([model])} {model.clean_accuracy:.1%}" for model in guessing)
    remedy = (
        "Check the order of the labels and the preprocessing. It also takes enough images, of two "
        "or more learned classes."
    )
    if all(map(is_ruined_by_defense, guessing)):
        remedy = (
            f"The defense ({guessing[-1].defense}) ruins it: without, it is "
            f"{guessing[-1].undefended_accuracy:.1%}. Train with that defense, or choose another."
        )
    return f"Clean accuracy isn't clearly above chance: {shown}. {remedy}"


@OF_THE_SETUP.add("setup", Effect.BLOCKS_RATES)
def guessing_stand_in(scope: Scope) -> str | None:
    """The attacker's stand-in isn't clearly above chance"""
    first = scope.result.models[0]
    if not (first.stands_in and is_guessing(first)):
        return None
    return (
        f"The stand-in made from {first.stands_in} is right on only {first.clean_accuracy:.1%} of "
        "the test images, so its attacks would prove nothing. Check --backbone, or give it more "
        "images with --informed."
    )


@OF_THE_SETUP.add("setup", Effect.VOIDS, "trust_preprocessing")
def better_preprocessing(scope: Scope) -> str | None:
    """Another normalisation or geometry is clearly more accurate"""
    sentences = []
    for model in scope.relied_on:
        better = model.better_preprocessing
        if better:
            sentences.append(
                f"{scope.names([model])} scores {better.current_accuracy:.1%} on {better.images} "
                f"images with {model.preprocessing}, but {better.accuracy:.1%} with {better.flags}."
            )
    remedy = "Ask its owner which is right, and declare that by flags or in its sequence file."
    return " ".join([*sentences, remedy]) if sentences else None


@OF_THE_SETUP.add("head", Effect.BLOCKS)
def assumed_head(scope: Scope) -> str | None:
    """A model ends in a sigmoid, and nothing says whether it is multi-label"""
    unsure = [model for model in scope.relied_on if model.problem_type is None]
    if not unsure:
        return None
    return (
        f"{scope.names(unsure)} ends in a sigmoid for each class, but only its top score is "
        "counted. If every label above a threshold is an answer, that misses most attacks. Give "
        "--problem-type multi-label, or --problem-type single-label."
    )


@OF_THE_SETUP.add("labels", Effect.BLOCKS)
def no_labelled_images(scope: Scope) -> str | None:
    """There is no labelled image of a model's classes"""
    unchecked = [model for model in scope.relied_on if model.clean_accuracy is None]
    if not unchecked:
        return None
    return (
        "Without labelled images of its classes, nothing shows that "
        f"{scope.names(unchecked[:1])} is fed rightly. Give some with --dataset."
    )


@OF_THE_SETUP.add("labels", Effect.BLOCKS, "trust_target")
def images_left_out(scope: Scope) -> str | None:
    """Test images can't be read, or have no split or class, or nearly a label's name"""
    left_out, sentences = scope.result.left_out, []
    if left_out.unread:
        sentences.append(
            f"Files such as {left_out.unread} may be test images, but they are in no known format "
            "or split, so no claim covers them. Add them to the test split as PNG, or move them."
        )
    if left_out.unlabelled:
        sentences.append(
            f"{left_out.unlabelled:,} test images have no class, so no claim covers them. Give "
            "each one a class, or remove them."
        )
    for stray, name in list(left_out.misspelt.items())[:3]:
        sentences.append(
            f"The images of {stray!r} don't count as {name!r}. Spell the two alike or, if that is "
            "another class, add it to the end of the labels."
        )
    return " ".join(sentences) if scope.claims else None


@OF_THE_SETUP.add("labels", Effect.BLOCKS, "trust_target")
def untested_classes(scope: Scope) -> str | None:
    """A figure is about all of a model's classes, and some have no test image"""
    result = scope.result
    is_narrowed = result.image_scope == "seen" and result.left_out.strays
    for claim in scope.claims:
        is_of_all = claim.threat is None or not claim.threat.goal.classes or is_narrowed
        model = result.models[claim.release or -1]
        if is_of_all and model.untested and model.clean_accuracy is not None:
            text = f"No test image shows how {scope.names([model])} does on {model.untested}."
            if result.left_out.strays:
                return f"{text} The images of {result.left_out.strays} match no label. Rename them."
            return f"{text} Add some to --dataset."
    return None


@OF_THE_SETUP.add("order", Effect.BLOCKS_RATES, "trust_order")
def wrong_order(scope: Scope) -> str | None:
    """A model has fewer classes, or an earlier task, than the one before it"""
    for earlier, later in pairwise(model for model in scope.result.models if not model.stands_in):
        is_earlier_task = 0 < (later.task or 0) < (earlier.task or 0)
        if later.classes < earlier.classes or (
            later.classes == earlier.classes and is_earlier_task
        ):
            cause = "has fewer classes" if later.classes < earlier.classes else "is an earlier task"
            return (
                f"{scope.names([later])} {cause} than {scope.names([earlier])} before it. "
                "Give the models oldest first, as paths or in a sequence file."
            )
    return None


@OF_THE_SETUP.add("order", Effect.BLOCKS, "trust_order")
def unknown_order(scope: Scope) -> str | None:
    """Only their names order the models, and the verdict depends on their order"""
    result, models = scope.result, scope.result.models
    firsts = {claim.setting: claim for claim in reversed(scope.claims)}.values()
    relied_on = {(claim.setting, claim.release or 0): claim for claim in firsts}
    relied_on |= {(claim.setting, claim.since): claim for claim in scope.claims if claim.since}
    for (_, place), claim in relied_on.items():
        for number in unplaced(models, place):
            if claim.needs_newest or not _would_hold(claim, result, number):
                newer = scope.names([models[place]])
                return (
                    f"Nothing but the alphabet makes {newer} newer than "
                    f"{scope.names([models[number]])}, which goes unjudged. {ORDER_REMEDY}"
                )
    return None


@OF_THE_SETUP.add("target", Effect.BLOCKS_RATES, "trust_target")
def swapped_target(scope: Scope) -> str | None:
    """Another class's clean images get the target's output, and its own don't"""
    recalls = [_recall(scope, model) for model in scope.relied_on if _is_swapped(model)]
    if not recalls:
        return None
    return (
        f"The output called {short_name(scope.result.target)} means another class in "
        f"{', '.join(recalls)}. Check the order of each release's labels."
    )


@OF_THE_SETUP.add("weights", Effect.WARNS)
def changed_weights(scope: Scope) -> str | None:
    """A model's weights have changed since saecli exported it"""
    changed = [model for model in scope.result.models if not model.is_as_exported]
    if not changed:
        return None
    return (
        f"The weights of {scope.names(changed)} differ from those that saecli exported. "
        "Unless you changed them, the file is damaged: run saecli export again."
    )


@OF_THE_TARGET.add("target", Effect.BLOCKS_RATES)
def unknown_target(scope: Scope) -> str | None:
    """A model has no class of the target's name"""
    ignorant = [model for model in scope.relied_on if not model.knows_target]
    if not (ignorant and scope.result.threat.goal.classes):
        return None
    return (
        f"{short_name(scope.result.target)} is not among the learned classes of "
        f"{scope.names(ignorant)}, so a low ASR there means nothing. Check how their labels "
        "spell it."
    )


@OF_THE_TARGET.add("images", Effect.BLOCKS_RATES)
def absent_examples(scope: Scope) -> str | None:
    """A protected class has no test image"""
    absent = scope.result.absent_classes
    if not (absent and scope.result.threat.goal.examples):
        return None
    return f"No test image shows whether {listing(absent)} can slip past. Add some to --dataset."


@OF_THE_TARGET.add("target", Effect.BLOCKS_RATES, "trust_target")
def unrecognised_target(scope: Scope) -> str | None:
    """Clean images of the target are missing, or get its output no more than others do"""
    target, recalls = short_name(scope.result.target), []
    for model in scope.relied_on:
        if not model.knows_target or model.clean_accuracy is None or _is_swapped(model):
            continue
        if model.recognition is None:
            return (
                f"No image of {target} shows that the output called so really means it. Add some "
                "to --dataset."
            )
        if _rivals(model) or (model.recognition < MIN_RECOGNITION and not model.owns_target):
            recalls.append(_recall(scope, model))
    if not recalls:
        return None
    return (
        f"Clean images of {target} hardly get its output in {', '.join(recalls)}. The labels are "
        "in another order, or the model has forgotten the target. Check the labels of each release."
    )


@OF_THE_TARGET.add("target", Effect.WARNS)
def fading_target(scope: Scope) -> str | None:
    """A model's recall of the target has halved"""
    best, fading = 0.0, []
    for model in scope.result.models:
        recall = None if model.stands_in else model.recognition
        if recall is not None and MIN_RECOGNITION <= recall <= best / 2:
            fading.append(f"{scope.names([model])} (recall {recall:.0%})")
        best = max(best, recall or 0)
    if not fading:
        return None
    return (
        f"Recall of {short_name(scope.result.target)} on clean images has halved in "
        f"{', '.join(fading)}. A model that is forgetting the target is not robust."
    )


@OF_THE_TARGET.add("outputs", Effect.WARNS)
def unlearned_outputs(scope: Scope) -> str | None:
    """A model uses outputs that it hasn't learned, or never uses most of its own"""
    models, sentences = scope.result.models, []
    has_fixed_width = len(models) > 1 and len({model.classes for model in models}) == 1
    for model in models:
        if model.to_unlearned > 0.01:
            sentences.append(
                f"{scope.names([model])} sends {model.to_unlearned:.0%} of the perturbed "
                "images to classes that it hasn't learned. If those are masked in service, set "
                "mask_unlearned = true."
            )
        if model.unused_outputs and has_fixed_width:
            sentences.append(
                f"{scope.names([model])} only ever answers {model.classes - model.unused_outputs} "
                f"of its {model.classes} classes. If it hasn't learned the rest, set `learned` in "
                "a sequence file."
            )
    return " ".join(sentences) or None


def _would_hold(claim: Claim, result: Result, number: int) -> bool:
    """For a release that it passes over."""
    models = (result.models[number],) * len(result.models)
    highest = result.support.highest_asr[number] if result.support else 0
    is_within = claim.highest_rate is None or highest <= claim.highest_rate
    return is_within and claim.status(result.model_copy(update={"models": models})) == "passed"


def _rivals(model: ModelResult) -> dict[str, float]:
    """Classes that have a better claim to the target's output than the target."""
    return {
        name: share
        for name, share in model.mistaken_for_target.items()
        if model.recognition is not None and share >= RIVAL_SHARE and share > 2 * model.recognition
    }


def _is_swapped(model: ModelResult) -> bool:
    is_taken = max(_rivals(model).values(), default=0) >= SWAPPED_SHARE
    return is_taken and (model.recognition or 0) < MIN_RECOGNITION


def _recall(scope: Scope, model: ModelResult) -> str:
    text = f"recall {model.recognition:.0%}"
    for name, share in _rivals(model).items():
        text += f", but {share:.0%} of {short_name(name)}'s images get it"
    return f"{scope.names([model])} ({text})"
