from pathlib import Path
from typing import Annotated

from typer import Context

from cil_export.catalogue import METHODS
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.options import parse_options
from cil_export.common.settings import Defense
from cil_export.settings import RESNETS, Head, TrainSettings
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.options import option, settings_from
from saecli.report.terminal import line, table
from saecli.workflows.run_folder import DEFAULT_RUN, RunFolder

_SPLIT = "The split into tasks"
_NETWORK = "The network"


def train_cil(
    context: Context,
    dataset: options.Dataset = None,
    method: Annotated[str, option(f"{', '.join(METHODS)}.", metavar="NAME")] = "icarl",
    method_options: Annotated[
        list[str] | None, option("A plug-in method's setting.", "--option", metavar="NAME=VALUE")
    ] = None,
    preset: options.PresetOption = None,
    epochs: Annotated[
        int | None, option("Epochs in every stage, in place of the preset's.")
    ] = None,
    lr: Annotated[float | None, option("The peak learning rate, in place of the preset's.")] = None,
    batch_size: Annotated[int | None, option("In place of the preset's.")] = None,
    stop_after: Annotated[
        int | None, option("Stop after this task; a later call goes on.", min=1)
    ] = None,
    seed: Annotated[int, option("For the weights and the batches.")] = 1,
    run: options.Run = None,
    device: options.Device = "auto",
    tasks: Annotated[int | None, option("By default 10.", panel=_SPLIT)] = None,
    initial_classes: Annotated[
        int | None, option("Classes in the first task.", panel=_SPLIT)
    ] = None,
    increment: Annotated[int | None, option("Classes in each later task.", panel=_SPLIT)] = None,
    order_seed: Annotated[int, option("Shuffles the classes.", panel=_SPLIT)] = 1993,
    class_order: Annotated[
        Path | None, option("The classes to learn, in order.", metavar="FILE", panel=_SPLIT)
    ] = None,
    memory_size: Annotated[int, option("Exemplars kept, over all classes.", panel=_SPLIT)] = 2000,
    backbone: Annotated[
        str | None,
        option(
            f"{', '.join(RESNETS)}, or a pretrained timm:NAME. By default by image size.",
            metavar="NAME",
            panel=_NETWORK,
        ),
    ] = None,
    image_size: Annotated[int | None, option("By default 32 or 224.", panel=_NETWORK)] = None,
    head: Annotated[
        Head,
        option(
            "nme: nearest exemplar means. student: FOSTER's compressed network.", panel=_NETWORK
        ),
    ] = "linear",
    defense: Annotated[Defense | None, option("Train with a defense.", panel=_NETWORK)] = None,
) -> None:
    """Train a class-incremental sequence. Repeat the command to resume it."""
    folder = RunFolder(run or DEFAULT_RUN)
    remembered = folder.remembered()
    dataset = dataset or remembered.dataset
    if not dataset:
        raise InputError("Say what to train on with --dataset, such as --dataset cifar100.")
    show(line(f"Loading torch and reading {dataset}. An estimate follows."), stderr=True)
    from saecli.report.wording import percent
    from saecli.workflows import training

    keep_freed_memory()
    settings = settings_from(
        TrainSettings,
        context,
        preset=preset or remembered.preset,
        options=parse_options(method_options or ()),
        class_order=class_order and training.read_class_order(class_order),
    )
    with Display() as display:
        trained = training.train_cil(
            dataset,
            settings,
            run=folder.path,
            stop_after=stop_after,
            device=device,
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
    show(line(f"Next: saecli export{f' --run {run}' if run else ''}"), stderr=True)
