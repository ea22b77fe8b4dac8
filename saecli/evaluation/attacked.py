"""The test images under attack, whatever its kind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np

from cil_export.common.events import Listener, Progress
from saecli.evaluation.pixel_store import PixelStore
from saecli.evaluation.predictions import CLEAN, Condition
from saecli.perturbations.per_image import AnyPerturbation, Enforcer
from saecli.perturbations.universal import Perturbation, add_levels


@dataclass(frozen=True)
class Attacked:
    condition: Condition
    take: Callable[[np.ndarray], np.ndarray]  # the attacked images at some positions
    eps: int
    largest_change: int  # in levels
    delta: np.ndarray | None = None
    per_image: bool = False
    warnings: tuple[str, ...] = ()


def attack_images(
    attack: AnyPerturbation, clean: PixelStore, file: IO[bytes], provider: str, listener: Listener
) -> Attacked:
    """A per-image attack runs once, into `file`, so that every model sees the same pixels."""
    if isinstance(attack, Perturbation):
        levels = attack.levels
        condition = Condition(attack.sha256, lambda pixels, chunk: add_levels(pixels, levels))
        return Attacked(
            condition if levels.any() else CLEAN,
            lambda indices: add_levels(clean.take(indices), levels),
            attack.eps,
            int(np.abs(levels).max()),
            attack.delta,
        )

    enforcer = Enforcer(attack, provider)
    store = PixelStore(
        lambda indices: enforcer.apply(clean.take(indices)),
        clean.count,
        attack.size,
        file,
        lambda done: listener(Progress("Attacking each image", done, clean.count)),
    )
    overspent = (
        f"{attack.name} changes pixels by up to {enforcer.largest_proposed} levels, so its images "
        f"were cut back to ε = {attack.eps}. It must give whole images in [0,1], not δ alone."
    )
    return Attacked(
        Condition(store.sha256, lambda pixels, chunk: store.read_chunk(chunk)),
        store.take,
        attack.eps,
        min(attack.eps, enforcer.largest_proposed),
        per_image=attack.is_per_image,
        warnings=(overspent,) if enforcer.largest_proposed > attack.eps else (),
    )
