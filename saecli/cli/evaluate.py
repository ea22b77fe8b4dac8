from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Exit

from cil_export.common.errors import InputError
from saecli.cli import groups
from saecli.cli.console import Display
from saecli.cli.locations import files_read, locate, remembered, require_dataset
from saecli.cli.options import IMAGES, WORK, is_typed, option, settings_from, several
from saecli.cli.results import EXIT_CODES, publish
from saecli.common.outputs import require_writable
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.gate import Gate
from saecli.workflows.run_folder import images_to_test


@dataclass(kw_only=True)
class Flags(
    groups.Subjects,
    groups.ForeignDelta,
    groups.Limits,
    groups.Reports,
    groups.Uploading,
    groups.Measuring,
    groups.Work,
    groups.ModelFlags,
):
    delta: Annotated[
        Path | None, option("The perturbation. By default each one in the run.", metavar="FILE")
    ] = None
    protect: Annotated[
        list[str] | None,
        several("Measure evasion of this class, whatever δ was for.", "CLASS", groups.THREATS),
    ] = None
    untargeted: Annotated[
        bool,
        option("Count any wrong answer, whatever δ was for.", "--untargeted", panel=groups.THREATS),
    ] = False
    defense: Annotated[
        Literal["jpeg", "bit-depth", "median", "smoothing", "none"] | None,
        option(
            "In front of the models. By default, what they were trained with.", panel=groups.THREATS
        ),
    ] = None
    min_sasr: Annotated[str | None, groups.limit("Catches a regression in an attack.")] = None
    unlabelled: Annotated[
        bool, option("Ignore the images' classes: ASR alone.", "--unlabelled", panel=IMAGES)
    ] = False
    batch_size: Annotated[int | None, option("Images per inference.", panel=WORK)] = None
    cache: Annotated[bool, option("Reuse predictions made before.", panel=WORK)] = True


def evaluate(context: Context, flags: Flags) -> None:
    """Measure a perturbation's success on every model of a sequence, and optionally gate on it."""
    from saecli.evaluation.result import worst
    from saecli.models.sequence import find_models, model_classes, natural_order
    from saecli.models.spec import ModelIO
    from saecli.perturbations.files import load_perturbation
    from saecli.report.result import result_report
    from saecli.workflows.evaluate import evaluate

    settings, gate = settings_from(EvaluationSettings, context), settings_from(Gate, context)
    if is_typed(context, "tolerance") and flags.baseline is None:
        raise InputError("--tolerance has no effect without --baseline.")
    reports = flags.reports()
    with Display() as display:
        paths, folder = locate(flags.models or [], flags.run, display)
        known = remembered(folder)
        io = settings_from(ModelIO, context)
        stored = natural_order(folder.perturbation_files()) if folder else []
        files = [flags.delta] if flags.delta else stored
        if not files:
            raise InputError("There is no perturbation. Give --delta, or run saecli attack first.")
        if len(files) > 1 and (flags.target or flags.eps or flags.baseline):
            raise InputError(f"The run has {len(files)} perturbations. Choose one with --delta.")
        source = require_dataset(flags.dataset, known)
        asks_only_accuracy = gate.rate_limits.keys() == {"min_robust_accuracy"} and not (
            flags.target or flags.protect or flags.baseline
        )
        perturbations = [
            load_perturbation(
                file,
                target=flags.one_target(),
                protect=flags.protect or (),
                untargeted=flags.untargeted or asks_only_accuracy,
                eps=flags.eps,
                pixel_range=flags.delta_range,
            )
            for file in files
        ]
        classes = partial(model_classes, paths, flags.labels)
        test_images = images_to_test(source, known, display, classes)
        specs = find_models(*paths, labels=flags.labels, io=io, class_names=test_images.class_names)
        kept = [*map(folder.result_of, files)] if folder and not flags.models else []
        for outputs in reports.values(), set(kept):
            require_writable(outputs, [*files, *files_read(context, specs)])

        statuses = []
        for file, perturbation in zip(files, perturbations, strict=True):
            result = evaluate(
                specs,
                test_images,
                perturbation,
                settings,
                gate=gate,
                device=flags.device,
                listener=display,
            ).model_copy(update={"note": known.note})
            if folder and not flags.models:
                folder.keep(result)
            named = {
                kind: path.with_stem(f"{path.stem}-{file.stem}") if files[1:] else path
                for kind, path in reports.items()
            }
            publish(result_report(result), named, result.to_json)
            statuses += [result.verdict.status] if result.verdict else []
    raise Exit(EXIT_CODES[worst(statuses)])
