from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from typer import Context, Exit

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.settings import DeviceChoice
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.options import argument, option, settings_from, switch
from saecli.cli.results import BAD_INPUT, CRASH
from saecli.report.terminal import line
from saecli.workflows.runner import Cluster
from saecli.workflows.sweep.settings import DEFAULT_FOLDER

_RAY = "On several machines"


class Flags:
    grid_file: Path = argument("A TOML file; see examples/.", ..., metavar="GRID")
    out: Path = option("For the work and the reports.", DEFAULT_FOLDER, metavar="DIR")
    overrides: list[str] | None = option(
        "Replace a setting of the grid.", metavar="KEY=VALUE", names=["--set"]
    )
    dry_run: bool = switch("Only estimate the work.")
    device: DeviceChoice = options.DEVICE
    ray: str | None = option("Run on this Ray cluster.", metavar="ADDRESS", panel=_RAY)
    cpus: int | None = option("For each job. By default 1.", panel=_RAY)
    gpus: float | None = option("For each job. By default 1, if there are any.", panel=_RAY)


def sweep(context: Context, flags: Flags) -> None:
    """Train, attack and evaluate a whole grid of runs. Repeat the command to go on."""
    from saecli.workflows.sweep.grid import load_grid

    if flags.ray is None and (flags.cpus, flags.gpus) != (None, None):
        raise InputError("--cpus and --gpus have no effect without --ray.")
    cluster = None if flags.ray is None else settings_from(Cluster, context)
    grid = load_grid(flags.grid_file, flags.overrides or [])

    from saecli.report import terminal
    from saecli.report.dry_run import dry_run_report
    from saecli.report.sweep import write_sweep
    from saecli.workflows.sweep import sweep
    from saecli.workflows.sweep.cost import Estimate

    keep_freed_memory()
    with Display() as display:
        rows = sweep.sweep(
            grid,
            flags.out,
            dry_run=flags.dry_run,
            cluster=cluster,
            device=flags.device,
            listener=display,
        )
        if flags.dry_run:
            with TemporaryDirectory() as scratch:
                estimate = Estimate(Path(scratch), flags.device, display)
                estimate.include(rows)
    if flags.dry_run:
        show(*terminal.written(dry_run_report(rows, estimate)))
        return
    report, written = write_sweep(grid, rows, flags.out, flags.grid_file.stem)
    show(*terminal.written(report))
    show(*(line(f"Wrote {path}.") for path in written), stderr=True)
    failures = [row.failure for row in rows if row.failure]
    for failure, count in Counter(failures).most_common():
        show(line(f"Error in {count} of {len(rows)} cells: {failure.text}", "red"), stderr=True)
    if failures:
        raise Exit(CRASH if any(failure.is_unexpected for failure in failures) else BAD_INPUT)
