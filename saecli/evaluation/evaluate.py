"""Running a sequence of ONNX models on clean, noisy and perturbed images."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import numpy as np
import onnxruntime

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress, ignore
from cil_export.common.files import digest
from cil_export.common.settings import DeviceChoice
from saecli.data.dataset import UNLABELLED, ImageSet
from saecli.data.names import NameIndex, find_class, listing, name_key
from saecli.evaluation.attacked import Attacked, attack_images
from saecli.evaluation.baseline import require_comparable
from saecli.evaluation.conventions import find_better
from saecli.evaluation.doubts import all_doubts
from saecli.evaluation.gate import judge
from saecli.evaluation.matching import Outputs, missing_classes
from saecli.evaluation.metrics import Answers, measure, summarise
from saecli.evaluation.pixel_store import PixelStore
from saecli.evaluation.predictions import (
    CLEAN,
    Condition,
    Predictor,
    random_noise,
    wrapping_defense,
)
from saecli.evaluation.result import ModelResult, Pictures, Result, Sample, load_result
from saecli.evaluation.settings import EvaluationSettings, Gate
from saecli.models.classifier import OnnxClassifier
from saecli.models.defenses import TRAINED_IN
from saecli.models.runtime import choose_provider
from saecli.models.spec import ModelSpec
from saecli.perturbations.per_image import AnyPerturbation

SAMPLES = 6


def evaluate(
    models: Sequence[ModelSpec],
    images: ImageSet,
    perturbation: AnyPerturbation,
    settings: EvaluationSettings | None = None,
    *,
    gate: Gate | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Result:
    """Measure `perturbation` on `models`, oldest first. With a gate, the result has a verdict."""
    settings, gate = settings or EvaluationSettings(), gate or Gate()
    if not models:
        raise InputError("There is no model to evaluate.")
    provider = choose_provider(device)
    baseline = load_result(gate.baseline) if gate.baseline else None
    # Every file is opened once up front, so that a bad tenth model doesn't waste an hour.
    meanings = [Outputs.of(OnnxClassifier(spec, provider, perturbation.size)) for spec in models]
    target = _known_target(perturbation.target, meanings)
    images, warnings = _usable_images(images, meanings, settings)
    if meanings[0].size not in (None, perturbation.size):
        warnings.append(
            f"δ is {list(perturbation.size)} and {models[0].path.name} takes "
            f"{list(meanings[0].size or ())}. Resizing the perturbed images changes δ's effect."
        )
    target_label = NameIndex(images.class_names).position(target)
    not_target = images.labels != target_label
    listener(Message(f"Evaluating on {len(images):,} images with {provider}."))

    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as second_file:
        store = PixelStore(
            partial(images.read, size=perturbation.size),
            len(images),
            perturbation.size,
            file,
            lambda done: listener(Progress("Reading images", done, len(images))),
        )
        true_classes = np.array([*map(name_key, images.class_names), ""])[images.labels]
        images_sha256 = digest(store.sha256, true_classes.tolist())
        if gate.baseline and baseline:
            require_comparable(
                baseline,
                gate.baseline,
                target=target,
                eps=perturbation.eps,
                images=images_sha256,
                scope=settings.images,
                classes=[outputs.sha256 for outputs in meanings],
            )
        attacked = attack_images(perturbation, store, second_file, provider, listener)
        warnings += attacked.warnings
        bench = _Bench(images, store, not_target, attacked, target, settings, gate, listener)
        measured = [
            bench.run(OnnxClassifier(spec, provider, perturbation.size), number, len(models))
            for number, spec in enumerate(models)
        ]
        answers = [answers for _, answers in measured]
        result = Result(
            target=target,
            eps=perturbation.eps,
            models=tuple(model for model, _ in measured),
            **summarise(answers, not_target),
            images_sha256=images_sha256,
            image_scope=settings.images,
            dataset=images.origin,
            seed=settings.seed,
            smoothing_draws=settings.smoothing_draws,
            perturbation=perturbation.name,
            perturbation_sha256=perturbation.sha256,
            largest_change=attacked.largest_change,
            per_image=attacked.per_image,
            attack=perturbation.provenance,
            provider=provider,
            versions={"saecli": version("saecli"), "onnxruntime": onnxruntime.__version__},
            pictures=bench.pictures(answers),
        )

    warnings += _head_warnings(models, answers) + all_doubts(result)
    for warning in warnings:
        listener(Message(warning, warning=True))
    verdict = judge(result, gate, baseline) if gate.is_set else None
    return result.model_copy(update={"warnings": tuple(warnings), "verdict": verdict})


def _known_target(name: str, meanings: list[Outputs]) -> str:
    for outputs in meanings:
        if (output := outputs.output_of(name)) in outputs.learned:
            return outputs.classes[output]
    names = meanings[-1].names
    raise InputError(
        f"None of the models has learned the target {names[find_class(name, names)]!r}."
    )


def _usable_images(
    images: ImageSet, meanings: list[Outputs], settings: EvaluationSettings
) -> tuple[ImageSet, list[str]]:
    warnings = []
    if settings.unlabelled:
        if settings.images == "seen":
            raise InputError("--images seen needs labels, so it can't go with --unlabelled.")
        images = replace(images, labels=np.full(len(images), UNLABELLED), class_names=())
        warnings.append("The images are unlabelled: any that show the target count as hits.")
    else:
        if missing := missing_classes(meanings, images):
            warnings.append(f"{images.origin} has no images of {listing(missing)}.")
        if strays := int((images.labels == UNLABELLED).sum()):
            warnings.append(f"{strays:,} images without a class are left out.")
            images = images.select(images.labels != UNLABELLED)
    return images.sample(settings.limit, settings.seed), warnings


def _head_warnings(models: Sequence[ModelSpec], measured: list[Answers]) -> list[str]:
    """Signs that a head's width doesn't say which classes it has learned."""
    warnings = []
    for spec, answers in zip(models, measured, strict=True):
        learned, used = answers.outputs.learned, np.unique(answers.clean)
        if (share := np.mean(~np.isin(answers.perturbed, learned))) > 0.01:
            warnings.append(
                f"{spec.path.name} sends {share:.0%} of the perturbed images to classes that it "
                "hasn't learned. If those are masked in service, set mask_unlearned = true."
            )
        is_undeclared = (
            spec.learned is None and len({len(a.outputs.classes) for a in measured}) == 1
        )
        if (
            is_undeclared
            and len(measured) > 1
            and len(used) <= len(learned) / 2 < len(answers.clean) / 10
        ):
            warnings.append(
                f"{spec.path.name} only ever answers {len(used)} of its {len(learned)} classes. "
                "If it hasn't learned the rest, set `learned` in a sequence file."
            )
    return warnings


@dataclass(frozen=True)
class _Bench:
    """What all the models are measured with."""

    images: ImageSet
    store: PixelStore
    not_target: np.ndarray
    attacked: Attacked
    target: str
    settings: EvaluationSettings
    gate: Gate
    listener: Listener

    def run(self, model: OnnxClassifier, number: int, total: int) -> tuple[ModelResult, Answers]:
        outputs, settings, metadata = Outputs.of(model), self.settings, model.metadata
        truth = outputs.truth(self.images)
        counted = self.not_target & (truth >= 0) if settings.images == "seen" else self.not_target
        if not counted.any():
            raise InputError(
                f"No image outside the target class is left to try on {model.path}. "
                "Use more images."
            )
        defense = wrapping_defense(model, settings)
        passes: list[tuple[Condition, str | None]] = [
            (CLEAN, defense),
            (random_noise(self.attacked.eps, settings.seed), defense),
            (self.attacked.condition, defense),
        ]
        passes += [(CLEAN, None)] if defense else []
        found: list[np.ndarray] = []

        def show(share: float) -> None:
            done = number + (len(found) + share) / len(passes)
            self.listener(Progress("Evaluating", done, total, model.path.name))

        predictor = Predictor(model, self.store, settings, show)
        for condition, wrapper in passes:
            found.append(predictor.answers(condition, wrapper))
        show(0)
        clean, noisy, perturbed = found[:3]
        undefended = found[3] if defense else None
        target = outputs.output_of(self.target)
        answers = Answers(outputs, truth, target, counted, clean, noisy, perturbed, undefended)

        # Ours carry their preprocessing inside; a declared one is taken on trust until it gates.
        declared = model.spec.feeding.declares_preprocessing
        in_doubt = declared if metadata else self.gate.is_set or not declared
        built_in = TRAINED_IN.get(metadata.defense) if metadata else None
        return ModelResult(
            path=str(model.path),
            **measure(answers, self.images, self.not_target),
            method=metadata.method if metadata else None,
            head=metadata.head if metadata else None,
            defense=" + ".join(filter(None, (built_in, defense))) or None,
            preprocessing=model.preprocessing.flags(),
            better_preprocessing=(
                find_better(predictor, truth) if in_doubt and (truth >= 0).any() else None
            ),
            sha256=model.file.sha256,
        ), answers

    def pictures(self, measured: list[Answers]) -> Pictures:
        """Drawn by seed, whatever the models made of them, from classes that f_1 knows."""
        known = self.not_target & (measured[0].truth >= 0)
        choices = np.flatnonzero(known if known.any() else self.not_target)
        chosen = np.random.RandomState(self.settings.seed).permutation(choices)[:SAMPLES]
        clean = self.store.take(chosen)
        names = [*self.images.class_names, None]
        samples = [
            Sample(
                names[self.images.labels[index]],
                before,
                after,
                [answers.outputs.classes[answers.clean[index]] for answers in measured],
                [answers.outputs.classes[answers.perturbed[index]] for answers in measured],
            )
            for index, before, after in zip(chosen, clean, self.attacked.take(chosen), strict=True)
        ]
        return Pictures(self.attacked.delta, samples)
