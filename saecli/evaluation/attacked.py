"""The test images under attack, whatever its kind, and under its random control."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cil_export.common.events import Progress
from cil_export.common.files import derive_seed
from saecli.common.budget import LEVELS
from saecli.evaluation.gallery import GPU_IMAGES, Edit, Gallery, Shown, chunk_length
from saecli.evaluation.releases import Releases
from saecli.models.pipeline import View
from saecli.perturbations.base import AnyPerturbation, add_levels, enlarged
from saecli.perturbations.patch import Patch
from saecli.perturbations.per_image import Enforcer, PerImageAttack
from saecli.perturbations.provenance import Breaker
from saecli.perturbations.universal import Perturbation
from saecli.threats.channel import NO_UPLOAD

EACH_IMAGE = "Attacking each image"
GROUP_STORED = "saved"


@dataclass(frozen=True)
class Attacked:
    shown: Shown
    facts: dict[str, Any]  # fields of the result
    warnings: tuple[str, ...] = ()
    breakers: tuple[int, ...] = ()  # of each image, if the attack iterates

    def broken_by(self, counted: np.ndarray, resisted: np.ndarray) -> dict[str, int]:
        """Of the images in a rate. Any others, such as the target's own, would dilute each share.

        `resisted` is what was measured on the attacked release. An attack stops once it takes an
        image for broken, so where it was mistaken, that resistance shows nothing.
        """
        if not self.breakers:
            return {}
        breakers = np.array(self.breakers, int)
        breakers[resisted & (breakers != Breaker.NONE)] = Breaker.SILENT
        return dict(Counter(Breaker(code).name.lower() for code in breakers[counted]))


@dataclass(frozen=True)
class Staging:
    """Where an attack meets the images. What it stores lasts until `files` is closed."""

    releases: Releases
    gallery: Gallery
    view: View
    files: ExitStack

    def attack(self, attack: AnyPerturbation) -> Attacked:
        if isinstance(attack, PerImageAttack):
            return self._attack_each(attack)
        largest = int(np.abs(attack.levels).max()) if isinstance(attack, Perturbation) else LEVELS
        shown = self.gallery.clean(self.view)
        if largest:
            shown = self._edited(attack.sha256, lambda _, photos: attack.apply_to_photos(photos))
        return Attacked(shown, {"largest_change": largest})

    def control(self, attack: AnyPerturbation, eps: int) -> Shown:
        """What chance does under the same constraint."""
        seed, size = self.releases.settings.seed, self.view.size
        length = chunk_length(size)
        if isinstance(attack, Patch):
            return self.attack(attack.with_random_colours(seed)).shown

        def add_noise(places: np.ndarray, photos: list[np.ndarray]) -> list[np.ndarray]:
            """Drawn afresh for each image, since one shared draw may be strong or weak."""
            if len(places) > length:  # a GPU takes several chunks at once
                parts = [slice(at, at + length) for at in range(0, len(places), length)]
                return [photo for part in parts for photo in add_noise(places[part], photos[part])]
            chunk, offset = divmod(int(places[0]), length)
            random = np.random.RandomState(derive_seed(seed, "noise", chunk) % 2**32)
            count = (offset + len(places)) * 3 * size[0] * size[1]
            bits = np.unpackbits(np.frombuffer(random.bytes(count // 8 + 1), np.uint8))[:count]
            noise = (bits.astype(np.int16) * 2 - 1).reshape(-1, *size, 3)[offset:] * eps
            return [
                add_levels(photo, enlarged(levels, photo.shape[:2]))
                for photo, levels in zip(photos, noise, strict=True)
            ]

        return self._edited(("noise", eps, seed), add_noise)

    def _edited(self, key: object, edit: Edit) -> Shown:
        read = partial(self.gallery.read, view=self.view, edit=edit)
        if self.view.upload == NO_UPLOAD:  # then the clean pixels and the edit are its whole input
            return Shown((self.gallery.clean(self.view).key, key), read)
        return self.gallery.stored(read, self.view.size, "Perturbing", self.files)

    def _attack_each(self, attack: PerImageAttack) -> Attacked:
        """It runs once, so that every release sees the same pixels."""
        releases, images, changes = self.releases, self.gallery.images, [0]
        enforcer = Enforcer(attack, releases.provider, releases.device, releases.settings.cache)

        def apply(places: np.ndarray, pixels: np.ndarray) -> np.ndarray:
            def on_work(share: float, is_stored: bool) -> None:
                done, detail = places[0] + share * len(places), GROUP_STORED if is_stored else ""
                releases.listener(Progress(EACH_IMAGE, done, len(images), detail))

            attacked = enforcer.apply(pixels, images.select(places), on_work)
            changes.append(int(np.abs(attacked.astype(np.int16) - pixels).max()))
            return attacked

        def edit(places: np.ndarray, photos: list[np.ndarray]) -> list[np.ndarray]:
            return attack.apply_to_photos(photos, partial(apply, places))

        read = partial(self.gallery.read, view=self.view, edit=edit)
        at_least = GPU_IMAGES if releases.has_gpu else 1
        shown = self.gallery.stored(read, self.view.size, EACH_IMAGE, self.files, at_least)
        facts = {
            "largest_change": max(changes),
            "per_image": attack.is_per_image,
            "has_gradients": enforcer.has_gradients,
        }
        if enforcer.largest_proposed <= attack.eps:
            return Attacked(shown, facts, (), tuple(enforcer.breakers))
        overspent = (
            f"{attack.name} changes pixels by up to {enforcer.largest_proposed} levels, so its "
            f"images were cut back to ε = {attack.eps}. It must give whole images in [0,1], not δ "
            "alone."
        )
        return Attacked(shown, facts, (overspent,), tuple(enforcer.breakers))
