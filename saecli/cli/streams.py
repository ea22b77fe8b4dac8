"""A reader that goes away, as `| head` does, must not change the exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self.stream = stream or Path(os.devnull).open("w")  # noqa: SIM115 (for the whole run)
        if hasattr(self.stream, "reconfigure"):  # a narrow encoding must not turn "ε" into a crash
            self.stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            # Or Python would fail again on flushing it at exit, and exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise
        return len(text)


@contextmanager
def forgiving_streams() -> Iterator[None]:
    streams: list[Any] = [_Forgiving(sys.stdout), _Forgiving(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield
