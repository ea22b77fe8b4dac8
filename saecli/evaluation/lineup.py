"""The models and the test images, matched and checked once for any number of perturbations."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from cil_export.common.images import Size
from cil_export.common.settings import DeviceChoice
from saecli.data.copies import without_copies
from saecli.data.dataset import UNLABELLED, ImageSet, image_hashes, spread
from saecli.data.names import find_class, listing
from saecli.evaluation.conventions import find_better
from saecli.evaluation.matching import Outputs, is_of, missing_classes
from saecli.evaluation.predictions import remembered, wrapping_defense
from saecli.evaluation.release_names import names_show_order
from saecli.evaluation.result import BetterPreprocessing
from saecli.evaluation.settings import EvaluationSettings
from saecli.models.classifier import OnnxClassifier
from saecli.models.heads import says
from saecli.models.runtime import choose_provider
from saecli.models.spec import ModelSpec
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.channel import NO_UPLOAD, Channel
from saecli.threats.goals import Goal
from saecli.threats.threat import Threat

RECOGNITION_IMAGES = 32
OPEN_MODELS = 3


class Lineup:
    """It keeps few models open, so memory doesn't grow with their number."""

    def __init__(
        self,
        models: Sequence[ModelSpec],
        images: ImageSet,
        size: Size,
        settings: EvaluationSettings,
        is_gated: bool,
        device: DeviceChoice,
        listener: Listener,
    ) -> None:
        """`size` is δ's."""
        if not models:
            raise InputError("There is no model to evaluate.")
        self.models, self.size, self.settings = models, size, settings
        self.is_gated, self.listener = is_gated, listener
        self.provider = choose_provider(device, listener)
        self.upload, self.outputs = settings.upload or NO_UPLOAD, []
        self._open = lru_cache(OPEN_MODELS)(
            partial(OnnxClassifier, provider=self.provider, size=size)
        )
        for number in range(len(models)):  # so that a bad tenth model doesn't waste an hour
            self.outputs.append(Outputs.of(model := self.open(number)))
            for text in model.sources():
                listener(Message(text))
        self.images, self.warnings = _usable_images(images, self.outputs, settings)
        self.sample, copies = self._sampled(self.images)
        self.warnings += [*images.warnings, *copies]
        self.new_answers = 0  # passes that weren't in the cache
        self._better: dict[int, BetterPreprocessing | None] = {}

    def _sampled(self, images: ImageSet) -> tuple[ImageSet, list[str]]:
        sample = images.sample(self.settings.limit, self.settings.seed)
        return without_copies(sample, self.outputs[0].geometry, self.size)

    def open(self, number: int) -> OnnxClassifier:
        return self._open(self.models[number])

    def shown_size(self, number: int, size: Size | None = None) -> Size:
        """`size` is δ's. A larger model gets images of its own size, with δ enlarged."""
        size, input_size = size or self.size, self.outputs[number].size
        return (
            input_size if input_size and input_size[0] * input_size[1] > size[0] * size[1] else size
        )

    def known_class(self, name: str) -> str:
        for outputs in self.outputs:
            if outputs.has_learned(name):
                return outputs.classes[outputs.output_of(name)]
        names = self.outputs[-1].names
        raise InputError(f"None of the models has learned {names[find_class(name, names)]!r}.")

    def known_goal(self, goal: Goal) -> Goal:
        names = tuple(dict.fromkeys(map(self.known_class, goal.classes)))
        return goal.model_copy(update={"classes": names})

    def threat_of(self, perturbation: AnyPerturbation) -> Threat:
        """Its own, but for the channel that is measured here."""
        threat, defense = perturbation.threat, wrapping_defense(self.open(-1), self.settings)
        channel = Channel(upload=self.settings.upload or threat.channel.upload, defense=defense)
        return threat.with_(goal=self.known_goal(threat.goal), channel=channel)

    def sample_of(self, classes: Sequence[str]) -> ImageSet:
        """From all the images, since a sample of every class holds few of each."""
        if not (is_wanted := is_of(self.images, classes)).any():
            raise InputError(f"{self.images.origin} has no test image of {listing(classes)}.")
        return self._sampled(self.images.select(is_wanted))[0]

    def scored_hashes(self, number: int, protected: Sequence[str] = ()) -> set[bytes]:
        """Of the test images, as that model sees them."""
        outputs = self.outputs[number]
        scored = self.sample_of(protected) if protected else self.sample
        return set(image_hashes(scored.fitted_by(outputs.geometry), outputs.size or self.size))

    def follows(self, number: int) -> bool:
        """Whether anything shows that this model is newer than the one before it."""
        if number == 0 or not self.models[number].is_sorted_by_name:
            return True
        earlier, later = self.outputs[number - 1 : number + 1]
        if len(later.learned) > len(earlier.learned) or (later.task or 0) > (earlier.task or 0) > 0:
            return True
        return names_show_order(*(str(spec.path) for spec in self.models[number - 1 : number + 1]))

    def better_preprocessing(
        self, number: int, answers_by_row: dict[int, int]
    ) -> BetterPreprocessing | None:
        """The answers are any that the model has given to plain images of its own size."""
        if number not in self._better:
            # Ours carry their preprocessing inside; a declared one is trusted until it gates.
            model, size = self.open(number), self.shown_size(number)
            declared = model.io.declares_preprocessing
            in_doubt = declared if model.metadata else self.is_gated or not declared
            truth = self.outputs[number].truth(self.sample)
            self._better[number] = None
            if in_doubt and (truth >= 0).any():
                self._better[number] = find_better(
                    model, self.sample, truth, size, self.settings, answers_by_row
                )
        return self._better[number]

    def recognition(self, number: int, wanted: list[int]) -> float | None:
        """Recall of those outputs' classes among all the images, not only the sample's."""
        outputs, model = self.outputs[number], self.open(number)
        if not len(members := np.flatnonzero(np.isin(outputs.truth(self.images), wanted))):
            return None
        images = self.images.fitted_by(outputs.geometry)
        pixels = images.read(spread(members, RECOGNITION_IMAGES), self.shown_size(number))
        key = hashlib.sha256(pixels.data).hexdigest()
        answers = remembered(model, self.settings, key, "plain", lambda: model.answers(pixels))
        return float(says(answers, wanted).mean())


def _usable_images(
    images: ImageSet, outputs: list[Outputs], settings: EvaluationSettings
) -> tuple[ImageSet, list[str]]:
    warnings = []
    if settings.unlabelled:
        if settings.images == "seen":
            raise InputError("--images seen needs labels, so it can't go with --unlabelled.")
        images = replace(images, labels=np.full(len(images), UNLABELLED), class_names=())
        warnings.append("The images are unlabelled: any that show the target count as hits.")
    else:
        if missing := missing_classes(outputs, images):
            warnings.append(f"{images.origin} has no images of {listing(missing)}.")
        if strays := int((images.labels == UNLABELLED).sum()):
            warnings.append(f"{strays:,} images without a class are left out.")
            images = images.select(images.labels != UNLABELLED)
    return images, warnings
