from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Exit

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from saecli.cli import groups
from saecli.cli.audit_output import show_grid, show_verdict, write_reports
from saecli.cli.auditing import Request, attackers_images
from saecli.cli.command_line import OUTPUTS, typed_command
from saecli.cli.console import Display, show
from saecli.cli.locations import locate, remembered, require_dataset
from saecli.cli.options import ATTACKS, option, settings_from
from saecli.cli.results import EXIT_CODES, show_checks
from saecli.common.outputs import require_writable
from saecli.report.terminal import COLOURS, line
from saecli.workflows.retrain.settings import HardenSettings
from saecli.workflows.run_folder import RunFolder

SCORED_IMAGES = 2000


@dataclass(kw_only=True)
class Flags(groups.Auditing):
    out: Annotated[Path, option("The hardened model.", metavar="FILE")]
    steps: Annotated[int | None, option("Of the training, at most.")] = None
    max_accuracy_drop: Annotated[str | None, groups.limit("By default 0.03.", None)] = None
    attack_steps: Annotated[int | None, option("As an audit's --steps.", panel=ATTACKS, min=1)] = (
        None
    )


def harden(context: Context, flags: Flags) -> None:
    """Fine-tune the newest model against an audit's threats, until it meets the limits."""
    from saecli.data.loading import held_out, load_images
    from saecli.models.sequence import find_models, model_classes
    from saecli.models.spec import ModelIO

    keep_freed_memory()
    if (out := flags.out).suffix.lower() != ".onnx":
        raise InputError(f"--out {out} must end in .onnx.")
    with Display() as display:
        paths, folder = locate(flags.models or [], flags.run, display)
        request = Request.of(context, flags, known := remembered(folder), steps=flags.attack_steps)
        evaluation, *others = request.evaluations.values()
        if others:
            raise InputError("A model is hardened behind one --defense, not several.")
        evaluation = evaluation.model_copy(update={"limit": flags.limit or SCORED_IMAGES})
        source, io = require_dataset(flags.dataset, known), settings_from(ModelIO, context)
        classes = partial(model_classes, paths, flags.labels)
        load = partial(load_images, source, hold_out=True, listener=display, model_classes=classes)
        train, test = load("train"), load("test")
        specs = find_models(*paths, labels=flags.labels, io=io, class_names=test.class_names)
        if any(path.is_dir() and path.resolve() == out.resolve().parent for path in paths):
            require_writable([out], [spec.path for spec in specs])
            raise InputError(f"{out} would be taken for a release. Write it to another folder.")

        from saecli.report import audit as reports
        from saecli.report import audit_tables, audit_wording
        from saecli.workflows.retrain.harden import harden, work_folder

        paths_by_kind = {"html": work_folder(out) / "report.html"} | flags.reports()
        require_writable([out, *paths_by_kind.values()], [flags.labels, *(s.path for s in specs)])
        public, informed = attackers_images(flags, source, known, display)
        hardened = harden(
            *(specs, train, test, public, request.attack, out),
            *(settings_from(HardenSettings, context), request.settings),
            gate=request.gate,
            evaluation=evaluation,
            informed=informed,
            device=flags.device,
            listener=display,
        )

    # So that a later audit of a data set without splits scores none of the training images.
    work, fifth = RunFolder(work_folder(out)), held_out(source)
    work.remember(held_out=fifth.fingerprint if fifth else None)
    changes = {"models": [hardened.sequence], "run": work.path, "steps": flags.attack_steps}
    changes |= {
        "dataset": source,
        "informed": flags.informed or source,  # or that audit's attacker would be weaker
        "pood": flags.pood or known.pood,
        "clip": flags.clip or known.clip,
    }
    again = typed_command(context, "audit", (*OUTPUTS, "labels", "leaked"), **changes)
    after, command, steps = hardened.after, typed_command(context), [("To audit it again", again)]
    write_reports(
        paths_by_kind,
        {
            "json": hardened.to_json,
            "html": lambda: reports.audit_html(after, command, steps, hardened),
            "junit": lambda: reports.audit_junit({"": after}, hardened.checks),
            "markdown": lambda: reports.audit_markdown(after, command, steps, hardened),
        },
    )
    show_grid(audit_tables.before_and_after(hardened))
    show("", line(audit_wording.hardening_title(hardened), f"bold {COLOURS[hardened.status]}"))
    show_verdict(after)
    show_checks(hardened.checks)
    advice = "Wrote" if hardened.status == "passed" else "Don't ship"
    show(line(f"{advice} {hardened.path}.", "bold"), line(f"{steps[0][0]}: {again}"))
    raise Exit(EXIT_CODES[hardened.status])
