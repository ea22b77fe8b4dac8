"""An audit's reports, and those of several audits that compare defenses."""

import json
from collections import defaultdict
from collections.abc import Mapping

from saecli.data.names import short_name
from saecli.evaluation.gate import worst
from saecli.evaluation.result import Result, Status
from saecli.report import audit_wording as words
from saecli.report import charts, mean_charts, wording
from saecli.report.html import delta_picture, render, svg
from saecli.report.junit import Suite, render_suites, suite_of
from saecli.report.markdown import bullets, markdown_table
from saecli.report.text import markdown
from saecli.workflows.audit.outcome import FORMAT, Audit

MAX_LINES = 20
PHOTOS = 4


def audit_markdown(audit: Audit, command: str = "") -> str:
    blocks = [
        f"# {words.title(audit)}",
        f"{markdown(words.opening(audit))} {markdown(words.direct_sentence(audit))}",
        bullets([f"**{c.name}: {c.status}.** {markdown(c.detail)}" for c in words.checks(audit)]),
    ]
    if audit.results:
        case = words.headline_case(audit)
        blocks += [markdown_table(words.COLUMNS, words.rows(audit)), words.LEGEND]
        blocks += [f"**Warning.** {markdown(warning)}" for warning in words.warnings(audit)]
        blocks += [f"## The worst case: {markdown(wording.title(case))}"]
        blocks += [markdown_table(wording.COLUMNS, wording.model_rows(case))]
    facts = [f"**{name}:** {markdown(value)}" for name, value in words.provenance(audit, command)]
    return "\n\n".join(filter(None, [*blocks, "## Provenance", bullets(facts)])) + "\n"


def audit_junit(audits: Mapping[str, Audit]) -> str:
    """A key other than the empty one names a defense."""
    suites = []
    for name, audit in audits.items():
        own = [suite_of(result) for result in audit.results]
        for result in audit.direct if audit.direct_gate.is_set else ():
            suite = suite_of(result)
            own.append(
                Suite(f"direct, {suite.name}", [*map(words.as_direct, suite.checks)], suite.lines)
            )
        own += [Suite("the whole audit", audit.blockers, [])] * bool(audit.blockers)
        suites += [suite._replace(name=f"{name}: {suite.name}") if name else suite for suite in own]
    return render_suites(suites)


def audit_html(audit: Audit, command: str = "") -> str:
    values = {
        "audit": audit,
        "words": words,
        "provenance": words.provenance(audit, command),
        "photos": PHOTOS,
    }
    if not audit.results:
        return render("audit.html", **values)
    by_target: dict[str, list[Result]] = defaultdict(list)
    for result in audit.results:
        by_target[short_name(result.target)].append(result)
    shown = dict(list(by_target.items())[:MAX_LINES])
    budgets, case = sorted({result.eps for result in audit.results}), words.headline_case(audit)
    panels = {
        f"ε {eps}": {
            name: [r for r in own if r.eps == eps]
            for name, own in shown.items()
            if any(r.eps == eps for r in own)
        }
        for eps in budgets
    }
    return render(
        "audit.html",
        **values,
        worst=case,
        release=case.models.index(audit.worst_model(case)),
        by_task=svg(mean_charts.over_tasks({k: lines for k, lines in panels.items() if lines})),
        by_budget=budgets[1:] and svg(mean_charts.over_budgets({"": shown})),
        is_cut=len(by_target) > MAX_LINES,
        chart=svg(charts.over_tasks(case)),
        deltas=[(wording.title(r), delta_picture(r)) for r in audit.results if r.pictures],
    )


def overall_status(audits: Mapping[str, Audit]) -> Status | None:
    statuses = [audit.status for audit in audits.values() if audit.status]
    return worst(statuses) if statuses else None


def defenses_json(audits: Mapping[str, Audit]) -> str:
    each = {name: audit.content() for name, audit in audits.items()}
    content = {"format": FORMAT, "status": overall_status(audits), "defenses": each}
    return json.dumps(content, indent=1) + "\n"


def defenses_markdown(audits: Mapping[str, Audit], command: str = "") -> str:
    table = markdown_table(words.DEFENSE_COLUMNS, words.defense_rows(audits))
    openings = [f"**{name}:** {markdown(words.opening(audit))}" for name, audit in audits.items()]
    blocks = [
        "# Defenses compared",
        table,
        words.DEFENSE_LEGEND,
        bullets(openings),
        markdown(command),
    ]
    return "\n\n".join(blocks) + "\n"


def defenses_html(audits: Mapping[str, Audit], command: str = "") -> str:
    points = {name: words.defense_figures(audit) for name, audit in audits.items()}
    return render(
        "defenses.html",
        audits=audits,
        words=words,
        chart=svg(charts.defenses(points)),
        provenance=words.provenance(next(iter(audits.values())), command),
    )
