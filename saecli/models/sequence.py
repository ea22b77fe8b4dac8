"""From paths on the command line, and any sequence file beside them, to an ordered list."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, PositiveInt

from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format
from saecli.common.inputs import read_text
from saecli.data.label_files import read_labels
from saecli.data.names import require_distinct
from saecli.models.spec import Feeding, ModelSpec

FORMAT = 1
SEQUENCE_FILE = "sequence.toml"
LABELS_FILE = "labels.txt"

Labels = str | Path | Sequence[str]


class _Declared(Feeding):
    labels: str | tuple[str, ...] | None = None
    learned: PositiveInt | str | tuple[str, ...] | None = Field(None, union_mode="left_to_right")
    mask_unlearned: bool | None = None

    def feeding(self) -> Feeding:
        return Feeding(**self.model_dump(include=set(Feeding.model_fields)))


class _Entry(_Declared):
    path: str


class _SequenceFile(_Declared):
    models: tuple[_Entry, ...] = Field(default=())


def find_models(
    *paths: str | Path, labels: Labels | None = None, feeding: Feeding | None = None
) -> list[ModelSpec]:
    """Each path is an ONNX file, a folder of them, or a sequence file. No model is opened.

    A model's own entry in a sequence file wins over the arguments, and they over its defaults.
    """
    names, flags = _names(labels, Path()) if labels else None, feeding or Feeding()
    return [spec for path in paths for spec in _expand(Path(path), names, flags)]


def natural_order(paths: Sequence[Path]) -> list[Path]:
    def key(path: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", path.stem.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(sorted(paths), key=key)


def _models_in(folder: Path) -> list[Path]:
    return natural_order([file for file in folder.glob("[!.]*") if file.suffix.lower() == ".onnx"])


def _expand(path: Path, labels: tuple[str, ...] | None, flags: Feeding) -> list[ModelSpec]:
    if not path.exists():
        raise InputError(f"{path} doesn't exist. Give an ONNX file, a folder or a sequence file.")
    folder = path if path.is_dir() else path.parent
    is_sequence = path.suffix.lower() == ".toml"
    file = path if is_sequence else folder / SEQUENCE_FILE
    declared = _read(file) if file.exists() else _SequenceFile()

    entries = list(declared.models)
    if not (is_sequence or path.is_dir()):
        own = [entry for entry in entries if (folder / entry.path).resolve() == path.resolve()]
        entries = own[:1] or [_Entry(path=path.name)]
    elif not entries:
        entries = [_Entry(path=model.name) for model in _models_in(folder)]
    elif path.is_dir():
        listed = {(folder / entry.path).resolve() for entry in entries}
        if unlisted := [model for model in _models_in(folder) if model.resolve() not in listed]:
            raise InputError(
                f"{file} doesn't list {unlisted[0].name}. Add it, or name the sequence file in "
                "place of the folder to leave it out."
            )
    if not entries:
        raise InputError(f"{folder} holds no .onnx files.")

    if labels is None and (declared.labels or (folder / LABELS_FILE).exists()):
        labels = _names(declared.labels or LABELS_FILE, folder)
    specs = []
    for entry in entries:
        learned = entry.learned or declared.learned
        masked = declared.mask_unlearned if entry.mask_unlearned is None else entry.mask_unlearned
        specs.append(
            ModelSpec(
                folder / entry.path,
                _names(entry.labels, folder) if entry.labels else labels,
                entry.feeding().over(flags.over(declared.feeding())),
                _names(learned, folder) if isinstance(learned, str | tuple) else learned,
                bool(masked),
            )
        )
    return specs


def _read(path: Path) -> _SequenceFile:
    text = read_text(path, "a sequence file")
    with reading(path, "a sequence file", "docs/other-models.md shows its format."):
        content = tomllib.loads(text)
        check_format(path, content.pop("format", FORMAT), FORMAT)
        if isinstance(models := content.get("models"), list):
            content["models"] = [{"path": m} if isinstance(m, str) else m for m in models]
        if not content:
            raise ValueError("it declares nothing")
        return _SequenceFile.model_validate(content)


def _names(labels: Labels, folder: Path) -> tuple[str, ...]:
    if isinstance(labels, str | Path):
        return read_labels(folder / labels)
    require_distinct(labels, "The label list")
    return tuple(labels)
