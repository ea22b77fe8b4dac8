"""A report for a pull request or a CI job's page."""

from collections.abc import Sequence

from saecli.report.blocks import (
    Banner,
    Block,
    Command,
    Facts,
    Heading,
    Paragraph,
    Reason,
    Report,
    Table,
)
from saecli.report.text import markdown


def written(report: Report) -> str:
    blocks = [*report.summary, *report.details]
    parts = [*map(_written, blocks), "#"]
    # A heading goes with the pictures under it.
    kept = [
        part
        for block, part, following in zip(blocks, parts, parts[1:], strict=False)
        if part and (following or not isinstance(block, Heading))
    ]
    return "\n\n".join(kept) + "\n"


def _written(block: Block) -> str:
    match block:
        case Banner(title, text):
            return f"## {markdown(title)}\n\n{markdown(text)}"
        case Heading(text):
            return f"### {markdown(text)}"
        case Paragraph(text, tone):
            return f"**Warning.** {markdown(text)}" if tone == "warning" else markdown(text)
        case Reason(check):
            return f"**{check.name}: {check.status}.** {markdown(check.detail)}"
        case Table() if block.rows and not block.folded_as:
            rule = ("--:" if block.holds_figures(n) else ":--" for n in range(len(block.columns)))
            lines = [_row(block.columns), f"|{'|'.join(rule)}|", *map(_row, block.rows)]
            return "\n".join([*lines, "", markdown(block.legend)]).strip()
        case Command(purpose, typed):
            return f"{purpose}: {markdown(typed)}"
        case Facts(rows):
            return "\n".join(f"- **{markdown(name)}:** {markdown(value)}" for name, value in rows)
    return ""


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(markdown, cells))} |"
