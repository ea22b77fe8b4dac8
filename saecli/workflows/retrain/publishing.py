"""Entering an update's release among the team's files, so that their next audit judges it."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cil_export.common.errors import InputError, reading
from cil_export.common.events import Listener, Message
from cil_export.common.files import write_atomically
from saecli.common.inputs import read_text
from saecli.common.names import listing, names_with
from saecli.common.outputs import require_writable
from saecli.data.label_edits import with_names
from saecli.models.classifier import OnnxClassifier
from saecli.models.owner_config import CONFIG, PREPROCESSOR, PROCESSOR, beside, names_in_config
from saecli.models.sequence import (
    LABELS_FILE,
    OPTIMUM_MODEL,
    SEQUENCE_FILE,
    listed_in,
    most_outputs,
    releases_in,
)
from saecli.models.spec import ModelSpec

JOURNAL = ".publishing.json"  # among the releases, while a publication is under way


def next_release(models: Sequence[ModelSpec]) -> Path:
    """model_3.onnx is followed by model_4.onnx, and v3/model.onnx by v4/model.onnx."""
    newest, home = models[-1].path, sequence_file_of(models[-1]).parent
    own = newest.parents[newest.parent.name == "onnx"]
    has_own_files = any((home / name).exists() for name in (SEQUENCE_FILE, LABELS_FILE))
    if home in (own, newest.parent) and re.search(r"\d$", own.name) and not has_own_files:
        home = own.parent  # only this release's folder was named
    if newest.name == OPTIMUM_MODEL and home in newest.parents[1:]:
        folder, *inner = newest.relative_to(home).parts
        return Path(home, _next_name(folder, ()), *inner)
    return newest.with_stem(_next_name(newest.stem, [spec.path.stem for spec in models[:-1]]))


def _next_name(name: str, earlier: Sequence[str]) -> str:
    """In resnet18, the number is no version."""
    match = re.fullmatch(r"(.*\D|)(\d{1,3})", name)
    if match:
        stem, number = match.groups()
        follows = any(re.fullmatch(rf"{re.escape(stem)}\d+", other) for other in earlier)
        is_marked = re.search(r"(?i)(^|[\W_])(v|model|release|task)?[\W_]?$", stem)
        if follows or (is_marked and (int(number) < 10 or is_marked[2])):
            return f"{stem}{int(number) + 1:0{len(number)}}"
    return f"{name}_2"


def sequence_file_of(spec: ModelSpec) -> Path:
    return spec.sequence_file or spec.path.with_name(SEQUENCE_FILE)


class Publication:
    """Every change to the files as they are now. What can't be done is refused at once."""

    def __init__(
        self, models: Sequence[ModelSpec], added: Sequence[str], out: Path, settings: Path | None
    ) -> None:
        """`settings` is the team's saecli.toml."""
        self.models, self.added, self.out = models, added, out
        self.newest = newest = OnnxClassifier(models[-1])
        self.names = names_with(newest.names(), len(newest.classes()), added)
        self.sequence_file = sequence_file_of(newest.spec)
        self.files: dict[Path, str | bytes] = {}
        has_names = self._enter_in_sequence()
        self._give_configuration()
        is_stale = newest.spec.labels and self.names != newest.names()  # or its graph has them
        if is_stale and not (has_names or newest.spec.labels_from):
            path = newest.spec.label_file or self.sequence_file.with_name(LABELS_FILE)
            self._require_unshared(path)
            plain = "\n".join(self.names) + "\n"
            self.files[path] = (
                self._extended(path, newest.names(), self.names) if path.exists() else plain
            )
        if settings:
            self._enter_in_settings(settings)
        require_writable(self.files)
        for link in filter(Path.is_symlink, self.files):  # it may lead into a cache
            raise InputError(
                f"The update must change {link}, which is a link. Make it a plain file, or enter "
                f"{listing(added)} there yourself, and repeat the command."
            )

    def publish(self, model: bytes) -> None:
        """All is staged first. Once the journal stands, `complete` can finish the rest."""
        files = {self.out: model} | self.files
        for path, content in files.items():
            write_atomically(_staged(path), content)
            if path.exists():
                shutil.copymode(path, _staged(path))
        folder = self.sequence_file.parent
        paths = [_relative(path, folder) for path in files]
        write_atomically(folder / JOURNAL, json.dumps(paths))
        complete(folder)

    def _require_unshared(self, labels: Path) -> None:
        width = len(self.newest.classes())
        is_appended = self.names[: len(self.newest.names())] == self.newest.names()
        folder = self.sequence_file.parent
        if not is_appended and (most_outputs(releases_in(folder)) or 0) > width:
            raise InputError(
                f"A release in {folder} has more outputs than {self.newest.path.name}, and a new "
                f"order in {labels} would rename them. Update the newest release, or copy this one "
                "and its labels to another folder."
            )

    def _extended(self, path: Path, old: Sequence[str], new: Sequence[str]) -> str:
        text = with_names(read_text(path, "a label list"), old, new)
        if text is None:
            raise InputError(
                f"saecli can't add to {path} and keep its form. Put {listing(self.added)} after "
                f"{self.newest.classes()[-1]} there yourself, and repeat the command."
            )
        return _saved_as(path, text)

    def _give_configuration(self) -> None:
        """Hugging Face's files stay beside the release that they describe."""
        original, named = self.newest.path, names_in_config(self.newest.path)
        for name in CONFIG, PREPROCESSOR, PROCESSOR:
            source = beside(original, name)
            if source is None:
                continue
            is_above = source.parent != original.parent and self.out.parent.name == "onnx"
            place = beside(self.out, name) or self.out.parents[is_above] / name
            is_foreign = place.exists() and not place.samefile(source)
            if name == CONFIG and named:
                new = names_with(named[1], len(self.newest.classes()), self.added)
                fits = (names_in_config(self.out) or ("", ()))[1] == new
                if not is_foreign:
                    self.files[place] = self._extended(source, named[1], new)
            else:
                fits = name == CONFIG or not is_foreign or place.read_bytes() == source.read_bytes()
                if not place.exists():
                    self.files[place] = source.read_bytes()
            if is_foreign and not fits:
                raise InputError(
                    f"{place} is there already, and would describe the new release wrongly. "
                    "Remove it, or choose another --out."
                )

    def _enter_in_sequence(self) -> bool:
        """Whether that file now has the new names."""
        file = self.sequence_file
        if not file.exists():
            return False
        content, folder = _document(file), file.parent
        before, has_names = content.as_string(), False
        if isinstance(content.get("labels"), list) and not self.newest.spec.label_file:
            _fill(content["labels"], self.names)
            has_names = True
        if "learned" in content and "models" not in content:  # that mustn't hold for the new one
            content["models"] = [_relative(path, folder) for path in releases_in(folder)]
        listed = [*content.unwrap().get("models", [])]
        entries = [{"path": own} if isinstance(own, str) else own for own in listed]
        its = [
            own for own in entries if (folder / own["path"]).resolve() == self.newest.path.resolve()
        ]
        if its:
            entry = {key: own for key, own in its[-1].items() if key != "learned"}
            entry["path"] = _relative(self.out, folder)
            if "learned" in content:
                entry["learned"] = len(self.newest.classes()) + len(self.added)
            if "labels" in entry:
                entry["labels"], has_names = list(self.names), True
            is_plain = len(entry) == 1 and isinstance(listed[-1], str)
            content["models"].append(entry["path"] if is_plain else entry)
        if content.as_string() != before:
            self.files[file] = _saved_as(file, content.as_string())
        return has_names

    def _enter_in_settings(self, file: Path) -> None:
        """Wherever they name the newest release alone, and the new one is in the usual place."""
        content, newest, out = _document(file), self.newest.path.resolve(), self.out.resolve()
        if out.parent != newest.parent and self.out != next_release(self.models):
            return
        for table in content, *(own for own in content.values() if isinstance(own, dict)):
            for key in [key for key in table if key.lower() == "models"]:
                paths = table[key] if isinstance(table[key], list) else [table[key]]
                last = (file.parent / Path(str(paths[-1])).expanduser()).resolve()
                if last.suffix.lower() == ".toml" and last != self.sequence_file.resolve():
                    self._require_unlisted(last, file)
                if newest.is_relative_to(last) and not out.is_relative_to(last):
                    table[key] = paths
                    table[key].append(_relative(self.out, file.parent))
                    self.files[file] = _saved_as(file, content.as_string())

    def _require_unlisted(self, sequence: Path, settings: Path) -> None:
        if self.newest.path.resolve() in map(Path.resolve, listed_in(sequence)[-1:]):
            raise InputError(
                f"{settings} audits the releases of {sequence.name}, which wouldn't get the new "
                "one. Name that file in place of the models, or name none."
            )


def _fill(array: list[str], names: Sequence[str]) -> None:
    """In place, which keeps its comments."""
    for place, name in enumerate(names):
        if place == len(array):
            array.append(name)
        elif array[place] != name:
            array[place] = name


def complete(folder: Path, listener: Listener | None = None) -> None:
    """Puts the staged files of a publication in their places, if one is under way."""
    journal = folder / JOURNAL
    if not journal.exists():
        return
    with reading(journal, "a list of files", "Delete it."):
        paths = [folder / path for path in json.loads(read_text(journal, "a list of files"))]
        for path in paths:
            if _staged(path).exists():
                _staged(path).replace(path)
        journal.unlink()
    if listener:
        listener(Message(f"An update was cut short as it wrote {paths[0]}. That is now complete."))


def _saved_as(path: Path, text: str) -> str:
    """With that file's line ends, and its byte order mark if it has one."""
    before = path.read_bytes()
    text = text.replace("\n", "\r\n") if b"\r\n" in before else text
    return "\ufeff" * before.startswith(codecs.BOM_UTF8) + text


def _staged(path: Path) -> Path:
    return path.with_name(f".{path.name}.staged")


def _relative(path: Path, folder: Path) -> str:
    """Out of a linked folder, ".." leads elsewhere than it seems to."""
    relative = os.path.relpath(path, folder)
    if (folder / relative).resolve() != path.resolve():
        relative = os.path.relpath(path.resolve(), folder.resolve())
    return Path(relative).as_posix()


def _document(file: Path) -> Any:
    """With its comments and layout."""
    import tomlkit

    text = read_text(file, "a file of settings") if file.stat().st_size else ""
    return tomlkit.parse(text.rstrip() + "\n")
