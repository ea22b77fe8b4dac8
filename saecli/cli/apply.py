from pathlib import Path
from typing import Annotated

from typer import Argument

from cil_export.common.errors import InputError
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.options import option
from saecli.report.terminal import line


def apply(
    delta: Annotated[Path, option("The perturbation.", metavar="FILE")],
    out: Annotated[Path, option("A new or empty folder.", metavar="DIR")],
    images: Annotated[
        str | None, Argument(help="An image, or anything that --dataset takes.")
    ] = None,
    dataset: options.Dataset = None,
    target: options.Target = None,
    eps: options.Eps = None,
    delta_range: options.DeltaRange = "0,1",
    limit: options.Limit = None,
    seed: Annotated[int, option("For the sample.", min=0, max=2**32 - 1)] = 0,
) -> None:
    """Write perturbed images as PNG files, to test a deployed system of your own."""
    from saecli.data.loading import load_images
    from saecli.perturbations.files import load_perturbation
    from saecli.workflows.apply import write_perturbed

    if not (source := images or dataset) or (images and dataset):
        raise InputError("Name the images once: as an argument, or with --dataset.")
    # The target plays no part in adding δ to an image.
    perturbation = load_perturbation(
        delta, target=target or "any", eps=eps, pixel_range=delta_range
    )
    with Display() as display:
        chosen = load_images(source, listener=display).sample(limit, seed)
        write_perturbed(chosen, perturbation, out, display)
    height, width = perturbation.size
    show(line(f"Wrote {len(chosen):,} images of {width}×{height} to {out}."))
