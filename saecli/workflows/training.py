"""The model owner's commands, on a run folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cil_export.checkpoints import Checkpoints
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.options import spell_options
from cil_export.common.settings import DeviceChoice
from cil_export.export import export_sequence
from cil_export.plan import Plan
from cil_export.settings import TrainSettings
from cil_export.training import Training, train_sequence
from saecli.common.cache import cache_folder
from saecli.common.inputs import read_text
from saecli.common.names import find_class, listing, match_classes
from saecli.data.dataset import ImageSet
from saecli.data.label_files import read_labels
from saecli.data.loading import default_pood, held_out, load_images, portable
from saecli.models.defenses import WRAPPERS
from saecli.workflows.run_folder import DEFAULT_RUN, RunFolder


def train_cil(
    dataset: str | Path,
    settings: TrainSettings | None = None,
    *,
    run: str | Path = DEFAULT_RUN,
    stop_after: int | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Training:
    """Train a sequence into the run folder, or go on with the one there."""
    folder, settings = RunFolder(Path(run)), settings or TrainSettings()
    if any(folder.models.glob("*.onnx")) and not Checkpoints(folder.checkpoints).finished():
        raise InputError(f"{folder.models} holds another run's models. Choose another --run.")
    earlier = folder.remembered().held_out
    train = load_images(dataset, "train", hold_out=earlier or True, listener=listener)
    if len(train.class_names) < 2:
        raise InputError(f"{dataset} needs two or more classes: one folder of images for each.")
    test = load_images(dataset, "test", hold_out=earlier or True, listener=listener)
    test = named_as(test, train.class_names)

    def remember(plan: Plan) -> None:
        remember_dataset(folder, dataset)
        fifth = held_out(dataset, earlier)
        folder.remember(preset=plan.preset, held_out=fifth.fingerprint if fifth else None)
        _introduce(plan, train, test, listener)

    return train_sequence(
        train,
        test,
        folder.checkpoints,
        with_resolved_order(settings, train.class_names),
        device=device,
        stop_after=stop_after,
        first_tasks=cache_folder("first-tasks"),
        on_start=remember,
        listener=listener,
    )


def _introduce(plan: Plan, train: ImageSet, test: ImageSet, listener: Listener) -> None:
    first = listing(plan.class_names[: plan.task_sizes[0]])
    counts = f"{len(train):,} training and {len(test):,} test images"
    listener(Message(f"{counts}; {len(plan.class_names)} classes, starting with {first}."))
    if plan.options:
        listener(Message(f"{plan.method} has {', '.join(spell_options(plan.options))}."))
    tested = {test.class_names[label] for label in set(test.labels) if label >= 0}
    untested = [name for name in plan.class_names if name not in tested]
    if untested:
        text = f"There are no test images of {listing(untested)}, so accuracy leaves them out."
        listener(Message(text, warning=True))
    if plan.defense in WRAPPERS:
        listener(Message(f"These accuracies are without {plan.defense}; evaluate applies it."))


def export(run: str | Path = DEFAULT_RUN, *, listener: Listener = ignore) -> list[Path]:
    """Write one ONNX file for each trained task of the run folder."""
    folder = RunFolder(Path(run))
    return export_sequence(folder.checkpoints, folder.models, listener)


def remember_dataset(folder: RunFolder, dataset: str | Path) -> None:
    source = portable(dataset)
    folder.remember(dataset=source)
    if not folder.remembered().pood:
        folder.remember(pood=default_pood(source))


def read_class_order(path: Path) -> tuple[str, ...]:
    """A label list, or bare positions in the data set's classes, as PyCIL logs them."""
    text = read_text(path, "a class order")
    if re.fullmatch(r"[\[\]\d\s,;]+", text):
        return tuple(re.findall(r"\d+", text))
    return read_labels(path)


def resolve_order(order: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """The same classes in the data set's own spelling."""
    if not set(order) & set(names) and all(n.isdecimal() and int(n) < len(names) for n in order):
        return tuple(names[int(position)] for position in order)
    return tuple(names[find_class(name, names, "the data set's classes")] for name in order)


def with_resolved_order(settings: TrainSettings, names: Sequence[str]) -> TrainSettings:
    order = settings.class_order and resolve_order(settings.class_order, names)
    return settings.model_copy(update={"class_order": order})


def named_as(images: ImageSet, names: Sequence[str]) -> ImageSet:
    """The same images, with classes spelled as in `names`."""
    positions = match_classes(images.class_names, names)
    if max(positions, default=-1) < 0:
        raise InputError(f"The test images of {images.origin} are of none of the trained classes.")
    spelled = [
        names[p] if p >= 0 else n for n, p in zip(images.class_names, positions, strict=True)
    ]
    return replace(images, class_names=tuple(spelled))
