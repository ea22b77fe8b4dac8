"""JUnit XML, a suite for each result and a test case for each check."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from saecli.evaluation.result import Check, Result
from saecli.report import wording
from saecli.report.text import printable

# Not "skipped" for an inconclusive check: dashboards would show that as green.
_ELEMENTS = {"failed": "failure", "inconclusive": "error"}


class Suite(NamedTuple):
    name: str
    checks: Sequence[Check]
    lines: list[str]


def suite_of(result: Result) -> Suite:
    lines = [f"{name} {value} ({note})" for name, value, note in wording.headline(result)]
    lines += [*(result.verdict.notes if result.verdict else ()), *wording.other_warnings(result)]
    checks = result.verdict.checks if result.verdict else ()
    return Suite(wording.title(result), checks, lines + wording.context(result))


def render_junit(result: Result) -> str:
    return render_suites([suite_of(result)])


def render_suites(suites: Sequence[Suite]) -> str:
    root = ElementTree.Element("testsuites")
    root.extend(_element(*suite) for suite in suites)
    for count in ("tests", "failures", "errors"):
        root.set(count, str(sum(int(suite.attrib[count]) for suite in root)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _element(title: str, checks: Sequence[Check], lines: list[str]) -> ElementTree.Element:
    statuses = [check.status for check in checks]
    name = printable(f"saecli: {title}")
    suite = ElementTree.Element(
        "testsuite",
        tests=str(len(checks) or 1),
        failures=str(statuses.count("failed")),
        errors=str(statuses.count("inconclusive")),
        name=name,
        skipped=str(int(not checks)),
    )
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=check.name)
        detail = printable(check.detail)
        if check.status in _ELEMENTS:
            ElementTree.SubElement(case, _ELEMENTS[check.status], type=check.status, message=detail)
        ElementTree.SubElement(case, "system-out").text = detail
    if not checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name="gate")
        ElementTree.SubElement(case, "skipped", message="No gate was asked for.")
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, lines))
    return suite
