"""The first release of an attacker who has none: a public backbone, taught the team's classes."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress
from cil_export.common.files import in_turn
from cil_export.common.keys import key_of
from cil_export.common.settings import DeviceChoice
from cil_export.export import export_sequence
from cil_export.settings import TrainSettings
from cil_export.training import train_sequence
from saecli.attacks.attacker import attacked_size
from saecli.attacks.targets import learned_classes
from saecli.common.names import NameIndex, listing, match_classes
from saecli.data.copies import apart_from
from saecli.data.dataset import ImageSet, ranks
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import GEOMETRY_FIELDS, ModelIO, ModelSpec

FILE = "stand-in.onnx"
TRAINING_IMAGES, MOST_INFORMED_IMAGES = 10, 100  # of each class


def stand_in(
    backbone: str,
    models: Sequence[ModelSpec],
    images: ImageSet,
    per_class: int,
    scored: ImageSet,
    folder: Path,
    device: DeviceChoice,
    listener: Listener,
) -> tuple[ModelSpec, ImageSet]:
    """With the few of `images` that it learned. It takes photos as the newest release does."""
    newest, names = OnnxClassifier(models[-1]), _every_class(models)
    side, geometry = max(attacked_size(newest)), newest.io.geometry
    labels = np.array([*match_classes(images.class_names, names), -1])[images.labels]
    images = replace(images, labels=labels, class_names=names).fitted_by(geometry)
    images = images.select((labels >= 0) & (ranks(images) < 2 * per_class))  # some may be scored
    images = apart_from(images, scored, (side, side))
    images = images.select(ranks(images) < per_class)
    absent = [names[label] for label in np.setdiff1d(range(len(names)), images.labels)]
    if absent:
        raise InputError(
            f"The stand-in must learn every class, and {images.origin} has no image of "
            f"{listing(absent)} beside the test images. Add some."
        )
    settings = TrainSettings(
        method="simplecil", backbone=backbone, image_size=side, tasks=1, class_order=names
    )
    path = folder / key_of(settings, images.fingerprint, geometry)[:16] / FILE
    source = f"the public backbone {backbone} and {len(images):,} images of your classes"
    with in_turn(path):
        if not path.exists():
            listener(Message(f"Making the attacker's stand-in from {source}."))
            pixels = images.read(np.arange(len(images)), (side, side))
            _make(
                ImageSet.from_arrays(pixels, images.labels, names), settings, path, device, listener
            )
    io = ModelIO(**newest.io.model_dump(include=GEOMETRY_FIELDS), problem_type="single-label")
    return ModelSpec(path, io=io, stands_in=source), images


def _every_class(models: Sequence[ModelSpec]) -> tuple[str, ...]:
    """Of any release, or one that has dropped or renamed a class would go unjudged on it."""
    names: list[str] = []
    for spec in reversed(models):
        known = NameIndex(names)
        names += [name for name in learned_classes(spec) if known.position(name) is None]
    return tuple(names)


def _make(
    images: ImageSet, settings: TrainSettings, path: Path, device: DeviceChoice, listener: Listener
) -> None:
    def show_progress(event: Progress | Message) -> None:
        if isinstance(event, Progress):  # the messages would give its accuracy on its own images
            listener(event)

    work = path.with_name("checkpoints")
    train_sequence(images, images, work, settings, device=device, listener=show_progress)
    (exported,) = export_sequence(work, work)
    exported.replace(path)
    shutil.rmtree(work)
