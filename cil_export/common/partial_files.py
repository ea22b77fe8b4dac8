"""The half-written files that a kill leaves behind."""

import os
import platform
import re
import time
import zlib
from contextlib import suppress
from pathlib import Path

# A folder may be shared, and only this machine's processes can be asked after.
_MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"
_PARTIAL = re.compile(r"\..+\.(?:([0-9a-f]{8})-)?(\d{1,9})\.partial")
_ABANDONED_SECONDS = 3600
_next_search: dict[Path, float] = {}


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{_MACHINE}-{os.getpid()}.partial")


def clear_abandoned(folder: Path) -> None:
    start = time.monotonic()
    if start < _next_search.get(folder, 0):
        return
    with suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208 (a path for each of a million files is slow)
            if match := _PARTIAL.fullmatch(name):
                is_old = time.time() - (folder / name).stat().st_mtime > _ABANDONED_SECONDS
                if is_old or (match[1] in (None, _MACHINE) and _has_ended(int(match[2]))):
                    (folder / name).unlink(missing_ok=True)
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
