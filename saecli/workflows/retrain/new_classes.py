"""Which classes an update adds, and entering the new release in the team's own files."""

import json
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically
from saecli.attacks.targets import expand_targets
from saecli.common.inputs import read_text
from saecli.common.names import find_class, match_classes
from saecli.data.dataset import ImageSet
from saecli.data.label_files import Clues, read_labels
from saecli.models.classifier import OnnxClassifier
from saecli.models.sequence import LABELS_FILE, SEQUENCE_FILE


def classes_to_add(model: OnnxClassifier, train: ImageSet, typed: Sequence[str]) -> tuple[str, ...]:
    """Those that the label list already foresees come first, in its order and its spelling."""
    names, width = model.names(), len(model.classes())
    if len(model.learned()) < width:
        raise InputError(
            f"{model.path} has outputs that it hasn't learned, and an update only adds outputs. "
            "Export it without those."
        )
    outputs = match_classes(train.class_names, names)
    chosen = [
        label
        for label in sorted(set(train.labels.tolist()) - {-1})
        if not 0 <= outputs[label] < width
    ]
    if typed:
        where = f"the classes of {train.origin}"
        asked = [
            find_class(name, train.class_names, where)
            for name in expand_targets(typed, train.class_names)
        ]
        for label in asked:
            if 0 <= outputs[label] < width:
                raise InputError(f"{model.path} already has the class {names[outputs[label]]!r}.")
        chosen = list(dict.fromkeys(asked))
    if not chosen:
        raise InputError(
            f"{model.path} already has every class of {train.origin}. Add images of the new "
            "classes there, or use saecli harden."
        )
    foreseen = sorted(outputs[label] for label in chosen if outputs[label] >= 0)
    return *(names[n] for n in foreseen), *(train.class_names[n] for n in chosen if outputs[n] < 0)


class TeamFiles:
    """The label list and the sequence file that the team's audit reads for the newest release."""

    def __init__(self, newest: OnnxClassifier, added: Sequence[str], labels: Path | None) -> None:
        self.newest, self.folder = newest, newest.path.parent
        later = [name for name in newest.names()[len(newest.classes()) :] if name not in added]
        self.names = *newest.classes(), *added, *later
        self.sequence_file = self.folder / SEQUENCE_FILE
        self.declared = {}
        if self.sequence_file.exists():
            self.declared = tomllib.loads(read_text(self.sequence_file, "a sequence file"))
        entries = [
            {"path": e} if isinstance(e, str) else e for e in self.declared.get("models", [])
        ]
        is_its = [
            (self.folder / entry["path"]).resolve() == newest.path.resolve() for entry in entries
        ]
        self.entry = entries[is_its.index(True)] if any(is_its) else None
        named = self.declared.get("labels", LABELS_FILE)
        self.label_file = labels or (self.folder / named if isinstance(named, str) else None)

    @property
    def label_list_changes(self) -> bool:
        """A graph that names its own classes has grown with them."""
        has_own_list = self.entry is not None and "labels" in self.entry
        return (
            bool(self.newest.spec.labels) and self.names != self.newest.names() and not has_own_list
        )

    def enter(self, out: Path) -> None:
        declared = dict(self.declared)
        if self.label_list_changes and self.label_file:
            self._extend(self.label_file)
        elif self.label_list_changes:
            declared["labels"] = list(self.names)
        if self.entry and out.parent.resolve() == self.folder.resolve():
            entry = {key: value for key, value in self.entry.items() if key != "learned"}
            entry["path"] = out.name
            if "labels" in entry:
                entry["labels"] = list(self.names)
            declared["models"] = [*declared["models"], entry]
        if declared != self.declared:
            self._rewrite(self.sequence_file, tomli_w.dumps(declared))

    def _extend(self, path: Path) -> None:
        """By appending, which keeps the file's comments, wherever that reads back rightly."""
        known = self.newest.names()
        if path.exists() and self.names[: len(known)] == known:
            lines = read_text(path, "a label list").rstrip().splitlines() + list(
                self.names[len(known) :]
            )
            text = "\n".join(lines) + "\n"
            if self._reads_back(path, text):
                write_atomically(path, text)
                return
        text = "\n".join(self.names) + "\n"
        is_plain = path.suffix == ".txt" and self._reads_back(path, text)
        self._rewrite(
            path, text if is_plain else json.dumps(self.names, ensure_ascii=False, indent=0)
        )

    def _reads_back(self, path: Path, text: str) -> bool:
        with TemporaryDirectory() as folder, suppress(InputError):
            Path(folder, path.name).write_text(text, encoding="utf-8")
            return read_labels(Path(folder, path.name), Clues()) == self.names
        return False

    def _rewrite(self, path: Path, text: str) -> None:
        """Its layout and comments are lost, so the old one is kept beside it."""
        if path.exists():
            backup = path.with_name(f"{path.name}.{self.newest.path.stem}.bak")
            write_atomically(backup, path.read_bytes())
        write_atomically(path, text)
