"""Whether δ is a fair try, so that its failure means something."""

from saecli.common.intervals import rate_interval
from saecli.common.names import NameIndex
from saecli.evaluation.result import Result
from saecli.judge.claims import Claim
from saecli.judge.findings import Checks, Effect, Scope
from saecli.models.defenses import WRAPPERS
from saecli.perturbations.provenance import WEAK_SUCCESS
from saecli.threats.goals import Target

MIN_LEAD = 0.05  # of δ over its controls, on the attacked release's own classes
MIN_UNBOUNDED_RATE = 0.5
MOST_BROKEN_BLINDLY = 0.05  # of the images
FEWEST_STEPS = 24  # for files that don't say whether they converged

OF_THE_ATTACK = Checks()
_WEAK = Effect.BLOCKS_RATES, "allow_weak_attack"


def is_strong(result: Result) -> bool:
    strength = result.strength
    if strength is None:
        return False
    return strength.lead_interval[0] > 0 and strength.asr - strength.control >= MIN_LEAD


@OF_THE_ATTACK.add("budget", Effect.BLOCKS_RATES)
def empty_perturbation(scope: Scope) -> str | None:
    """δ is all zeros"""
    if scope.result.largest_change or scope.result.support:
        return None
    return "δ changes no pixel. Check --delta and --delta-range."


@OF_THE_ATTACK.add("budget", *_WEAK)
def unspent_budget(scope: Scope) -> str | None:
    """δ uses half of ε or less"""
    result = scope.result
    if result.support or not 0 < result.largest_change <= result.eps / 2:
        return None
    return (
        f"δ changes no pixel by more than {result.largest_change} levels, so it doesn't test "
        f"ε = {result.eps}. Check --eps and --delta-range."
    )


@OF_THE_ATTACK.add("attack", *_WEAK)
def other_goal(scope: Scope) -> str | None:
    """δ was made for another goal"""
    facts, goal = scope.result.facts, scope.result.threat.goal
    if scope.result.support:  # an audit's own attacks ran too, and did no better
        return None
    if facts.threat:
        aim = facts.threat.goal
    elif facts.settings.target:
        aim = Target(classes=(facts.settings.target,))
    else:
        return None
    if aim.kind == goal.kind and NameIndex([aim.name]).candidates(goal.name):
        return None
    return f"δ was made {aim.direction}, not {goal.direction}. Make one with {goal.flag}."


@OF_THE_ATTACK.add("attack", *_WEAK)
def other_size(scope: Scope) -> str | None:
    """δ has another size than the first model's input"""
    result, first = scope.result, scope.result.models[0]
    if not (first.size and result.size) or first.size == result.size or result.support:
        return None
    return (
        f"δ is {list(result.size)} and {result.name_of(first)} takes {list(first.size)}. Resizing "
        "the perturbed images changes δ's effect. Attack that model itself."
    )


@OF_THE_ATTACK.add("attack", *_WEAK)
def other_preprocessing(scope: Scope) -> str | None:
    """δ was made with other preprocessing"""
    facts = scope.result.facts
    for model in scope.result.models:
        is_surrogate = model.sha256 == facts.surrogate_sha256
        is_other = facts.preprocessing not in (None, model.preprocessing)
        if is_surrogate and is_other and not scope.result.support:
            return (
                f"δ was made with {scope.names([model])} fed by {facts.preprocessing}, not by "
                f"{model.preprocessing}. Attack again, with the right preprocessing."
            )
    return None


@OF_THE_ATTACK.add("attack", *_WEAK)
def other_channel(scope: Scope) -> str | None:
    """δ was made for another defense or upload path"""
    result, upload = scope.result, scope.result.threat.channel.upload
    if result.support:  # an audit attacks through each channel that it measures
        return None
    made_for = result.facts.threat.channel.upload if result.facts.threat else "none"
    if made_for != upload:
        return (
            "The attack wasn't adapted to the upload path, so its rate may be too low. Attack "
            f"with --upload {upload}."
        )
    for number in scope.gate.judged(len(result.models)):
        wrapper = (result.models[number].defense or "").split(" + ")[-1]
        defense = wrapper if wrapper in WRAPPERS else "none"
        if defense != (result.facts.settings.defense or "none"):
            return (
                f"The attack wasn't adapted to the defense ({defense}), so ASR may be too low. "
                f"Attack with --defense {defense}."
            )
    return None


@OF_THE_ATTACK.add("attack", *_WEAK)
def indirect_attack(scope: Scope) -> str | None:
    """A limit is on the direct attack, and δ wasn't made against the newest model"""
    result = scope.result
    is_direct = any(claim.setting == result.threat.goal.direct_limit for claim in scope.claims)
    if not is_direct or result.support or result.facts.surrogate_sha256 == result.models[-1].sha256:
        return None
    return (
        f"δ wasn't made against {result.name_of(result.models[-1])}, so it says little of a direct "
        "attack. Attack that model, or use saecli audit."
    )


@OF_THE_ATTACK.add("architecture", *_WEAK)
def other_architecture(scope: Scope) -> str | None:
    """Only one of the attacker's model and a judged release is a transformer"""
    first, models = scope.result.models[0], scope.result.models
    limited = [models[claim.release or -1] for claim in scope.claims if not claim.is_change]
    others = [own for own in limited if own.has_attention != first.has_attention]
    if not (others and scope.result.support):
        return None
    kinds = {False: "a network without attention", True: "a transformer"}
    return (
        f"{scope.names([first])} is {kinds[first.has_attention]}, and {scope.names(others[:1])} is "
        f"{kinds[others[0].has_attention]}. Our attacks often fail to carry across such a change, "
        "so this audit couldn't test an attacker who expects it. Give --backbone with a public "
        "network of the new kind, or limit the direct attack instead."
    )


@OF_THE_ATTACK.add("gradients", Effect.BLOCKS_RATES)
def no_gradients(scope: Scope) -> str | None:
    """The model gives no gradient, so only its scores were attacked"""
    if scope.result.has_gradients:
        return None
    return (
        "The attacked model gives no gradient, so only Square attacked it, and a stronger attack "
        "may find more. saecli inspect says what stops the gradient."
    )


@OF_THE_ATTACK.add("gradients", *_WEAK)
def hidden_gradients(scope: Scope) -> str | None:
    """Attacks without gradients clearly break over 5% of the images that the others left"""
    counts = scope.result.broken_by
    blind, images = counts.get("square", 0) + counts.get("pattern", 0), sum(counts.values())
    if not scope.result.has_gradients or rate_interval(blind, images)[0] <= MOST_BROKEN_BLINDLY:
        return None
    return (
        f"Square and plain patterns broke {blind / images:.0%} of the images after the gradient "
        "attacks had failed on them. The model hides its gradient, so it is probably "
        "weaker than any of these attacks shows."
    )


@OF_THE_ATTACK.add("gradients", *_WEAK)
def silent_images(scope: Scope) -> str | None:
    """Some images gave the attacks no signal, and the claim fails if those count as fooled"""
    result, share = scope.result, scope.result.silent_share

    def is_in_doubt(claim: Claim) -> bool:
        if claim.highest_rate is None:
            return claim.is_change and share > MOST_BROKEN_BLINDLY
        model = result.models[claim.release] if claim.release else None
        highest = model.asr_interval[1] if model else result.sasr_interval[1]
        return min(1, highest + share) > claim.highest_rate

    if not share or (scope.claims and not any(map(is_in_doubt, scope.claims))):
        return None
    remedy = (
        "Export the model in float32, with its logits as the output and nothing that clips or "
        "squashes them."
    )
    if result.threat.channel.steps and not result.threat.constraint.is_universal:
        remedy = (
            "Attacks practise on a simulated upload of each photo, and may fool only that. An "
            "audit without --upload simulates nothing, and so shows whether that is the cause."
        )
    return (
        f"On {share:.0%} of the images, a score of {result.name_of(result.models[0])} gave the "
        f"attacks no true gradient, or a false success, so they may only seem to resist. {remedy}"
    )


@OF_THE_ATTACK.add("gradients", *_WEAK)
def unconfirmed_surrogate(scope: Scope) -> str | None:
    """δ fools the model as rebuilt in torch, but not the real one"""
    if scope.result.facts.is_confirmed:
        return None
    return (
        "δ fools the model as saecli rebuilt it in torch, but not as onnxruntime runs it. The "
        "attack followed misleading gradients. Attack the float32 model that it was made from."
    )


@OF_THE_ATTACK.add("convergence", *_WEAK)
def unconverged_attack(scope: Scope) -> str | None:
    """More steps may still raise the figure"""
    support, facts = scope.result.support, scope.result.facts
    if support and support.steps_needed:
        cause = f"{support.steps} steps are too few to trust: some attacks take off late."
        if support.gain:
            cause = (
                f"Doubling the steps to {support.steps} still added {100 * support.gain:.1f} "
                "points, so a longer attack may find a higher rate."
            )
        return f"{cause} Give --steps {support.steps_needed} (harden's --attack-steps)."
    has_converged = facts.converged
    if has_converged is None:  # other people's files can't say
        has_converged = not facts.history or (facts.settings.steps or FEWEST_STEPS) >= FEWEST_STEPS
    if support or has_converged:
        return None
    return (
        "The attack stopped before its loss had levelled off, so a longer one may find a far "
        "higher ASR. Give it more --steps, or more time."
    )


@OF_THE_ATTACK.add("attack strength", *_WEAK)
def weak_attack(scope: Scope) -> str | None:
    """On the attacked model's own classes, δ doesn't beat noise both clearly and by 5 points"""
    result, support, strength = scope.result, scope.result.support, scope.result.strength
    first, unbounded = result.name_of(result.models[0]), support and support.unbounded_asr
    if is_strong(result) or (unbounded or 0) >= MIN_UNBOUNDED_RATE:
        return None
    if support and (support.is_strong or result.lower_bound):
        return None
    if strength is None:
        return f"No image of {first}'s other classes shows that δ works. Add some to --dataset."
    remedy = (
        f"Try {result.facts.stronger}, or more images. saecli audit can tell a robust model from "
        "a weak attack."
    )
    if unbounded is not None:
        remedy = (
            f"With no limit on δ the attack still only reaches {unbounded:.0%}, so the "
            "model's gradients mislead it. Try other --pood images, or --informed."
        )
    return (
        f"On {first}'s own classes, δ ({strength.asr:.1%}) is hardly or no better than random "
        f"noise or no perturbation ({strength.control:.1%}), so a low ASR says little. {remedy}"
    )


@OF_THE_ATTACK.add("attack strength", *_WEAK)
def noise_does_better(scope: Scope) -> str | None:
    """Noise or no δ is beyond the limit, though δ is within it"""
    result = scope.result
    for claim in scope.claims:
        model = result.models[claim.release] if claim.release else None
        rate, controls = (model.asr, model.controls) if model else (result.sasr, result.controls)
        by_chance = max(controls.noise, controls.clean)
        if claim.highest_rate is not None and rate <= claim.highest_rate < by_chance:
            return (
                f"On {claim.release_name or 'average'}, random noise or no perturbation reaches "
                f"{by_chance:.1%}, which is beyond the limit though δ ({rate:.1%}) isn't. Retrain "
                "or harden the model."
            )
    return None


@OF_THE_ATTACK.add("attack strength", Effect.WARNS)
def low_success(scope: Scope) -> str | None:
    """δ fools the first model on under half of the images"""
    facts = scope.result.facts
    success = facts.pood_success
    if success is None or max(success, scope.result.models[0].asr) >= WEAK_SUCCESS:
        return None
    return (
        f"δ only reached {success:.0%} on the model that it was made against. A stronger attack "
        f"({facts.stronger}) may find a higher ASR."
    )


@OF_THE_ATTACK.add("attack", Effect.WARNS)
def foreign_surrogate(scope: Scope) -> str | None:
    """δ was made against none of the models"""
    result = scope.result
    if result.support or result.facts.surrogate_sha256 in (
        None,
        *(m.sha256 for m in result.models),
    ):
        return None
    return "δ was made against none of these models."
