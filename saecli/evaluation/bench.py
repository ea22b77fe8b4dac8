"""Running the releases on clean, noisy and perturbed images."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime

from cil_export.common.errors import InputError
from cil_export.common.events import Progress
from cil_export.common.files import derive_seed
from cil_export.common.images import Size
from saecli.common import VERSION
from saecli.common.intervals import Z
from saecli.common.names import listing
from saecli.data.dataset import ImageSet
from saecli.evaluation.attacked import Attacked, Staging
from saecli.evaluation.gallery import GPU_IMAGES, Gallery, Shown
from saecli.evaluation.matching import is_of
from saecli.evaluation.meanings import meaning_of
from saecli.evaluation.metrics import Trial, attack_figures, clean_figures, summarise
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import ModelResult, Pictures, Result, Sample
from saecli.models.pipeline import Pipeline, View
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.universal import Perturbation
from saecli.threats.goals import Goal
from saecli.threats.threat import Threat

SAMPLES = 6


class Bench(ExitStack):
    """Holds the images decoded until it is closed."""

    def __init__(self, releases: Releases, count: int | None = None, z: float = Z) -> None:
        """With `count`, a part of the releases' sample. `z` sets the width of the intervals."""
        super().__init__()
        self.releases, self.count, self.z, self.settings = releases, count, z, releases.settings
        self._galleries: dict[ImageSet, Gallery] = {}

    def gallery(self, goal: Goal | None = None) -> Gallery:
        """The images that an attack is tried on. Without a goal, those of every class."""
        whole = self.releases.sample_for(goal) if goal else self.releases.sample
        if whole not in self._galleries:
            images = whole.sample(self.count, self.settings.seed)
            self._galleries[whole] = Gallery(images, self, self.releases.listener)
        return self._galleries[whole]

    def gallery_of_every_class(self, goal: Goal) -> Gallery:
        """For clean figures. It is the goal's own, unless that holds only some classes."""
        return self.gallery(None if goal.examples else goal)

    def answers(
        self,
        pipeline: Pipeline,
        gallery: Gallery,
        shown: Shown | None = None,
        on_progress: Callable[[float], None] = lambda share: None,
    ) -> np.ndarray:
        """By default, to the clean images."""
        key, take = shown or gallery.clean(pipeline.view)
        settings = self.settings

        def compute() -> np.ndarray:
            # A random defense is seeded by the chunk, so there the chunks stay as they are.
            is_wide = self.releases.has_gpu and not pipeline.channel.is_random
            parts, chunks = [], gallery.chunks(pipeline.size, GPU_IMAGES if is_wide else 1)
            for chunk, places in enumerate(chunks):
                seed = derive_seed(settings.seed, "smoothing", chunk) % 2**32
                parts.append(pipeline.answers(take(places), seed, settings.batch_size))
                on_progress((places[-1] + 1) / len(gallery.images))
            return np.concatenate(parts).astype(np.int32)

        what = key, pipeline.channel.is_random and settings.seed
        return self.releases.remembered(pipeline, what, compute)

    def measure(
        self, threat: Threat, tries: Sequence[AnyPerturbation], numbers: Sequence[int] = ()
    ) -> Result:
        """On the releases of those numbers, or on all. The result isn't judged yet.

        An image counts as a hit if any of `tries` makes it one. The first names the result.
        """
        releases, settings, goal, first = self.releases, self.settings, threat.goal, tries[0]
        numbers, gallery = numbers or range(len(releases)), self.gallery(goal)
        is_tried, eps = releases.tried(goal, gallery.images), threat.constraint.eps
        with ExitStack() as files:

            @cache
            def staged(view: View) -> tuple[Shown, list[Attacked]]:
                stage = Staging(releases, gallery, view, files)
                attacked = [stage.attack(perturbation) for perturbation in tries]
                is_idle = attacked[0].shown is gallery.clean(view)
                return attacked[0].shown if is_idle else stage.control(first, eps), attacked

            trials, models = [], []
            for done, number in enumerate(numbers):
                pipeline = releases.pipeline(number, first.size)
                control, attacked = staged(pipeline.view)
                conditions = [gallery.clean(pipeline.view), control, *(a.shown for a in attacked)]
                answers = self._passes(pipeline, gallery, conditions, done, len(numbers))
                counted = releases.counted(goal, gallery.images, number) & is_tried
                if not counted.any():
                    raise InputError(
                        f"No image is left to try on {pipeline.model.path}. Use more images, or "
                        "--images all if it hasn't learned their classes."
                    )
                trials.append(
                    Trial.of(releases.outputs[number], goal, gallery.images, counted, answers)
                )
                models.append(self._model_result(number, first.size, trials[-1], is_tried))
            view = releases.pipeline(numbers[0], first.size).view
            main, named = staged(view)[1][0], goal.examples or goal.classes
            is_attacked = (first.facts.surrogate_sha256, first.threat.goal) == (
                models[0].sha256,
                goal,
            )
            resisted = trials[0].counted & ~trials[0].hits(trials[0].perturbed) & is_attacked
            in_a_rate = np.logical_or.reduce([trial.counted for trial in trials])
            return Result(
                target=goal.name,
                eps=eps,
                threat=threat,
                models=tuple(models),
                **summarise(trials, is_tried, self.z),
                **main.facts,
                broken_by=main.broken_by(in_a_rate, resisted),
                warnings=(*releases.warnings, *main.warnings),
                left_out=releases.left_out,
                absent_classes=[name for name in named if not is_of(releases.images, [name]).any()],
                images_sha256=gallery.sha256(view),
                image_scope=settings.images,
                dataset=gallery.images.origin,
                seed=settings.seed,
                smoothing_draws=settings.smoothing_draws,
                perturbation=first.name,
                perturbation_sha256=first.sha256,
                size=first.size,
                attack=first.provenance,
                provider=releases.provider,
                versions={"saecli": VERSION, "onnxruntime": onnxruntime.__version__},
                pictures=Pictures(first.picture, self._samples(trials, view, staged(view)[1])),
            )

    def measure_clean(self, threat: Threat) -> Result:
        zeros = np.zeros((3, *self.releases.size), np.float32)
        return self.measure(threat, [Perturbation(zeros, threat.goal.name, threat.constraint.eps)])

    def answers_under(
        self, attack: AnyPerturbation, goal: Goal, numbers: range
    ) -> list[np.ndarray]:
        """Each of those releases' answers, to the images that the goal is tried on."""
        gallery, answers = self.gallery(goal), []
        with ExitStack() as files:
            shown = cache(lambda view: Staging(self.releases, gallery, view, files).attack(attack))
            for number in numbers:
                pipeline = self.releases.pipeline(number, attack.size)
                answers.append(self.answers(pipeline, gallery, shown(pipeline.view).shown))
        return answers

    def hits(self, goal: Goal, number: int, tries: Sequence[np.ndarray]) -> np.ndarray:
        """[try, image], from that release's answers. Only the images in its rate are there."""
        releases, gallery = self.releases, self.gallery(goal)
        images, clean = gallery.images, self.answers(releases.pipeline(number), gallery)
        counted = releases.counted(goal, images, number) & releases.tried(goal, images)
        trial = Trial.of(releases.outputs[number], goal, images, counted, [clean] * 3)
        hits = np.array([trial.hits(answers) for answers in tries])
        return (hits | (trial.hits(clean) & goal.counts_clean_hits))[:, counted]

    def _passes(
        self, pipeline: Pipeline, gallery: Gallery, conditions: list[Shown], done: int, total: int
    ) -> list[np.ndarray]:
        passes: list[np.ndarray] = []

        def show(share: float) -> None:
            progress = done + (len(passes) + share) / len(conditions)
            self.releases.listener(
                Progress("Evaluating", progress, total, pipeline.model.path.name)
            )

        for shown in conditions:
            passes.append(self.answers(pipeline, gallery, shown, show))
        show(0)
        return passes

    def _model_result(
        self, number: int, size: Size, trial: Trial, is_tried: np.ndarray
    ) -> ModelResult:
        """Clean figures are for images of the release's own size, or else of δ's `size`."""
        pipeline = self.releases.pipeline(number, trial.outputs.size or size)
        releases, model, outputs = self.releases, pipeline.model, trial.outputs
        metadata, channel, head = model.metadata, pipeline.channel, model.head
        gallery = self.gallery_of_every_class(trial.goal)
        truth, clean = outputs.truth(gallery.images), self.answers(pipeline, gallery)
        undefended = None
        if channel.defense:
            undefended = self.answers(replace(pipeline, channel=channel.behind(None)), gallery)
        figures = clean_figures(outputs, trial.wanted, truth, clean, undefended, self.z)
        answers_by_row = {}
        if not channel.title and pipeline.size == releases.pipeline(number).size:
            answers_by_row = dict(zip(gallery.images.rows.tolist(), clean[:, 0], strict=True))
        learned, used = len(outputs.learned), len(np.unique(clean[:, 0]))
        is_idle = model.spec.learned is None and used <= learned / 2 < len(clean) / 10
        return ModelResult(
            **releases.placements[number]._asdict(),
            **figures,
            **meaning_of(releases, number, trial.wanted, truth, clean)._asdict(),
            **attack_figures(trial, is_tried, self.z),
            method=metadata.method if metadata else None,
            head=metadata.head if metadata else None,
            problem_type=None if head.is_assumed and head.squashed_by else head.problem_type,
            threshold=head.threshold,
            defense=pipeline.defenses,
            **model.as_fed._asdict(),
            better_preprocessing=releases.better_preprocessing(number, answers_by_row),
            untested=listing(releases.untested[number]),
            unused_outputs=learned - used if is_idle else 0,
            is_as_exported=model.file.is_as_exported,
            has_attention=model.file.has_attention,
        )

    def _samples(self, trials: list[Trial], view: View, attacked: list[Attacked]) -> list[Sample]:
        """Drawn by seed, whatever the attack made of them, from classes that the releases know."""
        first = trials[0]
        known = first.counted & (first.truth >= 0)
        choices = np.flatnonzero(known if known.any() else first.counted)
        clean = self.gallery(first.goal).clean(view)
        names, conditions = [*first.images.class_names, None], [clean, *(a.shown for a in attacked)]
        samples = []
        for place in np.random.RandomState(self.settings.seed).permutation(choices)[:SAMPLES]:
            places = np.array([place])
            sample = Sample(
                names[first.images.labels[place]],
                clean.take(places)[0],
                conditions[trials[-1].sources[place]].take(places)[0],
                [trial.answer_name(trial.clean[places]) for trial in trials],
                [trial.answer_name(trial.perturbed[places]) for trial in trials],
                [bool(trial.hits(trial.perturbed)[place]) for trial in trials],
            )
            samples.append(sample)
        return samples
