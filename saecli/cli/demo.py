from pathlib import Path

from typer import Context

from cil_export.common.settings import DeviceChoice
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.results import publish
from saecli.report.terminal import line
from saecli.workflows.run_folder import DEMO_RUN, RunFolder


class Flags:
    run: Path = options.option("The folder to write.", DEMO_RUN, metavar="DIR")
    device: DeviceChoice = options.DEVICE


def demo(context: Context, flags: Flags) -> None:
    """Train, export, attack and evaluate in a built-in world of icons, with no download."""
    from saecli.demo.demo import run_demo
    from saecli.report.result import result_report, write_html

    folder = RunFolder(flags.run)
    with Display() as display:
        result = run_demo(folder, flags.device, display)
    folder.keep(result)
    write_html(result, flags.run / "report.html")
    publish(result_report(result))
    flag = "" if flags.run == DEMO_RUN else f" --run {flags.run}"
    show(
        line(f"Report: {flags.run / 'report.html'}", "bold"),
        line(f"Next: saecli attack --target tree --eps 32{flag}, then saecli evaluate{flag}"),
    )
