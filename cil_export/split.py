"""Which classes arrive in which task."""

from collections.abc import Sequence

import numpy as np

from cil_export.common.errors import InputError
from cil_export.settings import SplitSettings

DEFAULT_TASKS = 10


def order_classes(names: Sequence[str], settings: SplitSettings) -> tuple[str, ...]:
    if settings.class_order is None:
        # PyCIL's order comes from NumPy's legacy generator.
        permutation = np.random.RandomState(settings.order_seed).permutation(len(names))
        return tuple(names[index] for index in permutation)
    if unknown := set(settings.class_order) - set(names):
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
