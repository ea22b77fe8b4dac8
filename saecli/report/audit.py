"""The reports on an audit, on several that compare defenses, and on a hardening."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from saecli.evaluation.gate import worst
from saecli.evaluation.result import Check, Result, Status
from saecli.report import audit_tables as tables
from saecli.report import audit_wording as words
from saecli.report import charts, mean_charts, wording
from saecli.report.html import delta_picture, render, svg
from saecli.report.junit import Suite, render_suites, suite_of
from saecli.report.markdown import bullets, markdown_table
from saecli.report.text import markdown
from saecli.workflows.audit.outcome import FORMAT, Audit
from saecli.workflows.retrain.outcome import Hardened

MAX_LINES = 20
PHOTOS = 4

Steps = Sequence[tuple[str, str]]  # what to do next, and its command


def audit_markdown(
    audit: Audit, command: str = "", next_steps: Steps = (), hardened: Hardened | None = None
) -> str:
    checks = [*words.checks(audit), *(hardened.checks if hardened else ())]
    blocks = [
        f"# {words.hardening_title(hardened) if hardened else words.title(audit)}",
        _table(tables.before_and_after(hardened) if hardened else tables.questions(audit)),
        markdown(" ".join([words.opening(audit), *words.findings(audit)])),
        bullets([f"**{c.name}: {c.status}.** {markdown(c.detail)}" for c in checks]),
        bullets([f"{step}: {markdown(typed)}" for step, typed in next_steps]),
        _table(tables.goals(audit)),
        *(f"**Warning.** {markdown(warning)}" for warning in words.warnings(audit)),
    ]
    if audit.questions:
        case = (question := words.headline(audit)).worst
        blocks += [f"## The worst case: {markdown(wording.title(case))}"]
        blocks += [markdown_table(wording.model_columns(case), wording.model_rows(case))]
        blocks += [_table(tables.confusions(question)), _table(tables.untested(audit))]
    facts = [f"**{name}:** {markdown(value)}" for name, value in words.provenance(audit, command)]
    return "\n\n".join(filter(None, [*blocks, "## Provenance", bullets(facts)])) + "\n"


def _table(grid: tables.Grid) -> str:
    return f"{markdown_table(grid.columns, grid.rows)}\n\n{grid.legend}".strip() * bool(grid.rows)


def audit_junit(audits: Mapping[str, Audit], more_checks: Sequence[Check] = ()) -> str:
    """A key other than the empty one names a defense."""
    suites = []
    for name, audit in audits.items():
        inherited = [suite_of(result) for result in audit.results]
        for result in (result for result in audit.direct if result.verdict):
            suite = suite_of(result)
            inherited.append(
                Suite(f"direct, {suite.name}", words.named_checks(result), suite.lines)
            )
        if whole := [*audit.baseline, *audit.blockers, *more_checks]:
            inherited.append(Suite("the whole audit", whole, []))
        suites += [
            suite._replace(name=f"{name}: {suite.name}") if name else suite for suite in inherited
        ]
    return render_suites(suites)


def audit_html(
    audit: Audit, command: str = "", next_steps: Steps = (), hardened: Hardened | None = None
) -> str:
    values = {
        "audit": audit,
        "hardened": hardened,
        "words": words,
        "tables": tables,
        "next_steps": next_steps,
        "provenance": words.provenance(audit, command),
    }
    if not audit.questions:
        return render("audit.html", **values)
    question, results = words.headline(audit), (*audit.results, *audit.direct)
    return render(
        "audit.html",
        **values,
        question=question,
        photos=question.worst.pictures.samples[:PHOTOS] if question.worst.pictures else [],
        release=question.worst.models.index(question.release),
        **_goal_charts(audit),
        searches=[
            (
                search,
                svg(
                    charts.over_budgets([(r.eps, rate) for rate, r in search.points], search.limit)
                ),
            )
            for search in audit.searches
        ],
        chart=question.worst.models[1:] and svg(charts.over_releases(question.worst)),
        deltas=[
            (f"{wording.title(r)}, {r.threat.knowledge.attacker}", delta_picture(r))
            for r in results
            if r.pictures
        ],
    )


def _goal_charts(audit: Audit) -> dict[str, object]:
    by_goal: dict[str, list[Result]] = defaultdict(list)
    for result in audit.results:
        by_goal[result.threat.goal.title.format(classes=wording.classes(result.threat))].append(
            result
        )
    shown = dict(list(by_goal.items())[:MAX_LINES])
    panels: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    for name, results in shown.items():
        for result in results:
            panels[result.threat.constraint.title][name] = [result]
    releases = wording.release_names(audit.results[0]) if audit.results else []
    return {
        "by_release": releases[1:] and svg(mean_charts.over_tasks(panels, releases)),
        "by_budget": len(panels) > 1 and svg(mean_charts.over_budgets({"": shown})),
        "is_cut": len(by_goal) > MAX_LINES,
    }


def overall_status(audits: Mapping[str, Audit]) -> Status | None:
    statuses = [audit.status for audit in audits.values() if audit.status]
    return worst(statuses) if statuses else None


def defenses_json(audits: Mapping[str, Audit]) -> str:
    each = {name: audit.content() for name, audit in audits.items()}
    content = {"format": FORMAT, "status": overall_status(audits), "defenses": each}
    return json.dumps(content, indent=1) + "\n"


def defenses_markdown(audits: Mapping[str, Audit], command: str = "") -> str:
    openings = [f"**{name}:** {markdown(words.opening(audit))}" for name, audit in audits.items()]
    blocks = ["# Defenses compared", _table(tables.defenses(audits)), bullets(openings)]
    return "\n\n".join([*blocks, markdown(command)]) + "\n"


def defenses_html(audits: Mapping[str, Audit], command: str = "") -> str:
    points = {name: tables.defense_figures(audit) for name, audit in audits.items()}
    return render(
        "defenses.html",
        audits=audits,
        words=words,
        tables=tables,
        chart=svg(charts.defenses(points)),
        provenance=words.provenance(next(iter(audits.values())), command),
    )
