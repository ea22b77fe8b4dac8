"""How the library talks while it works. It never prints; it calls a listener."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of the job named `job` are finished."""

    job: str
    done: float
    total: float
    detail: str = ""


@dataclass(frozen=True)
class Message:
    text: str
    warning: bool = False


Listener = Callable[[Progress | Message], None]


def ignore(event: Progress | Message) -> None:
    """The listener of callers who want silence."""


def about(seconds: float) -> str:
    """A time estimate, no more precise than it is."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"about {round(seconds / length)} {unit}"
    return "about a minute" if seconds >= 45 else "under a minute"
