from pathlib import Path

from typer import Context

from cil_export.catalogue import METHODS
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.options import parse_options
from cil_export.common.settings import Defense, DeviceChoice, Preset
from cil_export.settings import RESNETS, Head, TrainSettings
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.options import option, settings_from
from saecli.report.terminal import line, table
from saecli.workflows.run_folder import DEFAULT_RUN, RunFolder

_SPLIT = "The split into tasks"
_NETWORK = "The network"


class Flags:
    dataset: str | None = options.DATASET
    method: str = option(f"{', '.join(METHODS)}.", "icarl", metavar="NAME")
    method_options: list[str] | None = option(
        "A plug-in method's setting.", metavar="NAME=VALUE", names=["--option"]
    )
    preset: Preset | None = options.PRESET
    epochs: int | None = option("Epochs in every stage, in place of the preset's.")
    lr: float | None = option("The peak learning rate, in place of the preset's.")
    batch_size: int | None = option("In place of the preset's.")
    stop_after: int | None = option("Stop after this task; a later call goes on.", min=1)
    seed: int = option("For the weights and the batches.", 1)
    run: Path | None = options.RUN
    device: DeviceChoice = options.DEVICE
    tasks: int | None = option("By default 10.", panel=_SPLIT)
    initial_classes: int | None = option("Classes in the first task.", panel=_SPLIT)
    increment: int | None = option("Classes in each later task.", panel=_SPLIT)
    order_seed: int = option("Shuffles the classes.", 1993, panel=_SPLIT)
    class_order: Path | None = option(
        "The classes to learn, in order.", metavar="FILE", panel=_SPLIT
    )
    memory_size: int = option("Exemplars kept, over all classes.", 2000, panel=_SPLIT)
    backbone: str | None = option(
        f"{', '.join(RESNETS)}, or a pretrained timm:NAME. By default by image size.",
        metavar="NAME",
        panel=_NETWORK,
    )
    image_size: int | None = option("By default 32 or 224.", panel=_NETWORK)
    head: Head = option(
        "nme: nearest exemplar means. student: FOSTER's compressed network.",
        "linear",
        panel=_NETWORK,
    )
    defense: Defense | None = option("Train with a defense.", panel=_NETWORK)


def train_cil(context: Context, flags: Flags) -> None:
    """Train a class-incremental sequence. Repeat the command to resume it."""
    folder = RunFolder(flags.run or DEFAULT_RUN)
    remembered = folder.remembered()
    dataset = flags.dataset or remembered.dataset
    if not dataset:
        raise InputError("Say what to train on with --dataset, such as --dataset cifar100.")
    show(line(f"Loading torch and reading {dataset}. An estimate follows."), stderr=True)
    from saecli.report.wording import percent
    from saecli.workflows import training

    keep_freed_memory()
    settings = settings_from(
        TrainSettings,
        context,
        preset=flags.preset or remembered.preset,
        options=parse_options(flags.method_options or ()),
        class_order=flags.class_order and training.read_class_order(flags.class_order),
    )
    with Display() as display:
        trained = training.train_cil(
            dataset,
            settings,
            run=folder.path,
            stop_after=flags.stop_after,
            device=flags.device,
            listener=display,
        )
    rows = [
        (str(task + 1), str(trained.plan.classes_after(task)), percent(accuracy))
        for task, accuracy in enumerate(trained.accuracies)
    ]
    show(
        table(("Task", "Classes", "Accuracy"), rows),
        line(f"Average incremental accuracy {percent(trained.average_accuracy)}", "bold"),
    )
    show(line(f"Next: saecli export{f' --run {flags.run}' if flags.run else ''}"), stderr=True)
