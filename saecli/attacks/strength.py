"""Whether an attack worked on the one model that it saw. A weak δ reads as a robust model."""

import numpy as np

from saecli.attacks.first_model import FirstModel
from saecli.attacks.settings import AttackSettings
from saecli.models.defenses import defended
from saecli.perturbations.per_image import AnyPerturbation


def pood_success(
    first: FirstModel, found: AnyPerturbation, settings: AttackSettings, target: int
) -> float:
    """The share of POOD images, filtered out or not, that `found` sends to the target on f_1."""
    pool, model = first.pool, first.classifier

    def predict(pixels: np.ndarray) -> np.ndarray:
        return model.decide(model.outputs(pixels))

    pixels = found.apply(pool.images.read(pool.some(), pool.size))
    return float(np.mean(defended(predict, pixels, settings.defense, 1, seed=0) == target))
