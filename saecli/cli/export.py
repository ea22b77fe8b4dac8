from functools import partial
from pathlib import Path

from typer import Context

from cil_export.common.errors import InputError
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.options import argument, is_typed, option, settings_from, switch
from saecli.report.terminal import line, table
from saecli.workflows.run_folder import DEFAULT_RUN, RunFolder

_fact = partial(option, panel="What a PyCIL checkpoint doesn't say")


class Flags:
    checkpoints: list[Path] | None = argument(
        "With --from-pycil: checkpoints, or a folder of them."
    )
    from_pycil: bool = switch("Convert PyCIL's checkpoints instead of the run's.")
    run: Path | None = options.RUN
    dataset: str | None = _fact("Names the classes, and checks the accuracy.", metavar="SOURCE")
    class_order: Path | None = _fact(
        "The classes in the order learned.", metavar="FILE", names=["--labels", "--class-order"]
    )
    order_seed: int | None = _fact("Shuffled the classes. By default 1993.")
    method: str | None = _fact("For reports, where the keys don't tell.", metavar="NAME")
    initial_classes: int | None = _fact("For BiC, if tasks are left out.")
    increment: int | None = _fact("For BiC, if tasks are left out.")
    proxies: int | None = _fact("PODNet's, per class. By default 10.")
    image_size: int | None = _fact("32 or 224, by the network and the data.")
    mean: str | None = _fact("CIFAR-100's or ImageNet's, by size.", metavar="R,G,B")
    std: str | None = _fact("CIFAR-100's or ImageNet's, by size.", metavar="R,G,B")


def export(context: Context, flags: Flags) -> None:
    """Write one ONNX file per task, each checked against torch."""
    given = [name for name in context.params if is_typed(context, name)]
    if not flags.from_pycil and set(given) - {"run", "config"}:
        raise InputError("Without --from-pycil, export takes only --run.")
    if flags.from_pycil and not flags.checkpoints:
        raise InputError("Name the checkpoints: saecli export --from-pycil FOLDER.")
    from saecli.report.wording import percent
    from saecli.workflows import pycil, training

    with Display() as display:
        if not flags.checkpoints:
            show(
                *map(
                    line, training.export(RunFolder.find(flags.run, display).path, listener=display)
                )
            )
            return
        order = flags.class_order and training.read_class_order(flags.class_order)
        settings = settings_from(pycil.PyCilSettings, context, class_order=order)
        folder = RunFolder(flags.run or DEFAULT_RUN)
        models = pycil.import_pycil(flags.checkpoints, settings, folder, flags.dataset, display)
    rows = [(m.source.name, str(m.classes), percent(m.accuracy), str(m.path)) for m in models]
    show(table(("Checkpoint", "Classes", "Accuracy", "Model"), rows))
