from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.report.terminal import line
from saecli.run_folder import RunFolder


def export(run: options.Run = None) -> None:
    """Write one ONNX file per task, each checked against torch."""
    from saecli import training

    with Display() as display:
        paths = training.export(RunFolder.find(run, display).path, listener=display)
    show(*map(line, paths))
