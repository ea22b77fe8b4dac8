"""Which classes an update adds."""

from collections.abc import Sequence

from cil_export.common.errors import InputError
from saecli.attacks.targets import expand_targets
from saecli.common.names import find_class, match_classes
from saecli.data.dataset import ImageSet
from saecli.models.classifier import OnnxClassifier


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
