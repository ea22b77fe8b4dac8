from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Exit

from cil_export.errors import InputError
from cil_export.settings import SMOOTHING_DRAWS
from saecli.cli import options
from saecli.cli.console import Display
from saecli.cli.locations import locate
from saecli.cli.options import option, settings_from
from saecli.cli.results import EXIT_CODES, keep_in_run, show_result, write_report
from saecli.evaluation.settings import EvaluationSettings, Gate, ImageScope
from saecli.outputs import require_writable
from saecli.run_folder import Remembered, images_to_test

_GATE = "The gate: rates are fractions, such as 0.3, or 30%"


def _rate(help: str) -> Any:
    return option(help, metavar="RATE", panel=_GATE)


def _report(help: str, name: str) -> Any:
    return option(help, name, metavar="FILE", panel="Reports")


def evaluate(
    context: Context,
    models: Annotated[
        list[Path] | None, Argument(help="ONNX files, oldest first; a folder; or a sequence file.")
    ] = None,
    labels: options.Labels = None,
    dataset: options.Dataset = None,
    delta: Annotated[
        Path | None, option("The perturbation. By default each one in the run.", metavar="FILE")
    ] = None,
    target: options.Target = None,
    eps: options.Eps = None,
    delta_range: options.DeltaRange = "0,1",
    limit: options.Limit = None,
    images: Annotated[
        ImageScope, option("seen: only the classes that a model has learned.")
    ] = "all",
    unlabelled: Annotated[
        bool, option("Ignore the images' classes: ASR alone.", "--unlabelled")
    ] = False,
    defense: Annotated[
        Literal["jpeg", "bit-depth", "median", "smoothing", "none"] | None,
        option("Put this in front of the models. By default, what they were trained with."),
    ] = None,
    smoothing_draws: Annotated[int, option("Votes per image under smoothing.")] = SMOOTHING_DRAWS,
    seed: Annotated[int, option("For the sample and the noise.")] = 0,
    batch_size: Annotated[int | None, option("Images per inference.")] = None,
    cache: Annotated[bool, option("Reuse predictions made before.")] = True,
    run: options.Run = None,
    device: options.Device = "auto",
    max_asr: Annotated[str | None, _rate("For the worst model after f_1. Recommended.")] = None,
    max_sasr: Annotated[str | None, _rate("For the mean over the models.")] = None,
    min_sasr: Annotated[str | None, _rate("Catches a regression in an attack.")] = None,
    min_clean_accuracy: Annotated[str | None, _rate("For every model.")] = None,
    baseline: Annotated[
        Path | None, option("An earlier --json, paired task by task.", metavar="FILE", panel=_GATE)
    ] = None,
    tolerance: Annotated[str | None, _rate("The rise in ASR allowed. By default 0.02.")] = None,
    allow_weak_attack: Annotated[
        bool,
        option(
            "Pass even if δ is no better than noise on f_1.", "--allow-weak-attack", panel=_GATE
        ),
    ] = False,
    trust_preprocessing: Annotated[
        bool,
        option(
            "Judge even if another preprocessing scores better.",
            "--trust-preprocessing",
            panel=_GATE,
        ),
    ] = False,
    json: Annotated[Path | None, _report("Write the result.", "--json")] = None,
    html: options.Html = None,
    junit: Annotated[Path | None, _report("Write JUnit XML.", "--junit")] = None,
    markdown: Annotated[Path | None, _report("Write a Markdown summary.", "--markdown")] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    bgr: options.Bgr = None,
    layout: options.Layout = None,
    size: options.Size = None,
    output: options.Output = None,
) -> None:
    """Measure a perturbation's success on every model of a sequence, and optionally gate on it."""
    from saecli.evaluation.evaluate import evaluate
    from saecli.evaluation.gate import worst
    from saecli.models.sequence import find_models, natural_order
    from saecli.models.spec import Feeding
    from saecli.perturbation_files import load_perturbation

    settings, gate = settings_from(EvaluationSettings, context), settings_from(Gate, context)
    if tolerance is not None and baseline is None:
        raise InputError("--tolerance has no effect without --baseline.")
    reports = {"json": json, "html": html, "junit": junit, "markdown": markdown}
    with Display() as display:
        paths, folder = locate(models or [], run, display)
        known = folder.remembered() if folder else Remembered()
        specs = find_models(*paths, labels=labels, feeding=settings_from(Feeding, context))
        stored = natural_order(folder.perturbation_files()) if folder else []
        files = [delta] if delta else stored
        if not files:
            raise InputError("There is no perturbation. Give --delta, or run saecli attack first.")
        if len(files) > 1 and (target or eps or baseline):
            raise InputError(f"The run has {len(files)} perturbations. Choose one with --delta.")
        if not (source := dataset or known.dataset):
            raise InputError("Say which images to test on with --dataset.")
        require_writable(reports.values(), [baseline, labels, *files, *(s.path for s in specs)])
        perturbations = [
            load_perturbation(file, target=target, eps=eps, pixel_range=delta_range)
            for file in files
        ]
        test_images = images_to_test(source, known, display)

        statuses = []
        for file, perturbation in zip(files, perturbations, strict=True):
            result = evaluate(
                specs,
                test_images,
                perturbation,
                settings,
                gate=gate,
                device=device,
                listener=display,
            ).model_copy(update={"note": known.note})
            if folder and not models:
                keep_in_run(result, folder)
            for kind, path in reports.items():
                if path:
                    named = path.with_stem(f"{path.stem}-{file.stem}") if files[1:] else path
                    write_report(result, kind, named)
            show_result(result)
            statuses += [result.verdict.status] if result.verdict else []
    raise Exit(EXIT_CODES[worst(statuses)])
