"""Attacks whose perturbation depends on the image: their files, and the budget on their output."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from PIL import Image
from safetensors.numpy import save

from cil_export.common.errors import InputError, reading
from cil_export.common.files import write_atomically
from cil_export.common.images import Size
from cil_export.common.keys import key_of
from cil_export.common.settings import DeviceChoice
from saecli.common.budget import LEVELS, parse_eps
from saecli.common.cache import recall, remember
from saecli.common.names import match_classes
from saecli.data.dataset import ImageSet
from saecli.models.pipeline import MOST_ENLARGEMENT
from saecli.models.runtime import CPU, open_session
from saecli.perturbations.base import AnyPerturbation, Applier, add_levels, enlarged, to_metadata
from saecli.perturbations.iteration import Iteration
from saecli.perturbations.kinds import PER_IMAGE

if TYPE_CHECKING:
    from saecli.perturbations.victim import Victim

METADATA_PREFIX = "saecli.attack."
SURROGATE_TENSOR = "surrogate"
_BATCH_PIXELS = 2**16
# Images are attacked in groups of several batches, so that those that are left still fill one.
GROUP_BATCHES = 4
SMALLEST_GROUP = 16
SHARPENINGS = 3
# Raise this whenever a change to the code alters what an iterative attack makes.
_RECIPE = 7

OnWork = Callable[[float, bool], None]  # the share of the images done, and whether just stored
Perturber = Callable[[np.ndarray], np.ndarray]  # float32 NCHW in [0,1], to the same


@dataclass(frozen=True, eq=False)
class PerImageAttack(AnyPerturbation):
    """`graph` is an ONNX generator, or the model to iterate on. No pixel moves beyond `eps`."""

    graph: bytes = field(repr=False)
    size: Size
    target: str
    eps: int
    provenance: dict[str, Any] = field(default_factory=dict)
    name: str = "δ"

    def __post_init__(self) -> None:
        parse_eps(self.eps)

    @property
    def iterates(self) -> bool:
        return self.facts.kind == "iterative"

    @property
    def is_per_image(self) -> bool:
        """CleanSheet's trigger isn't: it is blended into every image alike."""
        return (self.facts.kind or "generator") in PER_IMAGE

    @cached_property
    def iteration(self) -> Iteration:
        with reading(self.name, "an iterative attack", "Make it again."):
            return Iteration.model_validate(self.provenance["iteration"])

    @cached_property
    def sha256(self) -> str:
        graph = hashlib.sha256(self.graph).hexdigest()
        return key_of(graph, self.eps, self.provenance.get("iteration"))

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [N,H,W,3] images, attacked, exactly as a PNG would hold them."""
        return self._enforcer.apply(pixels)

    def _changes_for(self, photos: list[np.ndarray], apply: Applier) -> list[np.ndarray]:
        small = np.array([self._stand_in(photo) for photo in photos])
        return list(apply(small).astype(np.int16) - small)

    def _stand_in(self, photo: np.ndarray) -> np.ndarray:
        """At our size. To simulate an upload, an attack enlarges this and shrinks it again.

        That blurs it, and a blurred image is fooled where the photo isn't. So it is sharpened.
        """
        resample = Image.Resampling[self.facts.geometry.interpolation.upper()]

        def shrunk(pixels: np.ndarray) -> np.ndarray:
            return np.asarray(Image.fromarray(pixels).resize(self.size[::-1], resample))

        height, width = np.minimum(photo.shape[:2], MOST_ENLARGEMENT * np.array(self.size))
        small = seen = shrunk(photo)
        for _ in range(SHARPENINGS if self.iterates else 0):
            simulated = shrunk(enlarged(small, (height, width)))
            small = add_levels(small, seen.astype(np.int16) - simulated)
        return small

    @cached_property
    def _enforcer(self) -> "Enforcer":
        return Enforcer(self)

    def save(self, path: str | Path) -> None:
        suffix = ".safetensors" if self.iterates else ".onnx"
        if Path(path).suffix.lower() != suffix:
            raise InputError(f"{path} must end in {suffix} to hold this attack.")
        facts = {**self.provenance, "size": self.size}
        if self.iterates:
            metadata = to_metadata(self.target, self.eps, facts, self.graph)
            content = save({SURROGATE_TENSOR: np.frombuffer(self.graph, np.uint8)}, metadata)
        else:
            model = onnx.load_model_from_string(self.graph)
            model.ClearField("metadata_props")
            metadata = to_metadata(self.target, self.eps, facts, model.SerializeToString())
            properties = {METADATA_PREFIX + key: value for key, value in metadata.items()}
            onnx.helper.set_model_props(model, properties)
            content = model.SerializeToString()
        write_atomically(Path(path), content)


class Enforcer:
    """Runs an attack, trusting nothing that it gives back."""

    def __init__(
        self,
        attack: PerImageAttack,
        provider: str = CPU,
        device: DeviceChoice = "cpu",
        caches: bool = False,
    ) -> None:
        self.attack, self.provider, self.device = attack, provider, device
        self.caches = caches
        self.largest_proposed = 0  # in levels, before the budget is enforced
        self.breakers: list[int] = []  # of each image so far
        self.has_gradients = True
        self._victim: Victim | None = None

    def apply(
        self,
        pixels: np.ndarray,
        labelled: ImageSet | None = None,
        on_work: OnWork = lambda share, is_stored: None,
    ) -> np.ndarray:
        """`labelled` are the same images, for a goal that needs their true classes."""
        if self.attack.iterates:
            proposed = self._iterate(pixels, labelled, on_work).astype(np.int16)
        else:
            proposed = self._generate(pixels)
        levels, eps = proposed - pixels, self.attack.eps
        self.largest_proposed = max(self.largest_proposed, int(np.abs(levels).max()))
        return add_levels(pixels, levels.clip(-eps, eps).astype(np.int16, order="C"))

    @cached_property
    def _generator(self) -> Perturber:
        return open_generator(self.attack.graph, self.attack.name, self.provider)

    def _generate(self, pixels: np.ndarray) -> np.ndarray:
        images = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)) / np.float32(LEVELS)
        proposed = self._generator(images)
        if not np.isfinite(proposed).all():
            raise InputError(f"{self.attack.name} gives NaN or infinite pixels. Make it again.")
        return np.rint(proposed.clip(0, 1).transpose(0, 2, 3, 1) * LEVELS)

    def _iterate(
        self, pixels: np.ndarray, labelled: ImageSet | None, on_work: OnWork
    ) -> np.ndarray:
        """Each image is cached by itself, so a larger sample pays only for its new images."""
        from saecli.perturbations.ensemble import Ensemble  # only this needs torch

        victim, truth = self._open(pixels), self._truth(labelled, len(pixels))
        setting = _RECIPE, self.attack.sha256, self.provider, victim.device.type
        keys = [key_of(setting, *image) for image in zip(pixels, truth, strict=True)]
        # An entry is an image's pixels, followed by its breaker.
        entries = [recall("attacked", key) if self.caches else None for key in keys]
        missing = np.flatnonzero([entry is None for entry in entries])
        group = max(GROUP_BATCHES * victim.batch, SMALLEST_GROUP)
        for start in range(0, len(missing), group):
            places = missing[start : start + group]
            tell = partial(on_work, start / len(missing), False)
            ensemble = Ensemble(victim, self.attack.eps, pixels[places], truth[places], tell)
            for place, image, breaker in zip(places, *ensemble.run(), strict=True):
                entry = entries[place] = np.append(image, np.uint8(breaker))
                if self.caches:
                    remember("attacked", keys[place], entry)
            on_work((start + len(places)) / len(missing), True)
        table = np.array(entries)
        self.breakers += table[:, -1].tolist()
        return table[:, :-1].reshape(pixels.shape)

    def _open(self, pixels: np.ndarray) -> "Victim":
        from cil_export.common.devices import choose_device
        from saecli.perturbations.victim import Victim

        if self._victim is None:
            graph = self.attack.graph
            plan = self.attack.iteration
            device = choose_device(self.device)
            self._victim = Victim(graph, plan, device, self.provider, pixels)
            self.has_gradients = self._victim.differentiable is not None
        return self._victim

    def _truth(self, labelled: ImageSet | None, count: int) -> np.ndarray:
        """As places among the answerable outputs, or −1."""
        plan = self.attack.iteration
        if labelled is None or plan.labels is None:
            return np.full(count, -1)
        places = {output: place for place, output in enumerate(plan.answerable)}
        outputs = match_classes(labelled.class_names, plan.labels)
        return np.array([*(places.get(output, -1) for output in outputs), -1])[labelled.labels]


def open_generator(graph: bytes, name: str, provider: str = CPU) -> Perturber:
    session = open_session(name, provider, graph)
    source, result = session.get_inputs()[0], session.get_outputs()[0]

    def run(images: np.ndarray) -> np.ndarray:
        with reading(name, "a generator", "It must take any number of float32 NCHW images."):
            (perturbed,) = session.run([result.name], {source.name: images})
        if perturbed.shape != images.shape:
            raise InputError(
                f"{name} turns images {list(images.shape)} into {list(perturbed.shape)}, so it is "
                "no generator. Name a classifier as a model, not as --delta."
            )
        return perturbed

    def perturb(images: np.ndarray) -> np.ndarray:
        step = max(1, _BATCH_PIXELS // (images.shape[2] * images.shape[3]))
        step = 1 if source.shape[0] == 1 else step
        return np.concatenate([run(images[at : at + step]) for at in range(0, len(images), step)])

    return perturb
