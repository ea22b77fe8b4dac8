from pathlib import Path

from typer import Context

from cil_export.common.errors import InputError
from saecli.cli import groups, options
from saecli.cli.console import Display, show
from saecli.cli.options import argument, is_typed, option
from saecli.report.terminal import line


class Flags(groups.ForeignDelta):
    delta: Path = option("The perturbation.", ..., metavar="FILE")
    out: Path = option("A new or empty folder.", ..., metavar="DIR")
    source: str | None = argument("An image, or anything that --dataset takes.", metavar="IMAGES")
    dataset: str | None = options.DATASET
    limit: int | None = options.LIMIT
    seed: int = option("For the sample.", 0, min=0, max=2**32 - 1)


def apply(context: Context, flags: Flags) -> None:
    """Write perturbed images as PNG files, to test a deployed system of your own."""
    from saecli.data.loading import load_images
    from saecli.perturbations.files import load_perturbation
    from saecli.workflows.apply import write_perturbed

    if not (source := flags.source or flags.dataset) or (
        flags.source and is_typed(context, "dataset")
    ):
        raise InputError("Name the images once: as an argument, or with --dataset.")
    # The target plays no part in adding δ to an image.
    perturbation = load_perturbation(
        flags.delta,
        target=groups.one_target(flags) or "any",
        eps=flags.eps,
        pixel_range=flags.delta_range,
    )
    with Display() as display:
        chosen = load_images(source, listener=display).sample(flags.limit, flags.seed)
        write_perturbed(chosen, perturbation, flags.out, display)
    size = (
        "their own sizes"
        if perturbation.threat.channel.steps
        else "{1}×{0}".format(*perturbation.size)
    )
    show(line(f"Wrote {len(chosen):,} images of {size} to {flags.out}."))
