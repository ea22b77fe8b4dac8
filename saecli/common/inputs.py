"""Reading a file that the user named."""

from pathlib import Path

from cil_export.common.errors import InputError, reading

MIB = 2**20
MAX_TEXT_BYTES = 16 * MIB
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def require_file(path: Path, what: str, limit: int | None = None) -> None:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "doesn't exist"
        raise InputError(f"{path} {problem}. Give the path of {what}.")
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{path} is empty. Give {what}.")
    if limit and size > limit:
        raise InputError(f"{path} is larger than {limit // MIB} MiB, the limit for {what}.")
    with reading(path, what), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself. Run git lfs pull, or in "
                "GitHub Actions give actions/checkout the setting lfs: true."
            )


def read_text(path: Path, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    require_file(path, what, limit)
    with reading(path, what, "It must be text, saved as UTF-8."):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds binary data")
    return text
