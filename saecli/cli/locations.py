"""Where `attack` and `evaluate` find what their flags leave out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cil_export.errors import InputError
from cil_export.events import Listener
from saecli.run_folder import Remembered, RunFolder

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet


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


def images_to_test(source: str, known: Remembered, listener: Listener) -> "ImageSet":
    """Wherever a run's one-split data set has moved, only its held-out fifth is for testing."""
    from saecli.data.loading import held_out_fingerprint, load_images, portable

    is_own = known.held_out is not None and held_out_fingerprint(source) == known.held_out
    if known.held_out and not is_own and portable(source) == known.dataset:
        raise InputError(
            f"{source} has changed since training, so its test images can't be told from its "
            "training images. Restore it, or give other images with --dataset."
        )
    return load_images(source, "test", hold_out=is_own, listener=listener)
