"""Writing files so that a kill at any moment leaves the old content or the new."""

import hashlib
import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cil_export.common.errors import InputError, describe
from cil_export.common.keys import key_of

# A folder may be shared, and only this machine's processes can be asked after.
_MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"
_PARTIAL = re.compile(r"\..+\.(?:([0-9a-f]{8})-)?(\d{1,9})\.partial")
_ABANDONED_SECONDS = 3600
_SETTLED_SECONDS = 2  # file systems round their times
_next_search: dict[Path, float] = {}


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{_MACHINE}-{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(path.parent)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{path} can't be written: {describe(error)}. Choose another location."
        ) from error


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second process from writing to `folder` at the same time."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it to end.") from None
    except OSError as error:
        raise InputError(f"{folder} can't be written: {describe(error)}.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """Wait while another process makes the shared file `path`, so that it is made only once."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    with suppress(OSError):  # in a read-only cache, nobody is making it
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def derive_seed(*parts: object) -> int:
    """Randomness that depends only on its place in a run needs no saving to resume."""
    return int(key_of(*parts)[:15], 16)


def check_format(path: object, stored: object, supported: int) -> None:
    if str(stored) != str(supported):
        raise InputError(
            f"{path} has format {stored}, and this saecli reads format {supported}. Upgrade saecli."
        )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path | str) -> tuple[int, ...] | None:
    """What changes with a file's content. None while it could change again and look the same."""
    status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    if time.time() - max(status.st_mtime, status.st_ctime) <= _SETTLED_SECONDS:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def require_temporary_room(size: int) -> None:
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < size:
        raise InputError(
            f"The temporary folder {folder} lacks room for {size / 2**20:,.0f} MiB. Free some "
            "space, or set TMPDIR to a larger folder."
        )


def require_checksum(path: object, stored: object, computed: str, remedy: str) -> None:
    """Files of the first release have none."""
    if stored not in (None, computed):
        raise InputError(f"{path} is damaged: its content doesn't match its checksum. {remedy}")


def _clear_abandoned(folder: Path) -> None:
    """Remove the half-written files that a kill left behind."""
    start = time.monotonic()
    if start < _next_search.get(folder, 0):
        return
    with suppress(OSError):
        for file in folder.glob(".*.partial"):
            match = _PARTIAL.fullmatch(file.name)
            is_ours = match and match[1] in (None, _MACHINE)
            is_old = time.time() - file.stat().st_mtime > _ABANDONED_SECONDS
            if match and (is_old or (is_ours and _has_ended(int(match[2])))):
                file.unlink(missing_ok=True)
    # So that filling a large folder spends little of its time on searching it.
    _next_search[folder] = start + 20 * (time.monotonic() - start)


def _has_ended(process: int) -> bool:
    if os.name != "posix":  # on Windows, signal 0 would interrupt it
        return False
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
