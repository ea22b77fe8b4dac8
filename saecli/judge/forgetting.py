"""Claims that a release has kept what an earlier one knew."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cil_export.common.errors import InputError
from saecli.common.budget import flag_of
from saecli.common.names import listing, short_name
from saecli.evaluation.forgetting import Forgetting, Loss
from saecli.evaluation.result import ModelResult, Recalls
from saecli.judge.claims import Claim, Figure, MeasuredChange
from saecli.judge.gate import ACCURACY_DROP, RECALL_DROP, Gate


def require_an_earlier_release(gate: Gate, releases: int) -> None:
    if gate.limits_forgetting and releases < 2 and not gate.baseline:
        setting = ACCURACY_DROP if ACCURACY_DROP in gate.limits else RECALL_DROP
        raise InputError(
            f"{flag_of(setting)} compares the newest release with the one before it, and there is "
            "only one. Give both, or a --baseline. If the limit is only meant for retraining, put "
            "it under [harden] or [update]."
        )


def baseline_recalls(
    stored: Sequence[Recalls], release: ModelResult, today: Sequence[Recalls]
) -> Recalls:
    """The baseline's `release` as it was stored; or as it is today, if the images have changed."""
    # A multi-label reading counts fewer answers as right, which could hide a loss.
    stored = [own for own in stored[-1:] if own.problem_type == today[-1].problem_type]
    if stored and not Forgetting(stored[-1], today[-1]).unpaired:
        return stored[-1]
    again = [
        own
        for own in today[:-1]
        if (own.as_fed, own.defense) == (release.as_fed, release.defense)
        and (own.threshold == release.threshold or own.problem_type != release.problem_type)
    ]
    unknown = today[-1].model_copy(update={"release": release.path, "classes": {}})
    return [unknown, *stored, *again][-1]


def forgetting_claims(
    releases: Sequence[Recalls], baseline: Recalls | None, gate: Gate
) -> list[Claim]:
    """For the gate's own limits. A class that the baseline lacks goes by the release before."""
    whole, latest = Forgetting.of(releases, baseline), Forgetting.of(releases, None)
    if whole is None:
        return []
    limit = gate.max_recall_drop
    of_class = None if limit is None else lambda name: limit
    claims = drop_claims(whole, gate.max_accuracy_drop, of_class, gate.trust_target)
    newer = [name for name in latest.shared if name not in whole.shared] if latest else []
    if latest and newer and whole.shared:
        claims += drop_claims(latest, gate.max_accuracy_drop, None, gate.trust_target)
        claims += _class_claims(latest, newer, of_class, gate.trust_target) if of_class else []
    return claims


def drop_claims(
    forgetting: Forgetting,
    overall: float | None,
    of_class: Callable[[str], float] | None,
    trusts_labels: bool,
) -> list[Claim]:
    """`overall` and `of_class` give the limits."""
    claims = []
    if overall is not None:
        claims.append(_drop(forgetting, ACCURACY_DROP, overall, "accuracy", forgetting.overall))
    if of_class:
        each = _class_claims(forgetting, list(forgetting.shared), of_class, trusts_labels)
        claims += each or [_drop(forgetting, RECALL_DROP, 0, "recall", None)]
    doubt = None if trusts_labels else _misnamed(forgetting.before)
    return [replace(claim, obstacle=doubt) for claim in claims] if doubt else claims


def _class_claims(
    forgetting: Forgetting, names: list[str], limit: Callable[[str], float], trusts_labels: bool
) -> list[Claim]:
    claims = []
    for name in names:
        what, loss = f"recall of {short_name(name)}", forgetting.by_class.get(name)
        if not (trusts_labels and forgetting.after.classes[name].is_untested):
            claims.append(_drop(forgetting, RECALL_DROP, limit(name), what, loss))
    return claims


def _misnamed(earlier: Recalls) -> str | None:
    """Under a wrong name, a class has no recall to lose."""
    for name, own in earlier.classes.items():
        if own.seems_to_mean:
            return (
                f"The output that {earlier.release} calls {short_name(name)} goes to the images of "
                f"{short_name(own.seems_to_mean)}, and not to its own. Check the order of that "
                "release's labels. If they are right, give --trust-target."
            )
    return None


def _drop(
    forgetting: Forgetting, setting: str, limit: float, what: str, loss: Loss | None
) -> Claim:
    about = f"The loss in {what} since {forgetting.before.release}"
    if loss is None:
        return MeasuredChange(setting, limit, None, -1, obstacle=_obstacle(forgetting), about=about)
    # A release that is compared with itself has no sampling error.
    is_itself = forgetting.before.pipeline == forgetting.after.pipeline and not loss.newly_wrong
    low, high = (0.0, 0.0) if is_itself else loss.interval
    detail = (
        f"On {len(loss.is_right):,} images, {what} was {loss.before:.1%} and is now "
        f"{loss.after:.1%}. The loss may be from {100 * low:+.1f} to {100 * high:+.1f} points (95% "
        f"interval), and {100 * limit:g} are allowed."
    )
    if low <= limit < high:
        detail += f" More images would narrow it, and {flag_of(setting)} sets the limit."
    found = Figure(loss.drop, (low, high))
    claim = MeasuredChange(setting, limit, None, -1, about=about, found=found, detail=detail)
    return replace(claim, needs_newest=True, since=forgetting.since)


def _obstacle(forgetting: Forgetting) -> str:
    remedy = "Keep its release among the models as it was, or store a new baseline with this limit."
    if not forgetting.before.classes:
        return f"The baseline holds no recalls for this kind of head. {remedy}"
    if forgetting.unpaired:
        return f"The baseline had other images of {listing(forgetting.unpaired)}. {remedy}"
    if not forgetting.shared:
        return "The two releases have no class in common. Check how their labels are spelled."
    return "No test image shows it. Add some to --dataset, or raise --limit."
