"""What the threat model lets an attacker have. Each part is made on first use, and then kept."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from cil_export.common.devices import choose_device, default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.images import Size, is_photo
from cil_export.common.keys import key_of
from cil_export.common.settings import DeviceChoice, Preset
from saecli.attacks.declaration import Recipe
from saecli.attacks.encoder_share import encoder_sampling
from saecli.attacks.first_model import FirstModel
from saecli.attacks.forms import form_of
from saecli.attacks.guides import given_guides, guide_images
from saecli.attacks.learner import Sampling
from saecli.attacks.objective import WHOLE_GOAL, Focus, Objective
from saecli.attacks.overlap import without_overlap
from saecli.attacks.passes import Network
from saecli.attacks.pool import Pool
from saecli.attacks.rivals import by_promise
from saecli.attacks.semantics import Semantics, read_semantics
from saecli.attacks.settings import AttackSettings
from saecli.attacks.zero_shot import require_sight, zero_shot
from saecli.common.names import NameIndex, find_class, listing, match_classes, short_name
from saecli.data.dataset import ImageSet
from saecli.encoders.encoder import Encoder
from saecli.encoders.loading import load_encoder
from saecli.models.classifier import OnnxClassifier
from saecli.models.pipeline import Pipeline, defense_of, typical_sizes
from saecli.models.spec import ModelSpec
from saecli.models.surrogate import Surrogate
from saecli.models.surrogate_checks import checked_surrogate
from saecli.threats.channel import Channel
from saecli.threats.goals import Goal
from saecli.threats.threat import Knowledge, Threat

Part = TypeVar("Part")


class Attacker:
    """Serves any number of attacks on one model, whatever their threats and settings."""

    def __init__(
        self,
        spec: ModelSpec,
        pood: ImageSet,
        future_labels: Sequence[str] = (),
        guides: ImageSet | None = None,
        device: DeviceChoice = "auto",
        listener: Listener = ignore,
        is_informed: bool = False,
    ) -> None:
        """`is_informed` says that `pood` may show the task's own classes."""
        self.device, self.listener = choose_device(device, listener), listener
        self.pood, self.guides, self.is_informed = pood, guides, is_informed
        self.classifier = classifier = OnnxClassifier(spec)
        self.size, known = attacked_size(classifier), NameIndex(classifier.names())
        later = dict.fromkeys(name for name in future_labels if not known.candidates(name))
        self.labels = [*classifier.names(), *later]
        self.scored: set[bytes] = set()  # the `image_hashes` of test images, never to train on
        self.photo_size: Size | None = None  # of a typical upload; by default, as its own images
        self.dropped_classes: list[str] = []
        self.zero_shot: dict[str, float] = {}
        self.parts: dict[tuple[object, ...], Any] = {}

    def outputs_of(self, goal: Goal) -> list[int]:
        """Those of the goal's classes that the model has learned."""
        learned = self.classifier.learned()
        outputs = [find_class(name, self.labels) for name in goal.classes]
        known = [output for output in outputs if output in learned]
        if outputs and not known:
            raise InputError(
                f"{self.classifier.path} hasn't learned {goal.name!r}. It must be one of its "
                f"classes: {', '.join(short_name(self.labels[output]) for output in learned[:20])}."
            )
        return known

    def threat(self, goal: Goal, settings: AttackSettings) -> Threat:
        """The one that `saecli attack` is asked for, with its classes spelled as in the labels."""
        goal = goal.respelled(
            lambda names: (self.labels[find_class(n, self.labels)] for n in names)
        )
        can_adapt = "defense" in settings.traits.options and settings.surrogate_weight
        defense = defense_of(self.classifier, settings.defense) if can_adapt else None
        return Threat(
            knowledge=Knowledge(release=settings.knowledge.release, is_informed=self.is_informed),
            goal=goal,
            constraint=settings.constraint,
            channel=Channel(upload=settings.upload, defense=defense),
        )

    def preset(self, settings: AttackSettings) -> Preset:
        return settings.preset or default_preset(self.device)

    def recipe(self, settings: AttackSettings) -> Recipe:
        return settings.traits.recipe(self.preset(settings), is_photo(self.size))

    def batch_size(self, settings: AttackSettings) -> int:
        return settings.batch_size or self.recipe(settings).batch_size

    def micro_batch(self, settings: AttackSettings) -> int:
        return min(settings.micro_batch, self.batch_size(settings))

    def resources(
        self, threat: Threat, settings: AttackSettings, focus: Focus = WHOLE_GOAL
    ) -> dict[str, Any]:
        """Those that the attack's signature asks for, and no others."""
        outputs, pool = self.outputs_of(threat.goal), self.pool(threat.goal, settings)
        uses_clip = settings.uses_clip
        offered: dict[str, Callable[[], object]] = {
            "settings": lambda: settings,
            "threat": lambda: threat,
            "target": lambda: outputs[0],
            "outputs": lambda: outputs,
            "objective": lambda: self.objective(threat, settings, focus),
            "pool": lambda: pool,
            "model": lambda: self.model(threat, settings),
            "pipeline": lambda: self.pipeline(threat.channel),
            "guides": lambda: self._guides(self.model(threat, settings), outputs[0]),
            "encoder": lambda: self.encoder(pool, settings) if uses_clip else None,
            "semantics": lambda: self._semantics(pool, settings) if uses_clip else None,
            "listener": lambda: self.listener,
            "options": lambda: settings.traits.own_options(**settings.options),
        }
        return {name: offered[name]() for name in settings.traits.reads}

    def pool(self, goal: Goal, settings: AttackSettings) -> Pool:
        count = settings.pood_images or self.recipe(settings).pood_images
        learns = settings.traits.kind != "iterative"

        def make() -> Pool:
            usable = self.pood.fitted_by(self.classifier.io.geometry)
            if learns and goal.examples:
                usable = _examples(usable, goal)
            elif learns and not self.is_informed:
                usable, self.dropped_classes = without_overlap(
                    usable, self.labels, settings, self.listener
                )
            return self._unscored(Pool(usable.sample(count, seed=0), self.size, self.device))

        choice = count, learns, goal.examples, settings.pood_keep, settings.pood_drop
        return self._once(make, "pool", *choice)

    def _unscored(self, pool: Pool) -> Pool:
        images = pool.images
        is_scored = np.array(
            [image_hash in self.scored for image_hash in pool.hashes()] if self.scored else []
        )
        if not is_scored.any():
            return pool
        if is_scored.all():
            raise InputError(
                f"Every image of {images.origin} is also a test image, and an attack never trains "
                "on those. Give other images, or score fewer with --limit."
            )
        text = f"{is_scored.sum():,} images of {images.origin} are test images, and are left out."
        self.listener(Message(text))
        return Pool(images.select(~is_scored), self.size, self.device)

    def pipeline(self, channel: Channel) -> Pipeline:
        def make() -> Pipeline:
            photo_size = None
            if channel.steps:
                photo_size = self.photo_size or typical_sizes(self.pood, self.size)[0]
            return Pipeline(self.classifier, self.size, channel, photo_size)

        return self._once(make, "pipeline", channel)

    def model(self, threat: Threat, settings: AttackSettings) -> FirstModel:
        pool, batch = self.pool(threat.goal, settings), self.micro_batch(settings)

        def rebuild() -> Surrogate:
            surrogate = checked_surrogate(self.classifier, pool.probe, batch, device=self.device)
            surrogate.move_to(self.device, settings.compile)
            return surrogate

        def make() -> FirstModel:
            surrogate = self._once(rebuild, "surrogate", batch, settings.compile)
            return FirstModel(self.pipeline(threat.channel), surrogate, pool)

        return self._once(make, "model", pool, batch, settings.compile, threat.channel)

    def objective(
        self, threat: Threat, settings: AttackSettings, focus: Focus = WHOLE_GOAL
    ) -> Objective:
        model, goal = self.model(threat, settings), threat.goal
        return Objective.of(model, goal, self.outputs_of(goal), focus)

    def rivals(self, threat: Threat, settings: AttackSettings) -> list[int]:
        """The outputs that would serve the goal, from the most promising."""
        model, named = self.model(threat, settings), self.outputs_of(threat.goal)
        form = form_of(threat.constraint, self.size)
        ranked = self._once(lambda: by_promise(model, form), "rivals", model, form)
        return [output for output in ranked if output not in named]

    def logits_once(self, network: Network, images: Tensor) -> Tensor:
        """Every target's attack ranks the same starts on the same images."""
        return self._once(lambda: network.logits(images), "logits", network, key_of(images))

    def encoder(self, pool: Pool, settings: AttackSettings) -> Encoder:
        batch = self.micro_batch(settings)
        spec = settings.clip
        side = settings.clip_size
        all_prompts = self.preset(settings) == "paper"

        def make() -> Encoder:
            scores = {}
            for own_side in dict.fromkeys([None, side]):
                encoder = load_encoder(spec, own_side, all_prompts).move_to(self.device)
                scores[own_side] = zero_shot(encoder, pool, batch, self.listener)
            native = scores[None] if side else None
            require_sight(scores[side], native, settings.trust_clip, self.listener)
            self.zero_shot = {"clip_zero_shot": scores[side].accuracy}
            self.zero_shot |= {"clip_zero_shot_at_own_size": native.accuracy} if native else {}
            encoder.compiles = settings.compile
            encoder.towers.clear()
            return encoder

        return self._once(make, "encoder", spec, side, all_prompts, settings.compile)

    def sampling(self, pool: Pool, settings: AttackSettings) -> Sampling:
        encoder, batch = self.encoder(pool, settings), self.batch_size(settings)
        operations = self._once(lambda: encoder.operations(self.size), "operations", encoder)
        return encoder_sampling(
            settings.traits,
            operations,
            batch,
            settings.steps or self.recipe(settings).steps_over(len(pool), batch),
            pool.images.labels,
            may_thin=self.preset(settings) == "quick" and settings.batch_size is None,
        )

    def _semantics(self, pool: Pool, settings: AttackSettings) -> Semantics:
        encoder, sampling = self.encoder(pool, settings), self.sampling(pool, settings)
        seen = len(pool if sampling.among is None else sampling.among)

        def make() -> Semantics:
            batch = self.micro_batch(settings)
            if sampling.among is not None:
                shown = math.ceil(self.batch_size(settings) / sampling.stride)
                text = f"The encoder is costly, so it sees {shown} a step of {seen:,} POOD images."
                self.listener(Message(text))
            return read_semantics(encoder, pool, self.labels, sampling, batch, self.listener)

        return self._once(make, "semantics", encoder, pool, sampling.stride, seen)

    def _guides(self, model: FirstModel, target: int) -> Tensor:
        if self.guides is not None:
            return given_guides(model, self.guides, target)
        return guide_images(model.surrogate, model.pool, target, None, self.listener)

    def _once(self, make: Callable[[], Part], *key: object) -> Part:
        if key not in self.parts:
            self.parts[key] = make()
        return self.parts[key]


def attacked_size(model: OnnxClassifier) -> Size:
    if model.signature.size is None:
        raise InputError(f"{model.path} takes images of any size. Give δ's with --size.")
    return model.signature.size


def _examples(images: ImageSet, goal: Goal) -> ImageSet:
    is_example = np.isin(
        images.labels, [n for n in match_classes(goal.examples, images.class_names) if n >= 0]
    )
    if not is_example.any():
        raise InputError(
            f"{images.origin} has no image of {listing(goal.examples)} for the attacker to "
            "practise on. Give some with --informed."
        )
    return images.select(is_example)
