"""What a model file is, whether it can be attacked, and how it wants to be fed."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Progress, ignore
from cil_export.common.images import Geometry, Size
from saecli.common.intervals import guessing
from saecli.data.dataset import ImageSet
from saecli.evaluation.conventions import candidates, correct_under, geometries
from saecli.evaluation.matching import Outputs, missing_classes
from saecli.models.classifier import OnnxClassifier
from saecli.models.preprocessing import Preprocessing
from saecli.models.spec import ModelSpec

_PROBE_IMAGES = 16


@dataclass(frozen=True)
class Trial:
    convention: str
    preprocessing: Preprocessing
    geometry: Geometry
    accuracy: float


@dataclass(frozen=True)
class Inspection:
    model: OnnxClassifier
    refusal: str | None  # why it can't be attacked
    features: str | None
    trials: list[Trial]  # best first
    images: int
    near_chance: bool  # even the best trial


def inspect_model(
    spec: ModelSpec,
    images: ImageSet | None = None,
    *,
    limit: int,
    listener: Listener = ignore,
) -> Inspection:
    model = OnnxClassifier(spec)
    size = model.signature.size or (images.open(0).size[::-1] if images else (224, 224))
    if images is None:
        return Inspection(model, *_attackability(model, _blotches(size)), [], 0, False)

    outputs = Outputs.of(model)
    missing_classes([outputs], images)
    images = (
        images.select(outputs.truth(images) >= 0).sample(limit, seed=0).fitted_by(outputs.geometry)
    )
    pixels, truth = images.read(np.arange(len(images)), size), outputs.truth(images)
    options = candidates(model)
    if model.preprocessing not in options.values():
        options = {"as declared": model.preprocessing, **options}
    trials = []
    for done, (name, option) in enumerate(options.items(), 1):
        accuracy = correct_under(model, option, pixels, truth).mean()
        trials.append(Trial(name, option, outputs.geometry, accuracy))
        listener(Progress("Trying conventions", done, len(options)))
    best = max(trials, key=lambda trial: trial.accuracy)
    for name, geometry in geometries(images, size).items():
        fitted = images.fitted_by(geometry).read(np.arange(len(images)), size)
        accuracy = correct_under(model, best.preprocessing, fitted, truth).mean()
        trials.append(Trial(f"{best.convention}; {name}", best.preprocessing, geometry, accuracy))
        pixels = fitted if accuracy > max(trial.accuracy for trial in trials[:-1]) else pixels
    trials.sort(key=lambda trial: -trial.accuracy)

    model.preprocessing = trials[0].preprocessing
    answers = model.decide(model.outputs(pixels))
    near_chance = guessing(truth, answers, len(outputs.learned))
    attackability = _attackability(model, pixels[:_PROBE_IMAGES])
    return Inspection(model, *attackability, trials, len(truth), near_chance)


def _attackability(model: OnnxClassifier, pixels: np.ndarray) -> tuple[str | None, str | None]:
    from saecli.models.surrogate_checks import checked_surrogate

    try:
        return None, checked_surrogate(model, pixels, len(pixels)).features_name
    except InputError as error:
        return str(error), None


def _blotches(size: Size) -> np.ndarray:
    """Smooth random images, for when there are no real ones."""
    coarse = np.random.RandomState(0).randint(0, 256, (_PROBE_IMAGES, 6, 6, 3), np.uint8)
    return np.array([Image.fromarray(image).resize(size[::-1]) for image in coarse])
