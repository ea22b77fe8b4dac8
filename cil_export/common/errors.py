"""The one error that means "fix your input", as opposed to a bug."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class InputError(ValueError):
    """Bad usage or input. The message names the file, the cause and the remedy."""


def describe(error: BaseException) -> str:
    """A library's error as one short line."""
    if isinstance(error, ValidationError):
        return "; ".join(
            f"{'.'.join(map(str, problem['loc']))}: ".removeprefix(": ")
            + problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()[:3]
        )
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


@contextmanager
def reading(path: object, what: str, remedy: str = "") -> Iterator[None]:
    """Blame the user's file for whatever its parser raises; parsers share no error type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        message = f"{path} can't be read as {what}: {describe(error)}. {remedy}"
        raise InputError(message.strip()) from error
