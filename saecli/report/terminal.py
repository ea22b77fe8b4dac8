"""Results for the terminal. Everything goes in as Text, never as markup."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table as Grid
from rich.text import Text

from saecli.report.blocks import Banner, Command, Heading, Paragraph, Reason, Report, Table
from saecli.report.text import printable

COLOURS = {"passed": "green", "failed": "red", "inconclusive": "yellow"}
_TONES = {"plain": "", "quiet": "dim", "warning": "yellow"}


def written(report: Report) -> Iterator[RenderableType]:
    for block in report.summary:
        match block:
            case Banner(title, text, status):
                yield from ("", line(title, f"bold {COLOURS.get(status or '', '')}"), line(text))
            case Heading(text):
                yield from ("", line(text, "bold"))
            case Paragraph(text, tone):
                yield line(f"Warning: {text}" if tone == "warning" else text, _TONES[tone])
            case Reason(check):
                yield line(f"{check.name}: {check.status}. {check.detail}", COLOURS[check.status])
            case Table() if block.rows and not block.folded_as:
                yield from ("", table(block.columns, block.rows))
                yield from (line(block.legend, "dim"), "") if block.legend else [""]
            case Command(purpose, typed):
                yield line(f"{purpose}: ").append(line(typed, "bold"))


def line(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Grid:
    content = Table(columns, list(rows))
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        figures = content.holds_figures(index)
        grid.add_column(
            line(column), justify="right" if figures else "left", overflow="fold", no_wrap=figures
        )
    for row in content.rows:
        grid.add_row(*map(line, row))
    return grid


def facts(rows: Iterable[tuple[str, object]]) -> Grid:
    grid = Grid.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(line(name), line(value))
    return grid
