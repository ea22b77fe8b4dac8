"""Showing and writing a report, for the commands that make one."""

from collections.abc import Callable, Mapping
from pathlib import Path

from cil_export.common.files import write_atomically
from saecli.cli.console import show
from saecli.cli.groups import Reports
from saecli.report import terminal
from saecli.report.blocks import Report
from saecli.report.writing import write_report

EXIT_CODES = {"passed": 0, "failed": 1, "inconclusive": 3}
BAD_INPUT = 2
CRASH = 4


def report_paths(flags: Reports) -> dict[str, Path]:
    """By kind of file."""
    return {kind: path for kind in Reports.__annotations__ if (path := getattr(flags, kind))}


def publish(
    report: Report, paths: Mapping[str, Path] | None = None, as_json: Callable[[], str] = str
) -> None:
    """`paths` are by kind of file."""
    for kind, path in (paths or {}).items():
        if kind == "json":
            write_atomically(path, as_json())
        else:
            write_report(report, kind, path)
        show(terminal.line(f"Wrote {path}."), stderr=True)
    show(*terminal.written(report))
