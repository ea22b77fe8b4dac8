"""From settings and data to a plan: which classes arrive in which task, and on what network."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cil_export.catalogue import METHODS, plug_in_source
from cil_export.common.errors import InputError
from cil_export.common.images import THUMBNAIL_SIDE, LabelledImages
from cil_export.common.settings import Preset
from cil_export.networks.backbones import published_config
from cil_export.plan import REVISION, TIMM, BackboneName, Plan
from cil_export.settings import SplitSettings, TrainSettings

_FINGERPRINT_IMAGES = 256
_RESOLVED = ("options", "preset", "backbone", "image_size")
DEFAULT_TASKS = 10


def make_plan(settings: TrainSettings, train: LabelledImages, default_preset: Preset) -> Plan:
    names = order_classes(train.class_names, settings)
    present = {train.class_names[label] for label in np.unique(train.labels) if label >= 0}
    empty = [name for name in names if name not in present]
    if empty:
        raise InputError(
            f"No training images for {', '.join(empty[:10])}. "
            "Add some, or list the other classes in --class-order."
        )
    if METHODS[settings.method].keeps_memory and settings.memory_size < len(names):
        raise InputError(
            f"--memory-size {settings.memory_size} can't hold one image of each of "
            f"{len(names)} classes. Raise it."
        )
    size = settings.image_size or _usual_size(train, _sample(train)[::16], settings.backbone)
    if settings.backbone in ("resnet18", "resnet50") and size <= 32:
        raise InputError(f"{settings.backbone} needs an --image-size above 32. Or use resnet32.")
    sizes = task_sizes(len(names), settings)
    return Plan(
        **settings.model_dump(exclude={*SplitSettings.model_fields, *_RESOLVED}),
        options=settings.options_in_force(),
        source=plug_in_source(settings.method),
        revision=REVISION,
        preset=settings.preset or default_preset,
        backbone=settings.backbone or ("resnet32" if size <= THUMBNAIL_SIDE else "resnet50"),
        image_size=size,
        class_names=names,
        task_sizes=sizes,
        wide_stem=_has_equal_tasks(settings, sizes),
        data=data_digest(train, train.fingerprint),
    )


def data_digest(train: LabelledImages, fingerprint: str) -> str:
    pixels = train.read(_sample(train), (16, 16))
    return hashlib.sha256(fingerprint.encode() + pixels.tobytes()).hexdigest()


def _sample(train: LabelledImages) -> np.ndarray:
    return np.linspace(0, len(train.labels) - 1, _FINGERPRINT_IMAGES).astype(int)


def _has_equal_tasks(settings: TrainSettings, sizes: tuple[int, ...]) -> bool:
    """Otherwise PyCIL gives its large ResNets a 3×3 stem."""
    increment = settings.increment or (sizes[1] if settings.tasks and sizes[1:] else None)
    return increment is None or settings.initial_classes in (None, increment)


def _usual_size(train: LabelledImages, sample: np.ndarray, backbone: BackboneName | None) -> int:
    if backbone and backbone.startswith(TIMM):
        return published_config(backbone)["input_size"][-1]
    if backbone is not None:
        return 224 if backbone in ("resnet18", "resnet50") else 32
    side = np.median([min(train.open(index).size) for index in sample])
    return 32 if side <= THUMBNAIL_SIDE else 224


def order_classes(names: Sequence[str], settings: SplitSettings) -> tuple[str, ...]:
    if settings.class_order is None:
        # PyCIL's order comes from NumPy's legacy generator.
        permutation = np.random.RandomState(settings.order_seed).permutation(len(names))
        return tuple(names[index] for index in permutation)
    unknown = set(settings.class_order) - set(names)
    if unknown:
        raise InputError(f"The class order names classes that the data lacks: {sorted(unknown)}.")
    if len(set(settings.class_order)) < len(settings.class_order):
        raise InputError("The class order names a class twice.")
    return settings.class_order


def task_sizes(classes: int, settings: SplitSettings) -> tuple[int, ...]:
    """With an increment, a last task takes the remainder; with a count, the first ones do."""
    initial, increment, tasks = settings.initial_classes, settings.increment, settings.tasks
    if increment is None and initial is not None and tasks is None:
        increment = initial
    if increment is not None:
        first = initial or increment
        sizes = [first, *(min(increment, classes - n) for n in range(first, classes, increment))]
    else:
        sizes = [initial] if initial else []
        rest, count = classes - sum(sizes), (tasks or DEFAULT_TASKS) - len(sizes)
        sizes += [rest // count + (index < rest % count) for index in range(count)]
    if sizes[0] < 2 or min(sizes) < 1 or sum(sizes) != classes or tasks not in (None, len(sizes)):
        raise InputError(
            f"{classes} classes don't split that way: the first task needs two classes and every "
            "other task one. Change --tasks, --initial-classes or --increment."
        )
    return tuple(sizes)
