"""Turning a user's PyCIL checkpoints into the models of a run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from pydantic import Field

from cil_export.batches import Batches
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress, ignore
from cil_export.common.files import file_digest, write_atomically
from cil_export.common.images import THUMBNAIL_SIDE
from cil_export.common.metadata import ModelMetadata
from cil_export.export import FEATURES, head_name, model_path, to_onnx
from cil_export.networks.classifier import PROXIES, Classifier, usual_statistics
from cil_export.planning import order_classes, task_sizes
from cil_export.pycil import (
    CIFAR_SIDE,
    PyCilCheckpoint,
    class_count,
    has_wide_stem,
    is_resnet32,
    rebuild,
)
from cil_export.settings import MethodName, SplitSettings
from cil_export.training import SAMPLE_IMAGES, predict
from saecli.common.inputs import MIB, require_file
from saecli.common.intervals import guessing
from saecli.common.names import require_distinct
from saecli.common.outputs import require_writable
from saecli.data.dataset import ImageSet, spread
from saecli.data.loading import load_images
from saecli.models.spec import Means, Spreads
from saecli.workflows.run_folder import RunFolder
from saecli.workflows.training import remember_dataset, resolve_order

SUFFIXES = (".pkl", ".pth", ".pt")
MAX_FILE_BYTES = 2048 * MIB  # what one ONNX file can hold
CHECK_IMAGES = 2000


class PyCilSettings(SplitSettings):
    """What a checkpoint doesn't say. The defaults are PyCIL's."""

    method: MethodName | None = None
    image_size: int | None = Field(None, ge=16, le=1024)
    mean: Means | None = None
    std: Spreads | None = None
    proxies: int = Field(PROXIES, ge=1, le=1000)


@dataclass(frozen=True)
class Imported:
    source: Path
    path: Path
    classes: int
    accuracy: float | None


@dataclass(frozen=True)
class _Found:
    path: Path
    classes: int
    task: int | None
    methods: tuple[MethodName, ...]
    for_cifar: bool | None  # None: its 3×3 stem is used at either size


def import_pycil(
    paths: Sequence[Path],
    settings: PyCilSettings,
    run: RunFolder,
    dataset: str | None = None,
    listener: Listener = ignore,
) -> list[Imported]:
    """Each path is a checkpoint or a folder of them. Either every model is written, or none."""
    if run.checkpoints.exists() or any(run.models.glob("*")):
        raise InputError(f"{run.path} already holds models. Choose another --run.")
    checkpoints = _survey(paths, settings.proxies, listener)
    test = load_images(dataset, "test", listener=listener) if dataset else None
    method = _method(checkpoints, settings.method)
    side = _image_size(checkpoints[0], settings, test)
    listener(Message(f"The models are rebuilt for images of {side} px."))
    names = _class_names(settings, test.class_names if test else None, checkpoints[-1])
    mean, std = usual_statistics(side)
    statistics = settings.mean or mean, settings.std or std
    data = test and Batches(test, names, side, torch.device("cpu"))
    sample = torch.rand(SAMPLE_IMAGES, 3, side, side, generator=torch.Generator().manual_seed(0))
    if data:
        sample = next(data.in_order(spread(np.arange(len(data.labels)), SAMPLE_IMAGES)))
    else:
        text = "Without --dataset, nothing checks the class order and the normalisation."
        listener(Message(text, warning=True))

    imported = []
    added = np.diff([0, *(file.classes for file in checkpoints)]).tolist()
    require_writable([run.file])
    nearest = next(folder for folder in run.file.resolve().parents if folder.exists())
    with TemporaryDirectory(prefix=".", dir=nearest) as scratch:
        for number, file in enumerate(checkpoints):
            listener(Progress("Importing", number, len(checkpoints), file.path.name))
            sizes = added[: number + 1]
            if settings.increment or settings.initial_classes:
                sizes = task_sizes(file.classes, settings)
            network = rebuild(PyCilCheckpoint(file.path), statistics, sizes, settings.proxies, side)
            accuracy = _checked_accuracy(network, data, file, sizes[-1]) if data else None
            metadata = ModelMetadata(
                class_names=names[: file.classes],
                future_names=names[file.classes :],
                task=1 + (number if file.task is None else file.task),
                method=method,
                head=head_name(method),
                features=FEATURES,
                defense=None,
                checkpoint=file_digest(file.path),
            )
            content = to_onnx(network, sample, metadata)
            write_atomically(model_path(Path(scratch, "models"), number), content)
            path = model_path(run.models, number)
            imported.append(Imported(file.path, path, file.classes, accuracy))
        run.path.mkdir(parents=True, exist_ok=True)
        Path(scratch, "models").replace(run.models)
    if dataset:
        remember_dataset(run, dataset)
    return imported


def _survey(paths: Sequence[Path], proxies: int, listener: Listener) -> list[_Found]:
    """The checkpoints from the fewest classes to the most."""
    files = []
    for path in paths:
        inside = [file for file in path.glob("[!.]*") if file.suffix.lower() in SUFFIXES]
        if path.is_dir() and not inside:
            raise InputError(f"{path} holds no checkpoints: no {', '.join(SUFFIXES)} file.")
        files += sorted(inside) or [path]
    by_task: dict[int, _Found] = {}
    for file in files:
        require_file(file, "a PyCIL checkpoint", MAX_FILE_BYTES)
        checkpoint = PyCilCheckpoint(file)
        classes = class_count(checkpoint, proxies)
        if classes in by_task:
            raise InputError(
                f"{by_task[classes].path} and {file} both have {classes} classes. "
                "Give one checkpoint for each task of one run."
            )
        for_cifar = is_resnet32(checkpoint) or (False if has_wide_stem(checkpoint) else None)
        by_task[classes] = _Found(file, classes, checkpoint.task, checkpoint.methods, for_cifar)
    ordered = [by_task[classes] for classes in sorted(by_task)]
    if any(file.task not in (None, number) for number, file in enumerate(ordered)):
        tasks = ", ".join(str(file.task) for file in ordered if file.task is not None)
        text = f"The checkpoints are of PyCIL's tasks {tasks}, so SASR will leave some out."
        listener(Message(text, warning=True))
    return ordered


def _method(checkpoints: list[_Found], declared: MethodName | None) -> str:
    possible = {declared} if declared else set()
    for file in checkpoints:
        if not file.methods and file is checkpoints[0] and len(checkpoints) > 1:
            continue  # any method's first task may be a plain network
        fitting = set(file.methods or ("finetune", "replay", "icarl", "wa"))
        possible = possible & fitting if possible else fitting
        if not possible:
            raise InputError(
                f"{file.path} has the keys of {' or '.join(sorted(fitting))}, which doesn't "
                f"fit {f'--method {declared}' if declared else 'the other checkpoints'}."
            )
    return possible.pop() if len(possible) == 1 else "PyCIL"


def _image_size(first: _Found, settings: PyCilSettings, images: ImageSet | None) -> int:
    for_cifar = first.for_cifar
    if for_cifar is None and not settings.image_size:
        longest = max(images.open(0).size) if images else 0
        if not longest or CIFAR_SIDE < longest <= THUMBNAIL_SIDE:
            raise InputError(
                f"{first.path} has a 3×3 stem, which PyCIL follows with a max-pool for ImageNet "
                "and with none for CIFAR. Say which with --image-size 224 or --image-size 32."
            )
        for_cifar = longest <= CIFAR_SIDE
    side = settings.image_size or (CIFAR_SIDE if for_cifar else 224)
    if for_cifar not in (None, side <= CIFAR_SIDE):
        raise InputError(
            f"{first.path} can't be imported at {side} px. ResNet-32 is rebuilt for up to 32 px, "
            "and ResNet-18 and ResNet-50, with ImageNet's stem, for more."
        )
    return side


def _class_names(
    settings: PyCilSettings, known: tuple[str, ...] | None, last: _Found
) -> tuple[str, ...]:
    if known is None and not settings.class_order:
        raise InputError("A checkpoint doesn't name its classes. Give --dataset or --labels.")
    names = settings.class_order or order_classes(known or (), settings)
    if known is not None:
        names = resolve_order(names, known)
    require_distinct(names, "The class order")
    if len(names) < last.classes:
        raise InputError(
            f"{last.path} has {last.classes} classes, but only {len(names)} are named. "
            "Check --dataset, --labels and, for PODNet, --proxies."
        )
    return names


def _checked_accuracy(network: Classifier, data: Batches, file: _Found, newest: int) -> float:
    indices = spread(data.of_classes(0, file.classes), CHECK_IMAGES)
    if not len(indices):
        raise InputError(f"The data set has no test image of {file.path}'s classes.")
    truth, answers = data.labels[indices], predict(network, data, indices)
    correct = int((answers == truth).sum())
    # Finetune rightly knows nothing but its newest classes.
    recent = truth >= file.classes - newest
    if _guesses(truth, answers, file.classes) and _guesses(truth[recent], answers[recent], newest):
        raise InputError(
            f"{file.path} scores {correct / len(truth):.1%} on {len(truth):,} test images, which "
            "isn't clearly above chance. Check --order-seed or --labels, --mean, --std and "
            "--image-size; or import with --labels and no --dataset, unchecked."
        )
    return correct / len(truth)


def _guesses(truth: np.ndarray, answers: np.ndarray, classes: int) -> bool:
    return not len(truth) or guessing(truth, answers, classes)
