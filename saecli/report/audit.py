"""An audit's reports."""

from collections import defaultdict
from typing import TYPE_CHECKING

from saecli.data.names import short_name
from saecli.evaluation.result import Result
from saecli.report import charts, mean_charts, wording
from saecli.report.html import delta_picture, render, svg
from saecli.report.markdown import markdown_table, render_markdown
from saecli.report.text import markdown
from saecli.report.wording import percent

if TYPE_CHECKING:
    from saecli.workflows.audit import Audit

COLUMNS = (
    *("Target", "ε", "Augmented", "Verdict", "SASR", "95% interval", "Noise"),
    *("On f_1", "Worst later", "Last", "Taken over by"),
)
MAX_LINES = 20


def title(audit: "Audit") -> str:
    attacked = len({result.target for result in audit.results})
    scope = f"{attacked} target{'s' * (attacked > 1)}"
    if attacked < audit.classes:
        scope += f" ({audit.classes - attacked} more not attacked)"
    if audit.status is None:
        return f"Measured {scope}"
    if not audit.limits_attack:
        return f"{audit.status.capitalize()} on clean accuracy alone, with no limit on {scope}"
    alike = {r.target for r in audit.results if r.verdict and r.verdict.status == audit.status}
    return f"{audit.status.capitalize()} for {len(alike)} of {scope}"


def rows(audit: "Audit") -> list[tuple[str, ...]]:
    return [
        (
            short_name(result.target),
            str(result.eps),
            "yes" if result.attack["settings"]["augment"] else "no",
            result.verdict.status if result.verdict else "no gate",
            percent(result.sasr),
            wording.span(result.sasr_interval),
            percent(result.controls.noise),
            percent(result.models[0].asr),
            percent(max((model.asr for model in result.models[1:]), default=None)),
            percent(result.models[-1].asr),
            short_name(wording.usurper(result.models[-1]) or ""),
        )
        for result in audit.results
    ]


def warnings(audit: "Audit") -> list[str]:
    """Each once, with the cases that it holds for."""
    cases = defaultdict(list)
    for result in audit.results:
        for warning in result.warnings:
            cases[warning].append(wording.title(result))
    return [
        warning if len(found) == len(audit.results) else f"{'; '.join(found)}: {warning}"
        for warning, found in cases.items()
    ]


def audit_markdown(audit: "Audit") -> str:
    blocks = [f"# {title(audit)}", markdown_table(COLUMNS, rows(audit))]
    blocks += [f"**Warning.** {markdown(warning)}" for warning in warnings(audit)]
    return "\n\n".join([*blocks, "The worst case:", render_markdown(audit.results[0])])


def audit_html(audit: "Audit") -> str:
    by_target: dict[str, list[Result]] = defaultdict(list)
    for result in audit.results:
        by_target[short_name(result.target)].append(result)
    shown = dict(list(by_target.items())[:MAX_LINES])
    budgets = sorted({result.eps for result in audit.results})
    panels = {
        f"ε {eps}": {name: [r for r in own if r.eps == eps] for name, own in shown.items()}
        for eps in budgets
    }
    return render(
        "audit.html",
        title=title(audit),
        audit=audit,
        worst=audit.results[0],
        table=(COLUMNS, rows(audit)),
        warnings=warnings(audit),
        by_task=svg(mean_charts.over_tasks(panels)),
        by_budget=budgets[1:] and svg(mean_charts.over_budgets({"": shown})),
        is_cut=len(by_target) > MAX_LINES,
        chart=svg(charts.over_tasks(audit.results[0])),
        deltas=[(wording.title(result), delta_picture(result)) for result in audit.results],
    )
