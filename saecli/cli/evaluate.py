from pathlib import Path
from typing import Literal

from typer import Context, Exit

from cil_export.common.errors import InputError
from saecli.cli import groups
from saecli.cli.auditing import gate_from
from saecli.cli.console import Display
from saecli.cli.inputs import Inputs
from saecli.cli.options import IMAGES, WORK, option, settings_from, several, switch
from saecli.cli.results import EXIT_CODES, publish, report_paths
from saecli.evaluation.settings import EvaluationSettings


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
    delta: Path | None = option("The perturbation. By default each one in the run.", metavar="FILE")
    protect: list[str] | None = several(
        "Measure evasion of this class, whatever δ was for.", "CLASS", groups.THREATS
    )
    untargeted: bool = switch("Count any wrong answer, whatever δ was for.", panel=groups.THREATS)
    defense: Literal["jpeg", "bit-depth", "median", "smoothing", "none"] | None = option(
        "In front of the models. By default, what they were trained with.", panel=groups.THREATS
    )
    min_sasr: str | None = groups.limit("Catches a regression in an attack.")
    unlabelled: bool = switch("Ignore the images' classes: ASR alone.", panel=IMAGES)
    batch_size: int | None = option("Images per inference.", panel=WORK)
    cache: bool = option("Reuse predictions made before.", True, panel=WORK)


def evaluate(context: Context, flags: Flags) -> None:
    """Measure a perturbation's success on every model of a sequence, and optionally gate on it."""
    from saecli.evaluation.result import worst
    from saecli.models.sequence import natural_order
    from saecli.perturbations.files import load_perturbation
    from saecli.report.result import result_report
    from saecli.workflows.evaluate import evaluate

    settings, gate = settings_from(EvaluationSettings, context), gate_from(context)
    reports = report_paths(flags)
    with Display() as display:
        inputs = Inputs(context, flags.models, display)
        folder = inputs.folder
        stored = natural_order(folder.perturbation_files()) if folder else []
        files = [flags.delta] if flags.delta else stored
        if not files:
            raise InputError("There is no perturbation. Give --delta, or run saecli attack first.")
        if len(files) > 1 and (flags.target or flags.eps or flags.baseline):
            raise InputError(f"The run has {len(files)} perturbations. Choose one with --delta.")
        asks_only_accuracy = gate.rate_limits.keys() == {"min_robust_accuracy"} and not (
            flags.target or flags.protect or flags.baseline
        )
        perturbations = [
            load_perturbation(
                file,
                target=groups.one_target(flags),
                protect=flags.protect or (),
                untargeted=flags.untargeted or asks_only_accuracy,
                eps=flags.eps,
                pixel_range=flags.delta_range,
            )
            for file in files
        ]
        images = inputs.test_images()
        specs = inputs.models(images)
        kept = [*map(folder.result_of, files)] if folder and not flags.models else []
        for outputs in reports.values(), set(kept):
            inputs.require_kept(list(outputs), specs, *files)

        statuses = []
        for file, perturbation in zip(files, perturbations, strict=True):
            result = evaluate(
                specs,
                images,
                perturbation,
                settings,
                gate=gate,
                device=flags.device,
                listener=display,
            ).model_copy(update={"note": inputs.known.note})
            if folder and not flags.models:
                folder.keep(result)
            named = {
                kind: path.with_stem(f"{path.stem}-{file.stem}") if files[1:] else path
                for kind, path in reports.items()
            }
            publish(result_report(result), named, result.to_json)
            statuses += [result.verdict.status] if result.verdict else []
    raise Exit(EXIT_CODES[worst(statuses)])
