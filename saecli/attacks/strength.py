"""Whether an attack worked on the one model that it saw. A weak δ reads as a robust model."""

import numpy as np

from cil_export.common.events import Listener, Message
from saecli.attacks.first_model import FirstModel
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import spread
from saecli.models.defenses import defended
from saecli.perturbations.per_image import AnyPerturbation
from saecli.perturbations.provenance import WEAK_SUCCESS

CHECK_IMAGES = 256


def pood_success(
    first: FirstModel,
    found: AnyPerturbation,
    settings: AttackSettings,
    target: int,
    listener: Listener,
) -> float:
    """The share of POOD images, filtered out or not, that `found` sends to the target on f_1."""
    pool, model = first.pool, first.classifier

    def predict(pixels: np.ndarray) -> np.ndarray:
        return model.decide(model.outputs(pixels))

    pixels = found.apply(pool.images.read(spread(np.arange(len(pool)), CHECK_IMAGES), pool.size))
    share = float(np.mean(defended(predict, pixels, settings.defense, 1, seed=0) == target))
    if share < WEAK_SUCCESS:
        text = (
            f"δ fools this model on only {share:.0%} of the POOD images. Before reading that as "
            f"robustness, try {settings.traits.stronger}."
        )
        listener(Message(text, warning=True))
    return share
