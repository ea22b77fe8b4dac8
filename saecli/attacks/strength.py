"""Whether an attack worked on the one model that it saw. A weak δ reads as a robust model."""

import numpy as np

from cil_export.common.events import Listener, Message
from saecli.attacks.materials import Materials
from saecli.attacks.settings import WEAK_SUCCESS, AttackSettings, stronger
from saecli.data.dataset import spread
from saecli.models.defenses import defended
from saecli.perturbations.per_image import AnyPerturbation

CHECK_IMAGES = 256
# Beyond this many outputs, the sigmoid BCE spends itself on pushing the other classes down.
MANY_CLASSES = 20


def warn_of_many_classes(classes: int, settings: AttackSettings, listener: Listener) -> None:
    uses_sigmoid = settings.method == "sae" and settings.bce == "sigmoid"
    if classes > MANY_CLASSES and uses_sigmoid and settings.surrogate_weight:
        text = f"With {classes} outputs, the sigmoid BCE is often weak. Try --bce softmax too."
        listener(Message(text, warning=True))


def pood_success(
    materials: Materials, found: AnyPerturbation, settings: AttackSettings, target: int
) -> float:
    """The share of POOD images, filtered out or not, that `found` sends to the target on f_1."""
    pool, model = materials.pool, materials.model

    def predict(pixels: np.ndarray) -> np.ndarray:
        return model.decide(model.outputs(pixels))

    pixels = found.apply(pool.images.read(spread(np.arange(len(pool)), CHECK_IMAGES), pool.size))
    share = float(np.mean(defended(predict, pixels, settings.defense, 1, seed=0) == target))
    if share < WEAK_SUCCESS:
        text = (
            f"δ fools this model on only {share:.0%} of the POOD images. Before reading that as "
            f"robustness, try {stronger(settings.method)}."
        )
        materials.listener(Message(text, warning=True))
    return share
