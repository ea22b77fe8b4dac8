"""The report on a hardening or an update."""

from collections.abc import Sequence
from dataclasses import replace

from saecli.common.names import listing
from saecli.evaluation.result import Check
from saecli.report import audit as audit_blocks
from saecli.report.blocks import Banner, Block, Facts, Heading, Paragraph, Report, Table
from saecli.report.claims import claim_blocks, figure_of, tally, worst_of_each
from saecli.report.forgetting import forgetting_details, forgetting_summary
from saecli.report.wording import percent
from saecli.workflows.retrain.outcome import Retrained


def retrain_report(retrained: Retrained, command: str, next_steps: Sequence[Block]) -> Report:
    after, claims = retrained.after, retrained.claims
    doubts = tuple(dict.fromkeys([*retrained.doubts, *(after.blockers if after else ())]))
    title = f"{tally(claims)}, for {retrained.path.name}"
    summary: list[Block] = [Banner(title, _opening(retrained), retrained.status)]
    summary += [*claim_blocks(claims, doubts), _before_and_after(retrained)]
    summary += forgetting_summary(retrained.recalls, None, claims)
    summary += [*map(Paragraph, _advice(retrained)), *next_steps]
    bars = [(f"Before: {claim.subject}", claim) for claim in _failures_before(retrained)]
    if after:
        with_own = replace(after, recalls=retrained.recalls, baseline_recalls=None)
        details = audit_blocks.details(with_own, command, bars)
    else:
        details = forgetting_details(retrained.recalls, None)
        details += [Heading("Provenance"), Facts([("Settings in force", command)])]
    training = f"{retrained.steps:,} steps, on {retrained.trained_share:.0%} of the weights"
    details.append(Facts([("Trained from", str(retrained.original)), ("Training", training)]))
    return Report(
        "update" if retrained.added else "hardening", summary, details, (*doubts, *claims)
    )


def _opening(retrained: Retrained) -> str:
    name, worst = retrained.original.name, retrained.claims[0]
    if retrained.accuracy is None:
        return worst.detail
    done = f"{name} was hardened." if retrained.steps else f"{name} needed no training."
    if retrained.added:
        done = f"{name} has learned {listing(retrained.added)}."
    if retrained.after and (worst in retrained.after.claims or worst.status == "passed"):
        return f"{done} {audit_blocks.opening(retrained.after)}"
    return f"{done} {worst.detail}"


def _failures_before(retrained: Retrained) -> list[Check]:
    claims = worst_of_each(retrained.before.claims) if retrained.before else []
    return [claim for claim in claims if claim.figure is not None and claim.status != "passed"][:1]


def _accuracies(retrained: Retrained) -> dict[str, tuple[float | None, float | None]]:
    accuracy = retrained.accuracy
    if accuracy is None:
        return {}
    if not retrained.added:
        return {"Clean accuracy": accuracy.overall}
    return {
        "Accuracy on the old classes": accuracy.overall,
        "Accuracy on the new classes": (None, accuracy.new_classes),
        "Accuracy on all classes": (None, accuracy.all_classes),
    }


def _before_and_after(retrained: Retrained) -> Table:
    rows = [(name, *map(percent, rates)) for name, rates in _accuracies(retrained).items()]
    for old in _failures_before(retrained):
        same = [c for c in retrained.claims if (c.name, c.threat) == (old.name, old.threat)]
        subject = (old.subject or "").replace(f" on {old.release}", "")
        rows += [(subject, figure_of(old), figure_of(new)) for new in same[:1]]
    return Table(("", "Before", "After"), rows)


def _advice(retrained: Retrained) -> list[str]:
    lines = []
    if retrained.largest_eps:
        lines.append(f"It meets the limits at ε {retrained.largest_eps}.")
    elif retrained.may_gain:
        lines.append(f"Longer training may meet the limits. Try --steps {6 * retrained.steps}.")
    newest = None, retrained.path.name
    older = [
        c.release for c in retrained.claims if c.status != "passed" and c.release not in newest
    ]
    if older:
        lines.append(
            f"Training can't change the older release {older[0]}. If only the newest one is in "
            "service, give --judge last."
        )
    return lines
