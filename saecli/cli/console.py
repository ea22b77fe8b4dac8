"""Results go to stdout; progress and warnings go to stderr."""

import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.console import Console, RenderableType
from rich.text import Text

from cil_export.common.events import Message, Progress, about
from saecli.report.terminal import line

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

SECONDS_BETWEEN_LOG_LINES = 30
_LOG_WIDTH = 160


def show(*parts: RenderableType, stderr: bool = False) -> None:
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


class Display:
    """A listener: a bar on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self.bar: Bar | None = None
        self.job: Progress | None = None
        self.started = self.logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._end_job()

    def __call__(self, event: Progress | Message) -> None:
        if isinstance(event, Progress):
            self._advance(event)
            return
        text = line(f"Warning: {event.text}", "yellow") if event.warning else line(event.text)
        self.logged = time.monotonic()
        if self.bar:
            self.bar.console.print(text, soft_wrap=True)
        else:
            show(text, stderr=True)

    def _advance(self, event: Progress) -> None:
        now = time.monotonic()
        if self.job is None or self.job.job != event.job:
            self._end_job()
            self.job, self.started = event, now
            self.bar = _start_bar(event) if sys.stderr.isatty() else None
        remaining = ""
        if event.done > self.job.done:
            pace = (now - self.started) / (event.done - self.job.done)
            remaining = f"{about(pace * (event.total - event.done))} left"
        status = line(", ".join(filter(None, (event.detail, remaining)))).plain
        if self.bar:
            self.bar.update(
                self.bar.task_ids[0], completed=event.done, total=event.total, status=status
            )
        elif now - self.logged >= SECONDS_BETWEEN_LOG_LINES:
            self.logged = now
            job = f"{event.job} ({event.detail})" if event.detail else event.job
            parts = f"{job}: {event.done / event.total:.0%}", remaining
            show(line(", ".join(filter(None, parts))), stderr=True)
        if event.done >= event.total:
            self._end_job()

    def _end_job(self) -> None:
        if self.bar:
            self.bar.stop()
        self.bar = self.job = None


def _start_bar(event: Progress) -> "Bar":
    from rich import progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar.add_task(event.job, total=event.total, status="")
    bar.start()
    return bar
