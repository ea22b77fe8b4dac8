"""An audit in the terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from typer import Context

from saecli.cli.command_line import typed_command
from saecli.cli.console import show
from saecli.cli.results import show_checks
from saecli.common.budget import parse_eps
from saecli.report.terminal import COLOURS, line, table

if TYPE_CHECKING:
    from saecli.workflows.audit.outcome import Audit

_FOR_HARDEN = {
    *("models", "labels", "dataset", "pood", "clip", "run", "device", "mean", "std", "scale"),
    *("bgr", "layout", "size", "resize", "crop", "interpolation", "output", "trust_order"),
}
_FOR_COMPARISON = {*_FOR_HARDEN, "target", "eps", "limit", "steps", "time_limit", "judge"}


def show_audit(audit: "Audit") -> None:
    from saecli.report import audit_wording as words
    from saecli.report import wording

    if audit.results:
        case = words.headline_case(audit)
        show("", line(f"The worst case: {wording.title(case)}", "bold"), "")
        show(table(wording.COLUMNS, wording.model_rows(case)))
        show(*(line(text, "dim") for text in wording.context(case)))
        show("", table(words.COLUMNS, words.rows(audit)), line(words.LEGEND, "dim"), "")
        show(*(line(f"Warning: {text}", "yellow") for text in words.warnings(audit)), stderr=True)
    show(line(words.title(audit), f"bold {COLOURS.get(audit.status or '', '')}"))
    show(line(f"{words.opening(audit)} {words.direct_sentence(audit)}".strip()))
    show_checks(words.checks(audit))
    if overrides := words.overrides(audit):
        show(line(f"  overrides: {', '.join(overrides)}"))


def show_defenses(audits: Mapping[str, "Audit"]) -> None:
    from saecli.report import audit_wording as words

    show(
        "",
        table(words.DEFENSE_COLUMNS, words.defense_rows(audits)),
        line(words.DEFENSE_LEGEND, "dim"),
    )
    for name, audit in audits.items():
        if audit.status == "inconclusive":
            show(line(f"{name}:"))
            show_checks(words.checks(audit))


def show_next_steps(context: Context, has_compared: bool) -> None:
    if not has_compared:
        compare = typed_command(context, only=_FOR_COMPARISON)
        show(line(f"To compare defenses: {compare} --defense none,jpeg,bit-depth,median"))
    eps = max(map(parse_eps, ",".join(context.params["eps"] or ["32"]).split(",")))
    harden = typed_command(context, "harden", _FOR_HARDEN)
    show(
        line(
            f"Next, to shed inherited perturbations: {harden} --eps {eps} --out hardened.onnx",
            "bold",
        )
    )
