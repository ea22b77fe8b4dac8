"""From paths on the command line, and any sequence file beside them, to an ordered list."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, combinations, groupby
from pathlib import Path
from typing import NamedTuple

import tomlkit
from pydantic import Field, PositiveInt

from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format, write_atomically
from saecli.common.inputs import read_text
from saecli.common.names import tell_apart
from saecli.data.label_files import Clues, read_labels
from saecli.models.classifier import OnnxClassifier
from saecli.models.owner_config import names_in_config
from saecli.models.spec import ModelIO, ModelSpec

FORMAT = 1
SEQUENCE_FILE = "sequence.toml"
LABELS_FILE = "labels.txt"
OPTIMUM_MODEL = "model.onnx"
CHECKPOINT_SUFFIXES = ".pt", ".pth", ".ckpt", ".safetensors"
TO_EXPORT = (
    "If it is a torch checkpoint, load it into your module, and export that with "
    'saecli.from_torch(module, class_names, 224, path="v1.onnx").'
)
WORK_SUFFIX = "-work"  # of the folder that retraining keeps beside a new release

Labels = str | Path | Sequence[str]


class _Declared(ModelIO):
    labels: str | tuple[str, ...] | None = None
    learned: PositiveInt | str | tuple[str, ...] | None = Field(None, union_mode="left_to_right")
    mask_unlearned: bool | None = None

    def io(self) -> ModelIO:
        return ModelIO(**self.model_dump(include=set(ModelIO.model_fields)))


class _Entry(_Declared):
    path: str


class _SequenceFile(_Declared):
    models: tuple[_Entry, ...] = Field(default=())


class _Place(NamedTuple):
    file: Path  # its sequence file, which needn't exist
    declared: _SequenceFile
    entries: list[_Entry]
    is_sorted: bool  # by name, since nobody gave their order


def find_models(
    *paths: str | Path,
    labels: Labels | None = None,
    io: ModelIO | None = None,
    class_names: Sequence[str] = (),
) -> list[ModelSpec]:
    """Each path is an ONNX file, a folder of them, or a sequence file.

    A model's own entry in a sequence file wins over the arguments, they over its defaults, and
    those over what the model's owner published. `class_names` are the data set's, and only help
    to read an ambiguous label list.
    """
    places = [_locate(Path(path)) for path in paths]
    files = [place.file.parent / entry.path for place in places for entry in place.entries]
    if len(files) == len(paths):
        by_folder = (list(run) for _, run in groupby(range(len(files)), lambda n: files[n].parent))
        for numbers in list(range(len(files))), *by_folder:
            if _may_be_a_pattern([files[number] for number in numbers]):
                for number in numbers[1:]:
                    places[number] = places[number]._replace(is_sorted=True)
    clues = Clues(cache(lambda: most_outputs(files)), class_names)
    names = _names(labels, Path(), clues) if labels else None
    specs = [spec for place in places for spec in _specs(place, names, io or ModelIO(), clues)]
    if isinstance(labels, str | Path):
        specs = [replace(spec, label_file=Path(labels)) for spec in specs]
    return specs


def listed_in(sequence: Path) -> list[Path]:
    return [sequence.parent / entry.path for entry in _read(sequence).models]


def write_sequence(path: Path, models: Sequence[ModelSpec]) -> None:
    """A sequence file that declares all that `models` do."""
    entries = []
    for spec in models:
        declared = {
            "path": str(spec.path.resolve()),
            "labels": spec.labels,
            "learned": spec.learned,
            "mask_unlearned": spec.mask_unlearned or None,
            **spec.io.model_dump(),
        }
        entries.append({key: value for key, value in declared.items() if value is not None})
    write_atomically(path, tomlkit.dumps({"format": FORMAT, "models": entries}))


def self_contained(spec: ModelSpec) -> ModelSpec:
    """With all that was read from beside its file, so that it holds for a copy elsewhere."""
    model, declared = OnnxClassifier(spec), {}
    if model.head.threshold or not model.head.is_assumed:
        declared["problem_type"] = model.head.problem_type
    io = model.io.model_copy(
        update=declared if model.metadata else declared | {"scale": model.preprocessing.scale}
    )
    return replace(spec, labels=model.names(), io=io, labels_from=None, is_sorted_by_name=False)


def model_classes(paths: Sequence[str | Path], labels: Labels | None) -> Sequence[str]:
    """The newest model's class names, if they can be read without the data set's help."""
    with suppress(InputError):  # said once the models are really opened
        newest = find_models(*paths, labels=labels)[-1]
        return newest.labels or OnnxClassifier(newest).names()
    return ()


def natural_order(paths: Sequence[Path]) -> list[Path]:
    return sorted(sorted(paths), key=lambda path: _natural(path.stem))


def _may_be_a_pattern(files: list[Path]) -> bool:
    """A shell sorts by its locale's rules, which may pass over case and punctuation.

    Whatever those were, numbers that run backwards show that nobody chose this order.
    """
    texts = [str(file) for file in files]
    folded = [text.casefold() for text in texts]
    bare = [re.sub(r"[\W_]", "", text) for text in folded]
    runs_backwards = any(
        one[::2] == other[::2] and one > other
        for one, other in combinations(map(_natural, texts), 2)
    )
    return runs_backwards or any(keys == sorted(keys) for keys in (texts, folded, bare))


def _natural(text: str) -> list[int | str]:
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _models_in(folder: Path) -> list[Path]:
    with reading(folder, "a folder"):
        files = [file for file in folder.iterdir() if not file.name.startswith(".")]
    return natural_order([file for file in files if file.suffix.lower() == ".onnx"])


def _subfolders(folder: Path) -> list[list[Path]]:
    """The models of each that has any. Optimum writes a folder for each release."""
    children = sorted(folder.glob("[!.]*/"), key=lambda child: _natural(child.name))
    found = (
        [model for own in (child, child / "onnx") if own.is_dir() for model in _models_in(own)]
        for child in children
        if not child.name.endswith(WORK_SUFFIX)
    )
    return list(filter(None, found))


def releases_in(folder: Path) -> list[Path]:
    nested = (model for own in _subfolders(folder) for model in own if model.name == OPTIMUM_MODEL)
    return _models_in(folder) or list(nested)


def _passed_over(folder: Path, entries: Sequence[_Entry]) -> list[Path]:
    """What may be a release too. One model stands for a subfolder, as the rest are its variants."""
    listed = {(folder / entry.path).resolve() for entry in entries}
    subfolders = _subfolders(folder)
    others = [own for own in subfolders if listed.isdisjoint(map(Path.resolve, own))]
    are_nested = len(others) < len(subfolders)
    nested = [
        model
        for model in chain(*others)
        if are_nested or model.name == OPTIMUM_MODEL or re.search(r"\d", model.parent.name)
    ]
    return [model for model in _models_in(folder) if model.resolve() not in listed] + nested


def _locate(path: Path) -> _Place:
    if not path.exists():
        raise InputError(f"{path} doesn't exist. Give an ONNX file, a folder or a sequence file.")
    if path.is_file() and path.suffix.lower() in CHECKPOINT_SUFFIXES:
        raise InputError(f"{path} is no ONNX model. {TO_EXPORT}")
    folder = path if path.is_dir() else path.parent
    is_sequence = path.suffix.lower() == ".toml"
    file = path if is_sequence else folder / SEQUENCE_FILE
    declared = _read(file) if file.exists() else _SequenceFile()

    entries = list(declared.models)
    if not (is_sequence or path.is_dir()):
        its_entries = [
            entry for entry in entries if (folder / entry.path).resolve() == path.resolve()
        ]
        entries = its_entries[:1] or [_Entry(path=path.name)]
    elif not entries:
        entries = [_Entry(path=str(model.relative_to(folder))) for model in releases_in(folder)]
    unlisted = _passed_over(folder, entries) if path.is_dir() else []
    if unlisted and declared.models:
        raise InputError(
            f"{file} doesn't list {unlisted[0].relative_to(folder)}. Add it, or name the sequence "
            "file in place of the folder to leave it out."
        )
    if unlisted:
        raise InputError(
            f"{unlisted[0]} may be a release too, but is laid out unlike the others. Name the "
            "models themselves, oldest first, or list them in a sequence file and name that."
        )
    if not entries:
        raise InputError(f"{folder} holds no .onnx files.")

    return _Place(file, declared, entries, not declared.models and len(entries) > 1)


def _specs(
    place: _Place, labels: tuple[str, ...] | None, flags: ModelIO, clues: Clues
) -> Iterator[ModelSpec]:
    file, declared, entries, is_sorted = place
    folder, listed, label_file = file.parent, declared.labels or LABELS_FILE, None
    if labels is None and (declared.labels or (folder / LABELS_FILE).exists()):
        labels = _names(listed, folder, clues)
        label_file = folder / listed if isinstance(listed, str) else None
    for entry in entries:
        path, learned = folder / entry.path, entry.learned or declared.learned
        masked = declared.mask_unlearned if entry.mask_unlearned is None else entry.mask_unlearned
        narrowed = Clues(partial(most_outputs, [path]), clues.classes)
        source, names = None, _names(entry.labels, folder, narrowed) if entry.labels else labels
        if names is None:
            source, names = names_in_config(path) or (None, None)
        yield ModelSpec(
            path,
            names,
            entry.io().over(flags.over(declared.io())),
            _names(learned, folder, Clues()) if isinstance(learned, str | tuple) else learned,
            bool(masked),
            source,
            is_sorted,
            Path(source) if source else label_file,
            file,
        )


def most_outputs(files: list[Path]) -> int | None:
    widths = []
    for file in files:
        with suppress(InputError):  # said once the model is really opened
            widths.append(OnnxClassifier(ModelSpec(file)).width or 0)
    return max(widths, default=None)


def _read(path: Path) -> _SequenceFile:
    text = read_text(path, "a sequence file")
    with reading(path, "a sequence file", "docs/other-models.md shows its format."):
        content = tomllib.loads(text)
        check_format(path, content.pop("format", FORMAT), FORMAT)
        models = content.get("models")
        if isinstance(models, list):
            content["models"] = [{"path": m} if isinstance(m, str) else m for m in models]
        if not content:
            raise ValueError("it declares nothing")
        return _SequenceFile.model_validate(content)


def _names(labels: Labels, folder: Path, clues: Clues) -> tuple[str, ...]:
    if isinstance(labels, str | Path):
        return read_labels(folder / labels, clues)
    return tell_apart(labels)
