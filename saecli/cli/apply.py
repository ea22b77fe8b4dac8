from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from cil_export.common.errors import InputError
from saecli.cli import groups, options
from saecli.cli.console import Display, show
from saecli.cli.options import is_typed, option
from saecli.report.terminal import line


@dataclass(kw_only=True)
class Flags(groups.ForeignDelta):
    delta: Annotated[Path, option("The perturbation.", metavar="FILE")]
    out: Annotated[Path, option("A new or empty folder.", metavar="DIR")]
    source: Annotated[
        str | None, Argument(help="An image, or anything that --dataset takes.", metavar="IMAGES")
    ] = None
    dataset: options.Dataset = None
    limit: options.Limit = None
    seed: Annotated[int, option("For the sample.", min=0, max=2**32 - 1)] = 0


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
        target=flags.one_target() or "any",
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
