"""JUnit XML, with a test case for each claim."""

from collections import Counter
from xml.etree import ElementTree

from saecli.report.blocks import Banner, Paragraph, Report
from saecli.report.text import printable

# Not "skipped" for an unproved claim: dashboards would show that as green.
_ELEMENTS = {"failed": "failure", "inconclusive": "error"}


def written(report: Report) -> str:
    name, statuses = printable(f"saecli: {report.name}"), Counter(c.status for c in report.checks)
    counts = {
        "tests": str(len(report.checks) or 1),
        "failures": str(statuses["failed"]),
        "errors": str(statuses["inconclusive"]),
    }
    root = ElementTree.Element("testsuites", counts)
    skipped = "0" if report.checks else "1"
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, skipped=skipped)
    used: Counter[str] = Counter()
    for check in report.checks:
        title = printable(f"{check.name}: {check.subject}" if check.subject else check.name)
        used[title] += 1  # GitLab keeps only the first case of a name
        title += f" ({used[title]})" if used[title] > 1 else ""
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
        detail = printable(check.detail)
        if check.status in _ELEMENTS:
            about = {"type": check.status, "message": detail}
            ElementTree.SubElement(case, _ELEMENTS[check.status], about).text = detail
        ElementTree.SubElement(case, "system-out").text = detail
    if not report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name="gate")
        ElementTree.SubElement(case, "skipped", message="No gate was asked for.")
    blocks = *report.summary, *report.details
    lines = [printable(block.text) for block in blocks if isinstance(block, Banner | Paragraph)]
    ElementTree.SubElement(suite, "system-out").text = "\n".join(lines)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
