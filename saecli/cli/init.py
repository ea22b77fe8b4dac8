import json
import os
from pathlib import Path, PurePath
from string import Template
from typing import Any, Literal

from typer import Context

from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically
from saecli.attacks.settings import DEFAULT_POOD
from saecli.cli import groups, options, repository
from saecli.cli.config import DEFAULT_FILE
from saecli.cli.console import Display, show
from saecli.cli.inputs import Inputs
from saecli.cli.options import argument, is_typed, option, settings_from
from saecli.common.outputs import require_writable
from saecli.report.terminal import line, table
from saecli.workflows.audit.settings import DEFAULT_FOLDER

TEMPLATES = Path(__file__).parent / "templates"
WORKFLOW = Path(".github/workflows/robustness.yml")


class Flags(groups.Trusting, groups.ModelFlags):
    models: list[Path] = argument(
        "A folder of ONNX releases; or the files, oldest first.", ..., metavar="MODELS"
    )
    dataset: str | None = options.DATASET
    labels: Path | None = options.LABELS
    pood: str | None = options.POOD
    ci: Literal["github"] | None = option("Also write a workflow that runs the gate.")


def init(context: Context, flags: Flags) -> None:
    """Check your models and images, and write a saecli.toml with a first limit."""
    import tomlkit

    from saecli.judge.gate import Gate
    from saecli.models.sequence import WORK_SUFFIX
    from saecli.report.wording import percent

    written = [DEFAULT_FILE, WORKFLOW] if flags.ci else [DEFAULT_FILE]
    for path in written:
        if path.exists():
            raise InputError(
                f"{path} exists, and init overwrites nothing. Edit it, or move it away."
            )
    require_writable(written)
    with Display() as display:
        inputs = Inputs(context, flags.models, display)
        images = inputs.test_images()
        specs = inputs.models(images)
        if flags.pood:
            inputs.public_images(flags.pood, "--pood", inputs.dataset)

        from saecli.workflows.audit.preflight import check_setup

        releases, is_single_label = check_setup(
            specs, images, settings_from(Gate, context), display
        )
    typed = {
        name.replace("_", "-"): _as_toml(value)
        for name, value in context.params.items()
        if is_typed(context, name) and name not in ("ci", "config")
    }
    if is_single_label:  # so that a later release's scores can't put it in doubt
        typed["problem-type"] = "single-label"
    template = Template((TEMPLATES / DEFAULT_FILE).read_text(encoding="utf-8"))
    write_atomically(DEFAULT_FILE, template.substitute(inputs=tomlkit.dumps(typed)))
    installed = repository.installed_from()
    if flags.ci:
        text = (TEMPLATES / WORKFLOW.name).read_text(encoding="utf-8")
        text = text.replace("<source>", json.dumps(installed or ""))
        write_atomically(
            WORKFLOW, text.replace("<branch>", json.dumps(repository.default_branch()))
        )
    homes = {os.path.relpath(specs[-1].path.parent), "hardened"}  # of an update's or a hardening's
    work = [
        f"/{PurePath(home, '*' + WORK_SUFFIX).as_posix()}/"
        for home in sorted(homes)
        if ".." not in home
    ]
    if repository.ignore([f"{DEFAULT_FOLDER}/", ".saecli-cache/", *work]):
        written.append(repository.IGNORE_FILE)
    rows = [(model.path, str(model.classes), percent(model.clean_accuracy)) for model in releases]
    show(table(("Release, oldest first", "Classes", "Clean accuracy"), rows), "")
    show(*(line(f"Wrote {path}.") for path in written))
    if flags.ci and not installed:
        show(line(f"In {WORKFLOW}, set SAECLI_SOURCE to a wheel or a git URL of saecli."))
    if not flags.pood:
        show(line(f'The first audit downloads {DEFAULT_POOD}, unless you add pood = "FOLDER".'))
    show(line("Next: ").append(line("saecli audit", "bold")))


def _as_toml(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return _as_toml(value[0]) if len(value) == 1 else [*map(_as_toml, value)]
    return value if isinstance(value, bool | int | float) else str(value)
