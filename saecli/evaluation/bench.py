"""Running the models on clean, noisy and perturbed images."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np
import onnxruntime

from cil_export.common.errors import InputError
from cil_export.common.events import Progress
from cil_export.common.images import Size
from cil_export.common.settings import Wrapper
from saecli.common.intervals import Z
from saecli.common.version import VERSION
from saecli.evaluation.attacked import Attacked, Stage
from saecli.evaluation.gallery import Gallery, View
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.matching import is_of
from saecli.evaluation.metrics import Trial, attack_figures, clean_figures, summarise
from saecli.evaluation.predictions import CLEAN, Condition, Predictor, wrapping_defense
from saecli.evaluation.result import ModelResult, Pictures, Result, Sample
from saecli.models.defenses import TRAINED_IN
from saecli.models.heads import says
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.channel import Channel
from saecli.threats.goals import Goal
from saecli.threats.threat import Threat

SAMPLES = 6
# With fewer images of the target in the sample, its recall is taken on further ones.
_ENOUGH_OF_TARGET = 16


class Bench(ExitStack):
    """Holds the images decoded until it is closed."""

    def __init__(
        self, lineup: Lineup, count: int | None = None, z: float = Z, defense: Wrapper | None = None
    ) -> None:
        """With `count`, a part of the lineup's sample. `z` sets the width of the intervals."""
        super().__init__()
        self.lineup, self.count, self.z = lineup, count, z
        self.settings = lineup.settings.model_copy(update={"defense": defense} if defense else {})
        self.images = lineup.sample.sample(count, self.settings.seed)
        self._galleries: dict[tuple[str, ...], Gallery] = {}
        self._galleries[()] = Gallery(self.images, self, lineup.listener)

    def gallery(self, goal: Goal | None = None) -> Gallery:
        """The images that an attack is tried on. Without a goal, those for the clean figures."""
        classes = goal.classes if goal and goal.on_own_images else ()
        if classes not in self._galleries:
            images = self.lineup.sample_of(classes).sample(self.count, self.settings.seed)
            self._galleries[classes] = Gallery(images, self, self.lineup.listener)
        return self._galleries[classes]

    def view(self, number: int, threat: Threat | None = None, size: Size | None = None) -> View:
        """`size` is δ's."""
        upload = threat.channel.upload if threat else self.lineup.upload
        shown = self.lineup.shown_size(number, size)
        return View(self.lineup.outputs[number].geometry, shown, Channel(upload=upload))

    def answers(
        self,
        number: int,
        condition: Condition = CLEAN,
        gallery: Gallery | None = None,
        view: View | None = None,
        on_progress: Callable[[float], None] = lambda share: None,
        is_defended: bool = True,
    ) -> np.ndarray:
        model = self.lineup.open(number)
        store = (gallery or self.gallery()).clean(view or self.view(number))
        defense = wrapping_defense(model, self.settings) if is_defended else None
        return Predictor(model, store, self.settings, on_progress).answers(condition, defense)

    def measure(
        self, perturbation: AnyPerturbation, only: Sequence[int] = (), threat: Threat | None = None
    ) -> Result:
        """On the models of those numbers, or on all. The result isn't judged yet."""
        lineup, settings = self.lineup, self.settings
        numbers = only or range(len(lineup.models))
        threat = threat or lineup.threat_of(perturbation)
        gallery = self.gallery(threat.goal)
        is_tried = is_of(gallery.images, threat.goal.classes) == threat.goal.on_own_images
        views = [self.view(number, threat, perturbation.size) for number in numbers]
        with ExitStack() as files:

            @cache
            def staged(view: View) -> tuple[Attacked, Condition]:
                stage = Stage(gallery, view, files, lineup.provider, settings.cache)
                return stage.attack(perturbation), stage.control(perturbation, settings.seed)

            trials, models = [], []
            for done, (number, view) in enumerate(zip(numbers, views, strict=True)):
                attacked, control = staged(view)
                conditions, place = (CLEAN, control, attacked.condition), (done, len(numbers))
                trials.append(self._try(number, view, threat.goal, conditions, is_tried, place))
                models.append(self._model_result(number, view, trials[-1], is_tried))
            first = staged(views[0])[0]
            return Result(
                target=threat.goal.name,
                eps=perturbation.eps,
                threat=threat,
                models=tuple(models),
                **summarise(trials, is_tried, self.z),
                warnings=(*lineup.warnings, *first.warnings),
                images_sha256=gallery.sha256(views[0]),
                image_scope=settings.images,
                dataset=self.images.origin,
                seed=settings.seed,
                smoothing_draws=settings.smoothing_draws,
                perturbation=perturbation.name,
                perturbation_sha256=perturbation.sha256,
                size=perturbation.size,
                largest_change=first.largest_change,
                per_image=first.per_image,
                attack=perturbation.provenance,
                provider=lineup.provider,
                versions={"saecli": VERSION, "onnxruntime": onnxruntime.__version__},
                pictures=Pictures(
                    perturbation.picture, self._samples(trials, views[0], first, is_tried)
                ),
            )

    def _try(
        self,
        number: int,
        view: View,
        goal: Goal,
        conditions: Sequence[Condition],
        is_tried: np.ndarray,
        place: tuple[int, int],
    ) -> Trial:
        outputs, gallery = self.lineup.outputs[number], self.gallery(goal)
        truth, path = outputs.truth(gallery.images), self.lineup.models[number].path
        counted = is_tried & (truth >= 0) if self.settings.images == "seen" else is_tried
        if not (counted.any() or goal.on_own_images):
            raise InputError(
                f"No image outside the target class is left to try on {path}. Use more images."
            )
        passes: list[np.ndarray] = []

        def show(share: float) -> None:
            self.lineup.new_answers += share > 0
            done = place[0] + (len(passes) + share) / len(conditions)
            self.lineup.listener(Progress("Evaluating", done, place[1], path.name))

        for condition in conditions:
            passes.append(self.answers(number, condition, gallery, view, show))
        show(0)
        wanted = outputs.outputs_of(goal.classes)
        counted = counted & goal.counted(says(passes[0], wanted))
        return Trial(outputs, goal, wanted, truth, counted, *passes)

    def _model_result(
        self, number: int, view: View, trial: Trial, is_tried: np.ndarray
    ) -> ModelResult:
        lineup, model, outputs = self.lineup, self.lineup.open(number), trial.outputs
        metadata, wrapper = model.metadata, wrapping_defense(model, self.settings)
        truth, clean = outputs.truth(self.images), self.answers(number, view=view)
        undefended = self.answers(number, view=view, is_defended=False) if wrapper else None
        figures = clean_figures(outputs, trial.wanted, truth, clean, undefended, self.z)
        is_plain = not (wrapper or view.channel.steps) and view.size == lineup.shown_size(number)
        answers_by_row = dict(zip(self.images.rows.tolist(), clean[:, 0].tolist(), strict=True))
        recognition = figures["target_recall"]
        if np.isin(truth, trial.wanted).sum() < _ENOUGH_OF_TARGET:
            recognition = lineup.recognition(number, trial.wanted)
        learned, used = len(outputs.learned), len(np.unique(clean[:, 0]))
        is_idle = model.spec.learned is None and used <= learned / 2 < len(clean) / 10
        built_in = TRAINED_IN.get(metadata.defense) if metadata else None
        return ModelResult(
            path=str(model.path),
            **figures,
            **attack_figures(trial, self.gallery(trial.goal).images, is_tried, self.z),
            method=metadata.method if metadata else None,
            head=metadata.head if metadata else None,
            task=metadata.task if metadata else None,
            problem_type=None if model.head.is_assumed else model.head.problem_type,
            threshold=model.head.threshold,
            defense=" + ".join(filter(None, (built_in, wrapper))) or None,
            preprocessing=model.preprocessing.flags(),
            geometry=model.io.geometry.flags(),
            output=model.signature.output,
            size=model.signature.size,
            better_preprocessing=lineup.better_preprocessing(
                number, answers_by_row if is_plain else {}
            ),
            recognition=recognition,
            unused_outputs=learned - used if is_idle else 0,
            follows=lineup.follows(number),
            is_as_exported=model.file.is_as_exported,
            sha256=model.file.sha256,
        )

    def _samples(
        self, trials: list[Trial], view: View, attacked: Attacked, is_tried: np.ndarray
    ) -> list[Sample]:
        """Drawn by seed, whatever the attack made of them, from classes that f_1 knows."""
        gallery, known = self.gallery(trials[0].goal), trials[0].counted & (trials[0].truth >= 0)
        choices = np.flatnonzero(known if known.any() else is_tried)
        chosen = np.random.RandomState(self.settings.seed).permutation(choices)[:SAMPLES]
        names = [*gallery.images.class_names, None]
        pairs = zip(gallery.clean(view).take(chosen), attacked.take(chosen), strict=True)
        return [
            Sample(
                names[gallery.images.labels[index]],
                *pair,
                [trial.outputs.name_of(trial.shown(trial.clean[[index]])[0]) for trial in trials],
                [t.outputs.name_of(t.shown(t.perturbed[[index]])[0]) for t in trials],
                [bool(trial.hits(trial.perturbed[[index]])[0]) for trial in trials],
            )
            for index, pair in zip(chosen, pairs, strict=True)
        ]
