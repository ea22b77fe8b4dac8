"""The releases and the test images, matched and checked once for any number of perturbations."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import onnxruntime
import PIL

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from cil_export.common.images import Size
from cil_export.common.keys import key_of
from cil_export.common.settings import DeviceChoice
from saecli.common.cache import cached
from saecli.common.inputs import MIB
from saecli.common.names import find_class, listing
from saecli.data.copies import without_copies
from saecli.data.dataset import UNLABELLED, ImageSet, spread
from saecli.data.loading import fifth_of
from saecli.evaluation.conventions import CONFIRMING_IMAGES, Race
from saecli.evaluation.matching import Outputs, is_of, left_out, missing_classes
from saecli.evaluation.order import placements
from saecli.evaluation.result import BetterPreprocessing, release_names
from saecli.evaluation.settings import EvaluationSettings
from saecli.models.classifier import OnnxClassifier
from saecli.models.onnx_file import HELD_OUT_FIFTH
from saecli.models.pipeline import Pipeline, defense_of
from saecli.models.runtime import choose_provider, uses_gpu
from saecli.models.spec import ModelSpec
from saecli.threats.channel import NO_UPLOAD, Channel
from saecli.threats.goals import Goal, Labels

# Raise this whenever a change to the code could alter a prediction.
_RECIPE = 7
OPEN_BYTES = 1024 * MIB  # of the files whose sessions stay open
FEWEST_OPEN, MOST_OPEN = 3, 32
# Scores fit a multi-label head if the true class's is mostly positive, and the others' seldom.
READING_IMAGES = 128
FEWEST_TRUE_ON, MOST_OTHERS_ON = 0.5, 0.15
ONLY_A_FIFTH = (
    "{} was retrained on a data set without splits, so only the held-out fifth of {} is scored. "
    "If it was trained on none of these images, put them in a folder called test."
)


class Releases:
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
        self.is_gated, self.device, self.listener = is_gated, device, listener
        self.provider = choose_provider(device, listener)
        self.has_gpu = uses_gpu(device)
        largest = max(spec.path.stat().st_size if spec.path.exists() else 1 for spec in models)
        room = min(max(FEWEST_OPEN, OPEN_BYTES // max(1, largest)), MOST_OPEN)
        self._open = lru_cache(room)(partial(OnnxClassifier, provider=self.provider, size=size))
        self.outputs = []
        for number in range(len(models)):  # so that a bad tenth model doesn't waste an hour
            self.outputs.append(Outputs.of(self.open(number)))
            for text in self.open(number).sources():
                listener(Message(text))
            if images.part == "unsplit" and self.open(number).file.has_note(HELD_OUT_FIFTH):
                images = fifth_of(images)
                listener(Message(ONLY_A_FIFTH.format(models[number].path.name, images.origin)))
        self.names = release_names(tuple(str(spec.path) for spec in models))
        self.placements = placements(models, self.outputs)
        self._every = self.outputs  # their classes choose the images, also after `until`
        self.images, self.warnings = _usable_images(images, self.outputs, settings)
        self.left_out = left_out(self.outputs, self.images, len(images) - len(self.images))
        self.practice_rows = np.empty(0, int)  # test images that serve an attacker as examples
        self.sample, copies = self._sampled(self.images)
        tested = self.images if len(self.images) > (settings.limit or np.inf) else self.sample
        self.untested = [outputs.without_images(tested) for outputs in self.outputs]
        self.warnings += [*images.warnings, *copies]
        self._samples: dict[bytes, ImageSet] = {}
        self._by_goal: dict[Goal, ImageSet] = {}
        self._plain: dict[tuple[int, bytes], np.ndarray] = {}
        self._better: dict[int, BetterPreprocessing | None] = {}

    def __len__(self) -> int:
        return len(self.models)

    def until(self, number: int, settings: EvaluationSettings) -> "Releases":
        """Those up to that one. They keep these very images, so that their figures pair."""
        earlier, end = copy(self), number + 1
        earlier.models, earlier.outputs = self.models[:end], self.outputs[:end]
        earlier.names, earlier.settings = self.names[:end], settings
        return earlier

    @property
    def first_real(self) -> int:
        """The number of the team's own first release, which a stand-in may come before."""
        return int(bool(self.models[0].stands_in))

    def first_asked(self, goal: Goal) -> int:
        """From the end. A stand-in has every class, even those that came after some releases."""
        numbers = range(self.first_real - len(self), 0)
        knowing = (number for number in numbers if self.outputs[number].can_serve(goal.classes))
        return next(knowing, -1) if self.first_real else -len(self)

    def open(self, number: int) -> OnnxClassifier:
        return self._open(self.models[number])

    def channel(self, number: int) -> Channel:
        defense = defense_of(self.open(number), self.settings.defense)
        return Channel(upload=self.settings.upload or NO_UPLOAD, defense=defense)

    def pipeline(self, number: int, size: Size | None = None) -> Pipeline:
        """`size` is δ's, if any is added. A larger model gets its own size, with δ enlarged."""
        own = self.outputs[number].size
        size = size or own or self.size
        if own and own[0] * own[1] > size[0] * size[1]:
            size = own
        draws = self.settings.smoothing_draws
        return Pipeline(self.open(number), size, self.channel(number), draws=draws)

    def remembered(
        self, pipeline: Pipeline, what: object, compute: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """`what` holds all that `compute` reads beside the pipeline."""
        key = key_of(_RECIPE, pipeline.key, what, onnxruntime.__version__, PIL.__version__)
        return cached("predictions", key, compute) if self.settings.cache else compute()

    def known_goal(self, goal: Goal) -> Goal:
        """With its classes spelled as in the labels."""
        return goal.respelled(lambda names: map(self._known_class, names))

    def _known_class(self, name: str) -> str:
        """The newest release that has it says which class it is, and the oldest spells it."""
        knowing = [outputs for outputs in self.outputs if outputs.has_learned(name)]
        for outputs in knowing:
            output = outputs.outputs_for(knowing[-1].classes)[knowing[-1].output_of(name)]
            if output >= 0:
                return outputs.classes[output]
        names = self.outputs[-1].names
        raise InputError(f"None of the models has learned {names[find_class(name, names)]!r}.")

    def counted(self, goal: Goal, images: ImageSet, number: int) -> np.ndarray:
        """The images that are in that release's rate."""
        return self._counted(goal, images, self.outputs[number].truth(images) >= 0)

    def tried(self, goal: Goal, images: ImageSet) -> np.ndarray:
        """The images that are attacked."""
        return self._counted(goal, images, self._learned_by_any(images))

    def _learned_by_any(self, images: ImageSet) -> np.ndarray:
        return np.any([outputs.truth(images) >= 0 for outputs in self._every], 0)

    def _counted(self, goal: Goal, images: ImageSet, are_learned: np.ndarray) -> np.ndarray:
        counted = goal.counted(Labels(partial(is_of, images), are_learned))
        return counted & are_learned if self.settings.images == "seen" else counted

    def sample_for(self, goal: Goal) -> ImageSet:
        """Drawn from the images that matter to the goal, so that `limit` is spent on those."""
        if goal not in self._by_goal:
            self._by_goal[goal] = self._draw_for(goal)
        return self._by_goal[goal]

    def _draw_for(self, goal: Goal) -> ImageSet:
        matters = self.tried(goal, self.images) | is_of(self.images, goal.classes)
        if self.settings.images == "seen":
            matters &= self._learned_by_any(self.images)
        if goal.examples:
            matters &= ~np.isin(self.images.rows, self.practice_rows)
        if not matters.any():
            wanted = listing(goal.examples or goal.classes) or "the newest release's classes"
            raise InputError(f"{self.images.origin} has no test image of {wanted}.")
        if matters.all():
            return self.sample
        if matters.tobytes() not in self._samples:
            self._samples[matters.tobytes()] = self._sampled(self.images.select(matters))[0]
        return self._samples[matters.tobytes()]

    def _sampled(self, images: ImageSet) -> tuple[ImageSet, list[str]]:
        sample = images.sample(self.settings.limit, self.settings.seed)
        return without_copies(sample, self.outputs[0].geometry, self.size)

    def better_preprocessing(
        self, number: int, answers_by_row: dict[int, int]
    ) -> BetterPreprocessing | None:
        """The answers are any that the model has given to plain images of its own size."""
        if number not in self._better:
            self._better[number] = self._find_better(number, answers_by_row)
        return self._better[number]

    def _find_better(
        self, number: int, answers_by_row: dict[int, int]
    ) -> BetterPreprocessing | None:
        pipeline, truth = self.pipeline(number), self.outputs[number].truth(self.sample)
        # Ours carry their preprocessing inside; a declared one is trusted until it gates.
        declared = pipeline.model.io.declares_preprocessing
        is_in_doubt = declared if pipeline.model.metadata else self.is_gated or not declared
        if not (is_in_doubt and (truth >= 0).any()):
            return None
        race = Race(pipeline.model, self.sample, truth, pipeline.size, CONFIRMING_IMAGES)
        race.recall(answers_by_row)
        what = "conventions", race.images.fingerprint, race.truth, race.tries_geometries
        stored = str(self.remembered(pipeline, what, lambda: np.array(race.better_as_json())))
        return BetterPreprocessing.model_validate_json(stored) if stored else None

    def plain_answers(self, number: int, places: np.ndarray) -> np.ndarray:
        """To those of all the images, not only the sample's, through no channel."""
        pipeline = self.pipeline(number)
        images = self.images.select(places).fitted_by(pipeline.view.geometry)

        def compute() -> np.ndarray:
            return np.concatenate([*map(pipeline.model.answers, images.in_parts(pipeline.size))])

        key = number, places.tobytes()
        if key not in self._plain:
            self._plain[key] = self.remembered(pipeline, ("plain", images.fingerprint), compute)
        return self._plain[key]

    def as_multi_label(self) -> list[ModelSpec] | None:
        """The same releases, read that way, if nobody named their head and any of them fits it.

        One is enough, since a broken release may have too many labels on to fit.
        """
        numbers = [n for n in range(len(self)) if _is_open_to_readings(self.open(n))]
        if not any(map(self._fits_multi_label, numbers)):
            return None
        specs = list(self.models)
        for number in numbers:
            io = specs[number].io.model_copy(update={"problem_type": "multi-label"})
            specs[number] = replace(specs[number], io=io)
        return specs

    def _fits_multi_label(self, number: int) -> bool:
        pipeline, truth = self.pipeline(number), self.outputs[number].truth(self.images)
        model, known = pipeline.model, spread(np.flatnonzero(truth >= 0), READING_IMAGES)
        if not len(known):
            return False
        pixels = self.images.fitted_by(pipeline.view.geometry).read(known, pipeline.size)
        scores = self.remembered(pipeline, ("scores", pixels), lambda: model.outputs(pixels))
        learned = self.outputs[number].learned
        is_on = scores[:, learned] >= model.head.threshold_logit
        is_true = learned == truth[known, None]
        others_on = is_on[~is_true].mean() if len(learned) > 1 else 0
        return bool(is_on[is_true].mean() >= FEWEST_TRUE_ON and others_on <= MOST_OTHERS_ON)


def _is_open_to_readings(model: OnnxClassifier) -> bool:
    return model.head.is_assumed and not model.gives_labels


def _usable_images(
    images: ImageSet, outputs: list[Outputs], settings: EvaluationSettings
) -> tuple[ImageSet, list[str]]:
    if settings.unlabelled:
        if settings.images == "seen":
            raise InputError("--images seen needs labels, so it can't go with --unlabelled.")
        images = replace(images, labels=np.full(len(images), UNLABELLED), class_names=())
        return images, ["The images are unlabelled: any that show the target count as hits."]
    warnings = []
    missing, is_stray = missing_classes(outputs, images), images.labels == UNLABELLED
    if missing:
        warnings.append(f"{images.origin} has no images of {listing(missing)}.")
    if is_stray.any():
        warnings.append(f"{is_stray.sum():,} images without a class are left out.")
        images = images.select(~is_stray)
    return images, warnings
