"""What the threat model lets an attack have, prepared once for any number of targets."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import choose_device, default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from cil_export.common.files import digest
from cil_export.common.pixels import to_images
from cil_export.common.settings import DeviceChoice
from saecli.attacks.filtering import GUIDES, guide_images
from saecli.attacks.overlap import without_overlap
from saecli.attacks.pool import Pool
from saecli.attacks.semantics import Directions, Semantics, check_clip, read_semantics
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet, spread
from saecli.data.names import NameIndex, find_class, short_name
from saecli.encoders.open_clip_encoder import Clip
from saecli.models.adaptation import through_defense
from saecli.models.classifier import OnnxClassifier
from saecli.models.defenses import WRAPPERS
from saecli.models.spec import ModelSpec
from saecli.models.surrogate import Answer, Surrogate
from saecli.models.surrogate_checks import checked_surrogate

CHECK_IMAGES = 16
SPREAD_IMAGES = 256
MASKED_LOGIT = -5000  # masks are −∞, or a number such as −1e4 or −1e9


class Materials:
    """Each costly part is made on first use, so an attack only pays for what it needs."""

    def __init__(
        self,
        first_model: ModelSpec,
        pood: ImageSet,
        settings: AttackSettings,
        future_labels: Sequence[str],
        guides: ImageSet | None,
        device: DeviceChoice,
        listener: Listener,
    ) -> None:
        self.device, self.pood, self.listener = choose_device(device), pood, listener
        self.settings, self.given_guides = settings, guides
        self.preset = settings.preset or default_preset(self.device)
        self.recipe = settings.traits.recipes[self.preset]
        self.batch_size = settings.batch_size or self.recipe.batch_size
        self.micro_batch = min(settings.micro_batch, self.batch_size)
        self.model = model = OnnxClassifier(first_model)
        if model.signature.size is None:
            raise InputError(f"{model.path} takes images of any size. Give δ's with --size.")
        self.size, known = model.signature.size, NameIndex(model.names())
        later = dict.fromkeys(name for name in future_labels if not known.candidates(name))
        self.labels = [*model.names(), *later]
        self.dropped_classes: list[str] = []
        self.clip_zero_shot: float | None = None
        self._warn_of_blind_spots()

    def output_of(self, name: str) -> int:
        target, learned = find_class(name, self.labels), self.model.learned()
        if target not in learned:
            raise InputError(
                f"{self.model.path} hasn't learned {name!r}. The target must be one of its "
                f"classes: {', '.join(short_name(self.labels[output]) for output in learned[:20])}."
            )
        return target

    @cached_property
    def pool(self) -> Pool:
        settings = self.settings
        usable, self.dropped_classes = without_overlap(
            self.pood, self.labels, settings, self.listener
        )
        usable = usable.sample(settings.pood_images or self.recipe.pood_images, seed=0)
        return Pool(usable, self.size, self.device)

    @cached_property
    def probe(self) -> np.ndarray:
        """A few uint8 POOD images, to check rebuilt and exported networks on."""
        sample = self.pool.images.sample(CHECK_IMAGES, seed=0)
        return sample.read(np.arange(len(sample)), self.size)

    @cached_property
    def surrogate(self) -> Surrogate:
        middle = self.settings.method == "aim"
        surrogate = checked_surrogate(self.model, self.probe, self.micro_batch, middle)
        surrogate.move_to(self.device, self.settings.compile)
        return surrogate

    def load_networks(self) -> list[Callable[[Tensor], Tensor]]:
        """Those of f_1 and CLIP that the attack uses."""
        networks = [self.clip.embed_images] if self.settings.uses_clip else []
        surrogate = self.surrogate if self.settings.reads_model else None
        return [*networks, *([lambda images: surrogate(images).logits] if surrogate else [])]

    @cached_property
    def learned(self) -> list[int]:
        """f_1's learned outputs, less any that its own graph masks."""
        logits = self.surrogate(to_images(torch.from_numpy(self.probe)).to(self.device)).logits
        is_masked = (logits < MASKED_LOGIT).all(0).tolist()
        return [output for output in self.model.learned().tolist() if not is_masked[output]]

    @cached_property
    def learned_on_device(self) -> Tensor:
        return torch.tensor(self.learned, device=self.device)

    def column_of(self, target: int) -> int:
        """Among the logits that `answer` gives."""
        if target not in self.learned:
            raise InputError(
                f"{self.model.path} masks {self.labels[target]!r}, so it hasn't learned it. "
                "Say which classes it has with `learned` in a sequence file."
            )
        return self.learned.index(target)

    def answer(self, images: Tensor) -> Answer:
        """f_1's, from behind the defense. The logits are those of its learned classes alone."""
        answer = self.surrogate(through_defense(images, self.settings.defense))
        return answer._replace(logits=answer.logits[:, self.learned_on_device])

    @cached_property
    def logit_spread(self) -> float:
        """How far f_1's logits typically move from one POOD image to another."""
        sample = spread(np.arange(len(self.pool)), SPREAD_IMAGES)
        parts = np.split(sample, range(self.micro_batch, len(sample), self.micro_batch))
        logits = torch.cat([self.surrogate(self.pool.take(part)).logits for part in parts])
        leads = logits[:, self.learned] - logits[:, self.learned].mean(1, keepdim=True)
        if not (found := leads.var(0, correction=0).mean().sqrt().item()) > 0:
            raise InputError(
                f"{self.model.path} gives every POOD image the same scores. Give more images as "
                "--pood, and check its preprocessing with saecli inspect."
            )
        return found

    @cached_property
    def clip(self) -> Clip:
        settings = self.settings
        all_prompts = self.preset == "paper"
        clip = Clip(settings.clip, all_prompts, settings.clip_size, settings.compile).to(
            self.device
        )
        self.clip_zero_shot = check_clip(
            clip, self.pool, settings.trust_clip, self.micro_batch, self.listener
        )
        return clip

    @cached_property
    def semantics(self) -> Semantics:
        return read_semantics(self.clip, self.pool, self.labels, self.micro_batch, self.listener)

    @cached_property
    def directions(self) -> Directions:
        return Directions(self.clip, self.semantics)

    def out_of_distribution(self) -> np.ndarray:
        """A mask of the pool, without the images that CLIP takes for one of the labels."""
        if not self.settings.uses_clip:
            return np.ones(len(self.pool), bool)
        if self.semantics.in_distribution.all():
            raise InputError(
                "CLIP takes every POOD image for one of the labels. Use another --pood."
            )
        return ~self.semantics.in_distribution

    @cached_property
    def guides_digest(self) -> str:
        images = self.given_guides
        assert images is not None
        return digest(Pool(images, self.size, self.device).digest, images.labels.tolist())

    def guides(self, target: int) -> Tensor:
        """The user's pictures of the target, or else the likest POOD images. Best first."""
        images = self.given_guides
        if images is None:
            return guide_images(self.surrogate, self.pool, target, None, self.listener)
        if images.class_names:
            where = f"the classes of {images.origin}"
            wanted = find_class(self.labels[target], images.class_names, where)
            images = images.select(images.labels == wanted)
        if not len(images):
            raise InputError(f"{images.origin} has no image of {self.labels[target]!r}.")
        some = images.select(spread(np.arange(len(images)), GUIDES))
        pictures = Pool(some, self.size, self.device).take(np.arange(len(some)))
        scores = self.surrogate(pictures).logits.log_softmax(1)[:, target]
        return pictures[scores.argsort(descending=True, stable=True)]

    def _warn_of_blind_spots(self) -> None:
        model, settings = self.model, self.settings
        if model.metadata is None and not model.spec.feeding.declares_preprocessing:
            text = (
                f"No preprocessing is declared for {model.path.name}, so it gets "
                f"{model.preprocessing.flags()}. saecli inspect --dataset checks that."
            )
            self.listener(Message(text))
        defense = model.metadata and model.metadata.defense
        can_adapt = "defense" in settings.traits.options
        if can_adapt and defense in WRAPPERS and defense != settings.defense:
            text = f"The model is defended by {defense}. Give --defense {defense} to adapt to it."
            self.listener(Message(text, warning=True))
