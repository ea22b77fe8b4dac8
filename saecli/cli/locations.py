"""Where the commands find what their flags leave out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Context

from cil_export.common.errors import InputError
from cil_export.common.events import Listener
from saecli.cli.config import DEFAULT_FILE
from saecli.workflows.run_folder import Remembered, RunFolder

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet
    from saecli.models.spec import ModelSpec

_INPUTS = "dataset", "pood", "informed", "guides", "labels", "baseline", "delta", "config"


def locate(
    models: Sequence[Path], run: Path | None, listener: Listener
) -> tuple[Sequence[Path], RunFolder | None]:
    """The model paths, and the run folder if one is involved."""
    if models:
        return models, RunFolder(run) if run else RunFolder.holding(models[0])
    folder = RunFolder.find(run, listener)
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
    return [folder.models], folder


def remembered(folder: RunFolder | None) -> Remembered:
    return folder.remembered() if folder else Remembered()


def require_dataset(given: str | None, known: Remembered) -> str:
    if not (source := given or known.dataset):
        raise InputError("Say which images to use with --dataset.")
    return source


def training_images(
    source: str, known: Remembered, listener: Listener, classes: Callable[[], Sequence[str]]
) -> "ImageSet | None":
    """None if they can't be told from the test images."""
    from saecli.data.loading import held_out, load_images

    fifth, own = held_out(source, known.held_out), known.held_out or True
    if fifth is not None and not fifth.is_known_as(known.held_out):
        return None
    return load_images(source, "train", hold_out=own, listener=listener, model_classes=classes)


def public_images(
    source: str, flag: str, datasets: Sequence[str | None], listener: Listener
) -> "ImageSet":
    """Images for the attack, which must not be the models' own `datasets`."""
    from saecli.data.loading import anchored, load_images

    if anchored(source, Path()) in {anchored(dataset, Path()) for dataset in datasets if dataset}:
        raise InputError(f"{source} is the models' own data. Give other images as {flag}.")
    return load_images(source, "train", listener=listener)


def files_read(context: Context, models: Sequence["ModelSpec"]) -> list[Path | None]:
    """All that the command reads, which none of its outputs may replace."""
    from saecli.models.onnx_file import OnnxFile

    sources = [context.params.get(name) for name in _INPUTS]
    typed = [Path(own) for text in sources if text for own in (text, str(text).partition("#")[0])]
    beside = [path for own in models for path in (own.path, own.label_file, own.sequence_file)]
    weights = [path for own in models for path in OnnxFile.read(own.path).weight_files]
    return [DEFAULT_FILE, *typed, *beside, *weights]
