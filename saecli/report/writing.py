"""Writing a report to a file of any kind. What a kind doesn't need is never imported."""

from importlib import import_module
from pathlib import Path
from typing import Any

from cil_export.common.files import write_atomically
from saecli.report.blocks import Report


def write_report(report: Report, kind: str, path: Path) -> None:
    """`kind` is html, markdown or junit."""
    write_atomically(path, import_module(f"saecli.report.{kind}").written(report))


def charts() -> Any:
    """matplotlib takes a second to load, and only a page has charts."""
    return import_module("saecli.report.charts")
