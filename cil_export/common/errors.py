"""The one error that means "fix your input", as opposed to a bug."""

import errno
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

_REMEDIES = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
        "Free some space, or set TMPDIR to a larger folder.",
    ),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EROFS), "Get permission for it, or choose another path."
    ),
}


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
        if isinstance(error, OSError) and error.errno in _REMEDIES:
            remedy = _REMEDIES[error.errno]
        message = f"{path} can't be read as {what}: {describe(error)}. {remedy}"
        raise InputError(message.strip()) from error


def as_input_error(error: BaseException) -> InputError | None:
    """If the machine, and not a bug, is the cause."""
    if isinstance(error, InputError):
        return error
    text = str(error).lower()
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", text)
    ):
        return InputError(
            f"There isn't enough memory ({describe(error)}). Lower --micro-batch for an attack, or "
            "--batch-size for training and evaluation. Then repeat the command to resume."
        )
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        place = error.filename or f"The output or the temporary folder {tempfile.gettempdir()}"
        return InputError(f"{place}: {describe(error)}. {_REMEDIES[error.errno]}")
    return None
