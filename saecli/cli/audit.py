from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.locations import locate, public_images
from saecli.cli.options import option, settings_from
from saecli.cli.results import EXIT_CODES, show_result
from saecli.common.budget import parse_eps
from saecli.common.outputs import require_writable
from saecli.evaluation.settings import EvaluationSettings, Gate
from saecli.report.terminal import COLOURS, line, table
from saecli.workflows.run_folder import Remembered, images_to_test

DEFAULT_FOLDER = Path("sae-audit")


def _several(help: str, metavar: str) -> Any:
    return option(f"{help} Repeat the flag, or use commas.", metavar=metavar)


def audit(
    context: Context,
    models: options.Models = None,
    labels: options.Labels = None,
    dataset: options.Dataset = None,
    target: Annotated[list[str] | None, _several("By default all of f_1's.", "NAME")] = None,
    eps: Annotated[list[str] | None, _several("The budget. By default 32.", "N")] = None,
    limit: options.Limit = None,
    images: options.Images = "all",
    defense: options.Defense = None,
    smoothing_draws: options.SmoothingDraws = None,
    clip: options.Clip = None,
    preset: options.PresetOption = None,
    steps: options.Steps = None,
    micro_batch: options.MicroBatch = None,
    seed: Annotated[int, option("For the attacks, the sample and the noise.")] = 0,
    out: Annotated[Path, option("For each δ and result.", metavar="DIR")] = DEFAULT_FOLDER,
    run: options.Run = None,
    device: options.Device = "auto",
    compile: options.Compile = False,
    clip_size: options.ClipSize = None,
    trust_clip: options.TrustClip = False,
    max_asr: options.MaxAsr = None,
    max_sasr: options.MaxSasr = None,
    min_clean_accuracy: options.MinCleanAccuracy = None,
    allow_weak_attack: options.AllowWeakAttack = False,
    trust_preprocessing: options.TrustPreprocessing = False,
    json: options.Json = None,
    html: options.Html = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    pood: options.Pood = None,
    pood_images: options.PoodImages = None,
    pood_keep: options.PoodKeep = None,
    pood_drop: options.PoodDrop = None,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    bgr: options.Bgr = None,
    layout: options.Layout = None,
    size: options.Size = None,
    output: options.Output = None,
    features: options.Features = None,
) -> None:
    """Attack every class of the first model, measure each, and gate on the worst case."""
    from saecli.attacks.targets import ALL
    from saecli.models.sequence import find_models
    from saecli.models.spec import Feeding

    keep_freed_memory()
    budgets = sorted({parse_eps(part) for text in eps or ["32"] for part in text.split(",")})
    evaluation, gate = settings_from(EvaluationSettings, context), settings_from(Gate, context)
    html = html or out / "report.html"
    with Display() as display:
        paths, folder = locate(models or [], run, display)
        known = folder.remembered() if folder else Remembered()
        remembered = {"clip": clip or known.clip, "preset": preset or known.preset}
        per_case = {"target": ALL, "eps": None, "defense": None}
        attack = settings_from(AttackSettings, context, method="sae-plus", **remembered | per_case)
        specs = find_models(*paths, labels=labels, feeding=settings_from(Feeding, context))
        if not (source := dataset or known.dataset):
            raise InputError("Say which images to test on with --dataset.")
        inputs = [labels, *(spec.path for spec in specs)]
        require_writable([json, html, junit, markdown, out / "results" / "_"], inputs)
        test_images = images_to_test(source, known, display)
        public = pood or known.pood or DEFAULT_POOD
        public_set = public_images(public, "--pood", [source, known.dataset], display)

        from saecli.report import audit as reports
        from saecli.report.junit import render_junit
        from saecli.workflows.audit import audit

        found = audit(
            *(specs, test_images, public_set, attack, evaluation, gate),
            targets=target or [ALL],
            budgets=budgets,
            out=out,
            note=known.note,
            device=device,
            listener=display,
        )
    for path, render in (
        (json, found.to_json),
        (html, lambda: reports.audit_html(found)),
        (junit, lambda: render_junit(*found.results)),
        (markdown, lambda: reports.audit_markdown(found)),
    ):
        if path:
            write_atomically(path, render())
            show(line(f"Wrote {path}."), stderr=True)
    show_result(found.results[0], "The worst case: ")
    show("", table(reports.COLUMNS, reports.rows(found)), "")
    show(line(reports.title(found), f"bold {COLOURS.get(found.status or '', '')}"))
    if not found.status:
        show(line("No gate was asked for. --max-asr sets one.", "dim"))
    raise Exit(EXIT_CODES[found.status or "passed"])
