from pathlib import Path

from typer import Context

from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically
from saecli.cli import options
from saecli.cli.console import show
from saecli.cli.options import argument, option
from saecli.cli.results import publish
from saecli.common.outputs import require_writable
from saecli.report.terminal import line

DEFAULT_PAGE = Path("saecli-report.html")


class Flags:
    results: list[Path] = argument("Files written by evaluate --json.", ...)
    name: list[str] | None = option("Once per result: its name in the legend.", metavar="NAME")
    html: Path | None = options.HTML
    figure: list[Path] | None = option(
        "Write the chart as .pdf, .svg or .png.", metavar="FILE", panel="Reports"
    )


def report(context: Context, flags: Flags) -> None:
    """Compare results on one chart. Without --html or --figure, write saecli-report.html."""
    from saecli.evaluation.result import load_result
    from saecli.report import charts
    from saecli.report.result import comparison_report, result_report

    stems = [path.stem for path in flags.results]
    names = flags.name or (
        stems if len(set(stems)) == len(stems) else [str(path) for path in flags.results]
    )
    if len(names) != len(flags.results) or len(set(names)) < len(names):
        raise InputError("Give each result once, and either no --name or a different one for each.")
    figures = {path: path.suffix.lower()[1:] for path in flags.figure or []}
    unknown = [path for path, kind in figures.items() if kind not in charts.FORMATS]
    if unknown:
        raise InputError(f"--figure {unknown[0]} must end in .pdf, .svg or .png.")
    page = flags.html or (None if figures else DEFAULT_PAGE)
    require_writable([page, *figures], flags.results)
    loaded = dict(zip(names, map(load_result, flags.results), strict=True))

    alone = loaded[names[0]] if len(loaded) == 1 else None
    for path, kind in figures.items():
        chart = charts.over_releases(alone) if alone else charts.comparison(loaded)
        write_atomically(path, charts.to_bytes(chart, kind))
        show(line(f"Wrote {path}."), stderr=True)
    shown = result_report(alone) if alone else comparison_report(loaded)
    publish(shown, {"html": page} if page else {})
