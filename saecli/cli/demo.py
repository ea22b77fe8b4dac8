from pathlib import Path
from typing import Annotated

from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.results import publish
from saecli.report.terminal import line
from saecli.workflows.run_folder import DEMO_RUN, RunFolder


def demo(
    run: Annotated[Path, options.option("The folder to write.", metavar="DIR")] = DEMO_RUN,
    device: options.Device = "auto",
) -> None:
    """Train, export, attack and evaluate in a built-in world of icons, with no download."""
    from saecli.demo.demo import run_demo
    from saecli.report.result import result_report, write_html

    folder = RunFolder(run)
    with Display() as display:
        result = run_demo(folder, device, display)
    folder.keep(result)
    write_html(result, run / "report.html")
    publish(result_report(result))
    flag = "" if run == DEMO_RUN else f" --run {run}"
    show(
        line(f"Report: {run / 'report.html'}", "bold"),
        line(f"Next: saecli attack --target tree --eps 32{flag}, then saecli evaluate{flag}"),
    )
