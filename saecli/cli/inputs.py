"""The models and images that a command was given, or that its run folder remembers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from typer import Context

from cil_export.common.errors import InputError
from cil_export.common.events import Listener
from saecli.cli.config import DEFAULT_FILE
from saecli.cli.options import settings_from
from saecli.common.outputs import require_writable
from saecli.workflows.run_folder import Remembered, RunFolder, images_to_test

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet
    from saecli.models.spec import ModelSpec

_NAMING_FILES = "dataset", "pood", "informed", "guides", "labels", "baseline", "delta", "config"
_OUR_JSON = b'{\n "format": '


class Inputs:
    def __init__(self, context: Context, models: Sequence[Path] | None, listener: Listener) -> None:
        """Without `models`, they are the run folder's."""
        self.context, self.listener, run = context, listener, context.params.get("run")
        self.folder = RunFolder(Path(run)) if run else None
        if models:
            self.paths, self.folder = list(models), self.folder or RunFolder.holding(models[0])
        else:
            self.folder = self.folder or RunFolder.find(None, listener)
            self.paths = [_exported_models(self.folder)]
        self.known = self.folder.remembered() if self.folder else Remembered()

    @property
    def dataset(self) -> str:
        if not (source := self.context.params["dataset"] or self.known.dataset):
            raise InputError("Say which images to use with --dataset.")
        return source

    def models(self, images: "ImageSet | None" = None) -> "list[ModelSpec]":
        """The classes of `images` help to read an ambiguous label list."""
        from saecli.models.sequence import find_models
        from saecli.models.spec import ModelIO

        io, names = settings_from(ModelIO, self.context), images.class_names if images else ()
        labels = self.context.params["labels"]
        return find_models(*self.paths, labels=labels, io=io, class_names=names)

    def _classes(self) -> Sequence[str]:
        from saecli.models.sequence import model_classes

        return model_classes(self.paths, self.context.params["labels"])

    def test_images(self) -> "ImageSet":
        return images_to_test(self.dataset, self.known, self.listener, self._classes)

    def split(self, split: Literal["train", "test"]) -> "ImageSet":
        """Of a data set without splits, a fifth is held out for testing."""
        from saecli.data.loading import load_images

        own, listener = self.known.held_out or True, self.listener
        return load_images(
            self.dataset, split, hold_out=own, listener=listener, model_classes=self._classes
        )

    def training_images(self) -> "ImageSet | None":
        """None if they can't be told from the test images."""
        from saecli.data.loading import held_out

        fifth = held_out(self.dataset, self.known.held_out)
        is_apart = fifth is None or fifth.is_known_as(self.known.held_out)
        return self.split("train") if is_apart else None

    def public_images(self, source: str, flag: str, *datasets: str | None) -> "ImageSet":
        """Images for the attack, which must not be the models' own `datasets`."""
        from saecli.data.loading import anchored, load_images

        if anchored(source, Path()) in {anchored(own, Path()) for own in datasets if own}:
            raise InputError(f"{source} is the models' own data. Give other images as {flag}.")
        return load_images(source, "train", listener=self.listener)

    def require_kept(self, outputs: list[Path], models: "list[ModelSpec]", *more: Path) -> None:
        """No output may replace a file that the command reads, or one of `more`."""
        from saecli.models.onnx_file import OnnxFile
        from saecli.models.owner_config import CONFIG, PREPROCESSOR, PROCESSOR, beside

        given = *map(self.context.params.get, _NAMING_FILES), self.known.dataset, self.known.pood
        texts = [str(text) for text in given if text]
        typed = [Path(own) for text in texts for own in (text, text.partition("#")[0])]
        read: list[Path | None] = [DEFAULT_FILE, *more, *typed]
        for spec in models:
            read += [spec.path, spec.label_file, spec.sequence_file]
            read += [beside(spec.path, name) for name in (CONFIG, PREPROCESSOR, PROCESSOR)]
            read += OnnxFile.read(spec.path).weight_files
        folders = [path.resolve() for path in typed if path.is_dir()]
        for path in filter(_may_be_data, outputs):
            if any(map(path.resolve().is_relative_to, folders)):
                raise InputError(f"{path} is among your images. Write to another file.")
        require_writable(outputs, read)


def _may_be_data(path: Path) -> bool:
    from saecli.data.file_tree import IMAGE_SUFFIXES
    from saecli.data.tables import TABLE_SUFFIXES

    if not (path.is_file() and path.suffix.lower() in (*TABLE_SUFFIXES, *IMAGE_SUFFIXES)):
        return False
    with path.open("rb") as file:
        return file.read(len(_OUR_JSON)) != _OUR_JSON


def _exported_models(folder: RunFolder) -> Path:
    exported = len(list(folder.models.glob("*.onnx")))
    trained = len(list(folder.checkpoints.glob("task_*.safetensors")))
    if exported < trained:
        raise InputError(
            f"{folder.path} has {trained} trained tasks and {exported} exported. "
            "Run saecli export first."
        )
    if exported > trained > 0:
        raise InputError(
            f"{folder.models} has {exported} models for {trained} trained tasks. "
            "Move the others away, or name the models."
        )
    if not exported:
        raise InputError(
            f"There are no models in {folder.models}. Name ONNX files of your own, make some "
            "with saecli train-cil and saecli export, or try saecli demo."
        )
    return folder.models
