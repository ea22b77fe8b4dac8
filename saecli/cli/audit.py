from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Context, Exit

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.events import Message
from saecli.cli import groups
from saecli.cli.auditing import SEARCH, AuditFlags
from saecli.cli.command_line import OUTPUTS, settings_in_force, suggested
from saecli.cli.console import Display
from saecli.cli.inputs import Inputs
from saecli.cli.options import ATTACKS, WORK, is_typed, option
from saecli.cli.results import EXIT_CODES, publish, report_paths
from saecli.report.blocks import Command
from saecli.workflows.audit.settings import DEFAULT_FOLDER
from saecli.workflows.trainer.effort import LARGEST_TRAINED_EPS, USUAL_EPS

if TYPE_CHECKING:
    from saecli.workflows.audit.outcome import Audit


class Flags(groups.Auditing):
    steps: int | None = option(
        "At most, for each attack. By default, until it levels off.", panel=ATTACKS
    )
    out: Path = option("For each δ and result.", DEFAULT_FOLDER, metavar="DIR", panel=WORK)


def audit(context: Context, flags: Flags) -> None:
    """Attack a sequence of releases under a threat, and gate on the worst case."""
    keep_freed_memory()
    reports = {"html": flags.out / "report.html"} | report_paths(flags)
    audits: dict[str, Audit] = {}
    with Display() as display:
        inputs = Inputs(context, flags.models, display)
        request = AuditFlags(context, flags, inputs)
        gate, compares = request.gate, request.settings.compares
        request.settings.require_limit(gate)
        if compares and gate.baseline:
            raise InputError("--baseline compares with one audit, so give at most one --defense.")
        images = inputs.test_images()
        specs = inputs.models(images)
        inputs.require_kept([*reports.values(), flags.out / "results" / "_"], specs)
        public, informed = request.attackers_images()
        needs_examples = flags.backbone or (request.attack.examples and not flags.per_image)
        train = inputs.training_images() if needs_examples and not informed else None

        from saecli.report.audit import audit_report
        from saecli.report.defenses import defenses_report
        from saecli.workflows.audit.audit import audit
        from saecli.workflows.audit.outcome import defenses_json, overall_status

        for name, evaluation in request.evaluations.items():
            settings = request.settings_now(len(request.evaluations) - len(audits))
            if compares:
                display(Message(f"Defense: {name}."))
            audits[name] = audit(
                *(specs, images, public, request.attack, settings),
                gate=gate,
                evaluation=evaluation,
                informed=informed,
                train=train,
                out=flags.out,
                note=inputs.known.note,
                device=flags.device,
                listener=display,
            )

    command, status = settings_in_force(context), overall_status(audits)
    if compares:
        publish(defenses_report(audits, command), reports, partial(defenses_json, audits))
    else:
        report = audit_report(audits[name], command, _next_steps(context, audits[name]))
        publish(report, reports, audits[name].to_json)
    raise Exit(EXIT_CODES[status or "passed"])


def _next_steps(context: Context, audit: "Audit") -> list[Command]:
    """After a failure, and only what can work."""
    from saecli.evaluation.result import release_names

    failed = [claim for claim in audit.claims if claim.status == "failed" and not claim.is_change]
    threats = [claim.threat for claim in failed if claim.threat]
    if not threats:
        return []
    steps, constraint = [], max((threat.constraint for threat in threats), key=lambda c: c.eps)
    if constraint.has_budget and not audit.searches:
        without = {*OUTPUTS, "fail_fast", "baseline", "tolerance"} - {"out"}
        search = suggested(context, "audit", without, eps=[f"{constraint.eps},{SEARCH}"])
        steps.append(Command("To find the smallest ε that breaks it", search))
    changes: dict[str, object] = {}
    purpose = "To train the newest release against it"
    if constraint.has_budget and constraint.eps > LARGEST_TRAINED_EPS:
        changes["eps"] = [USUAL_EPS]
        purpose = (
            f"Training can't hold ε {constraint.eps}. To make the newest release hold ε {USUAL_EPS}"
        )
    if is_typed(context, "steps"):
        changes["attack_steps"] = context.params["steps"]
    newest = release_names(tuple(model.path for model in audit.models))[-1]
    if (
        any(claim.release not in (None, newest) for claim in failed)
        and not context.params["max_sasr"]
    ):
        changes["judge"] = "last"  # training can't mend the older ones
    harden = suggested(context, "harden", (*OUTPUTS, "steps", "fail_fast", "time_limit"), **changes)
    return [*steps, Command(purpose, harden)]
