from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Context, Exit

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.options import option, settings_from
from saecli.cli.results import BAD_INPUT, CRASH
from saecli.report.terminal import line
from saecli.workflows.runner import Cluster
from saecli.workflows.sweep.settings import DEFAULT_FOLDER

_RAY = "On several machines"


def sweep(
    context: Context,
    grid_file: Annotated[Path, Argument(help="A TOML file; see examples/.", metavar="GRID")],
    out: Annotated[Path, option("For the work and the reports.", metavar="DIR")] = DEFAULT_FOLDER,
    overrides: Annotated[
        list[str] | None, option("Replace a setting of the grid.", "--set", metavar="KEY=VALUE")
    ] = None,
    dry_run: Annotated[bool, option("Only estimate the work.", "--dry-run")] = False,
    device: options.Device = "auto",
    ray: Annotated[
        str | None, option("Run on this Ray cluster.", metavar="ADDRESS", panel=_RAY)
    ] = None,
    cpus: Annotated[int | None, option("For each job. By default 1.", panel=_RAY)] = None,
    gpus: Annotated[
        float | None, option("For each job. By default 1, if there are any.", panel=_RAY)
    ] = None,
) -> None:
    """Train, attack and evaluate a whole grid of runs. Repeat the command to go on."""
    from saecli.workflows.sweep.grid import load_grid

    if ray is None and (cpus, gpus) != (None, None):
        raise InputError("--cpus and --gpus have no effect without --ray.")
    cluster = None if ray is None else settings_from(Cluster, context)
    grid = load_grid(grid_file, overrides or [])

    from saecli.report import terminal
    from saecli.report.dry_run import dry_run_report
    from saecli.report.sweep import write_sweep
    from saecli.workflows.sweep import sweep
    from saecli.workflows.sweep.cost import Estimate

    keep_freed_memory()
    with Display() as display:
        rows = sweep.sweep(
            grid, out, dry_run=dry_run, cluster=cluster, device=device, listener=display
        )
        if dry_run:
            with TemporaryDirectory() as scratch:
                estimate = Estimate(Path(scratch), device, display)
                estimate.include(rows)
    if dry_run:
        show(*terminal.written(dry_run_report(rows, estimate)))
        return
    report, written = write_sweep(grid, rows, out, grid_file.stem)
    show(*terminal.written(report))
    show(*(line(f"Wrote {path}.") for path in written), stderr=True)
    failures = [row.failure for row in rows if row.failure]
    for failure, count in Counter(failures).most_common():
        show(line(f"Error in {count} of {len(rows)} cells: {failure.text}", "red"), stderr=True)
    if failures:
        raise Exit(CRASH if any(failure.is_unexpected for failure in failures) else BAD_INPUT)
