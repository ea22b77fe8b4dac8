"""What a model file is, whether it can be attacked, and how it wants to be fed."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.images import Size
from saecli.common.intervals import guessing
from saecli.data.dataset import ImageSet
from saecli.evaluation.conventions import Race, Way, candidates
from saecli.evaluation.matching import Outputs, missing_classes
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelSpec

_PROBE_IMAGES = 16


@dataclass(frozen=True)
class ScoredConvention:
    convention: str
    way: Way
    accuracy: float


@dataclass(frozen=True)
class Inspection:
    model: OnnxClassifier
    refusal: str | None  # why it can't be attacked
    features: str | None
    trials: list[ScoredConvention]  # a clear winner, if there is one, and then the way in use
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
    race = Race(model, images, outputs.truth(images), size, limit)
    listener(Message(f"Trying the usual conventions on {model.path.name}."))
    winner = race.winner(tries_geometries=True)
    names = {convention: name for name, convention in candidates(model).items()}
    trials = [
        ScoredConvention(
            names.get(way.preprocessing, "as declared"),
            way,
            race.correct(way, race.everything).mean(),
        )
        for way in dict.fromkeys([winner, race.in_use])
    ]
    answers = race.answers(winner, race.everything)
    near_chance = guessing(race.truth + 1, answers + 1, len(outputs.learned))
    model.preprocessing = winner.preprocessing
    probe = race.pixels(winner.geometry, race.everything[:_PROBE_IMAGES])
    return Inspection(model, *_attackability(model, probe), trials, len(answers), near_chance)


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
