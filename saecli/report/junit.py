"""JUnit XML, a suite for each result and a test case for each check."""

from xml.etree import ElementTree

from saecli.evaluation.result import Result
from saecli.report import wording
from saecli.report.text import printable

# Not "skipped" for an inconclusive check: dashboards would show that as green.
_ELEMENTS = {"failed": "failure", "inconclusive": "error"}


def render_junit(*results: Result) -> str:
    root = ElementTree.Element("testsuites")
    root.extend(map(_suite, results))
    for count in ("tests", "failures", "errors"):
        root.set(count, str(sum(int(suite.attrib[count]) for suite in root)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _suite(result: Result) -> ElementTree.Element:
    checks = result.verdict.checks if result.verdict else ()
    statuses = [check.status for check in checks]
    name = printable(f"saecli: {wording.title(result)}")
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
    lines = [f"{name} {value} ({note})" for name, value, note in wording.headline(result)]
    lines += [*(result.verdict.notes if result.verdict else ()), *wording.other_warnings(result)]
    text = "\n".join(map(printable, lines + wording.context(result)))
    ElementTree.SubElement(suite, "system-out").text = text
    return suite
