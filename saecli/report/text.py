"""Keeping names from files and models as text, wherever they are shown."""

import re


def printable(text: object) -> str:
    """Control characters spelled out, so that they can't steer a terminal or break XML."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def markdown(text: str) -> str:
    escaped = re.sub(
        r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text)
    )
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def spreadsheet_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    shown = printable(text)
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown
