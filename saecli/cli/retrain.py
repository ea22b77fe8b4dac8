from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Context, Exit

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from saecli.cli import groups
from saecli.cli.auditing import AuditFlags
from saecli.cli.command_line import OUTPUTS, settings_in_force, suggested
from saecli.cli.config import AUDITS, FOR_RETRAINING
from saecli.cli.console import Display
from saecli.cli.inputs import Inputs
from saecli.cli.options import ATTACKS, is_typed, option, settings_from, several
from saecli.cli.results import EXIT_CODES, publish, report_paths
from saecli.judge.gate import WITHOUT_FORGETTING, Gate
from saecli.report.blocks import Block, Command, Paragraph
from saecli.workflows.retrain.settings import HardenSettings
from saecli.workflows.run_folder import RunFolder

if TYPE_CHECKING:
    from saecli.workflows.retrain.outcome import Retrained


class Flags(groups.Auditing):
    out: Path | None = option(
        "The new model. By default, in hardened/ or, for an update, among the releases.",
        metavar="FILE",
    )
    steps: int | None = option("The most training steps.", panel=ATTACKS)
    attack_steps: int | None = option("As an audit's --steps.", panel=ATTACKS, min=1)


class UpdateFlags(Flags):
    add: list[str] | None = several(
        "A class to learn. By default, all that the model lacks.", "CLASS"
    )


def harden(context: Context, flags: Flags) -> None:
    """Retrain the newest release until it meets an audit's limits."""
    _retrain(context, flags, None)


def update(context: Context, flags: UpdateFlags) -> None:
    """Teach the newest release new classes, and keep it within an audit's limits."""
    _retrain(context, flags, flags.add or [])


def _retrain(context: Context, flags: Flags, add: list[str] | None) -> None:
    from saecli.data.loading import held_out
    from saecli.workflows.retrain.publishing import complete, next_release

    keep_freed_memory()
    with Display() as display:
        inputs = Inputs(context, flags.models, display)
        paths, known = inputs.paths, inputs.known
        complete(paths[-1] if paths[-1].is_dir() else paths[-1].parent, display)
        asked = AuditFlags(context, flags, inputs, steps=flags.attack_steps)
        evaluation, *others = asked.evaluations.values()
        if others:
            raise InputError("A model is trained behind one --defense, not several.")
        train, test = inputs.split("train"), inputs.split("test")
        specs = inputs.models(test)
        newest = specs[-1].path
        out = flags.out or (Path("hardened", newest.name) if add is None else next_release(specs))
        inputs.require_kept([out], specs)
        if add is None and any(path.resolve() == out.resolve().parent for path in paths):
            raise InputError(f"{out} would be taken for a release. Write it to another folder.")

        from saecli.report.retrain import retrain_report
        from saecli.workflows.retrain import retrain

        work = RunFolder(retrain.work_folder(out))
        reports = {"html": work.path / "report.html"} | report_paths(flags)
        inputs.require_kept([*reports.values()], specs, out)
        public, informed = asked.attackers_images(retrain.limits_a_threat(asked.gate))
        job = retrain.harden if add is None else partial(retrain.update, add=add)
        settings = settings_from(HardenSettings, context, **context.meta.get(FOR_RETRAINING, {}))
        gate = asked.gate
        if add is None:  # its own flags compare with the original, not the release before
            gate = settings_from(Gate, context, **WITHOUT_FORGETTING | context.meta.get(AUDITS, {}))
        retrained = job(
            *(specs, train, test, public, asked.attack, out),
            *(settings, asked.settings_now()),
            gate=gate,
            evaluation=evaluation,
            informed=informed,
            device=flags.device,
            listener=display,
        )
    # So that a later audit of a data set without splits scores none of the training images.
    fifth = held_out(inputs.dataset, known.held_out)
    work.remember(
        **known.model_dump() | {"dataset": None, "held_out": fifth.fingerprint if fifth else None}
    )
    if add is not None and retrained.path == out:  # as the next audit will find them
        is_alone = paths[-1].is_dir() and not (flags.out or out.is_relative_to(paths[-1]))
        if is_alone or paths[-1].suffix.lower() == ".onnx":
            inputs.paths.append(out)
        paths = inputs.paths if inputs.models(test)[-1].path.resolve() == out.resolve() else []
    steps = _next_steps(context, retrained, paths, inputs.dataset, work.path if fifth else None)
    publish(
        retrain_report(retrained, settings_in_force(context), steps), reports, retrained.to_json
    )
    raise Exit(EXIT_CODES[retrained.status])


def _next_steps(
    context: Context, retrained: "Retrained", paths: Sequence[Path], source: str, run: Path | None
) -> list[Block]:
    """After an update, `paths` end in the new release, or there are none."""
    if retrained.accuracy is None:
        return []
    path, original = retrained.path, retrained.original
    changes: dict[str, object] = {"run": run} if run else {}
    if context.params["attack_steps"]:
        changes["steps"] = context.params["attack_steps"]
    if not context.params["dataset"]:
        changes["dataset"] = source
    own = "steps", *(() if retrained.added else WITHOUT_FORGETTING)
    gate = partial(suggested, context, "audit", (*OUTPUTS, *own), **changes)
    in_place = Command("To audit it again", gate(models=[retrained.sequence]))
    if retrained.status != "passed":
        steps: list[Block] = [Paragraph(f"Don't ship {path}."), in_place]
        if retrained.largest_eps:
            again = suggested(context, context.info_name or "", eps=[retrained.largest_eps])
            steps.append(Command(f"To train for ε {retrained.largest_eps}", again))
        return steps
    if retrained.added and paths:
        return [
            Paragraph(f"Wrote {path}, which is now the newest release."),
            Command(
                "To audit it again", gate(models=paths) if is_typed(context, "models") else gate()
            ),
        ]
    where = (
        f"after {original}, as the newest release"
        if retrained.added
        else f"in the place of {original}"
    )
    return [
        Paragraph(f"Wrote {path}. It belongs {where}."),
        Command("Once it is there, your gate is", gate()),
        in_place,
    ]
