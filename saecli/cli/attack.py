from pathlib import Path
from typing import Annotated

from typer import Context

from cil_export.allocator import keep_freed_memory
from cil_export.errors import InputError
from cil_export.settings import Wrapper
from saecli.attacks.settings import DEFAULT_CLIP, AttackName, AttackSettings, Probability
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.locations import locate
from saecli.cli.options import option, settings_from
from saecli.outputs import require_writable
from saecli.report.terminal import facts
from saecli.run_folder import Remembered

DEFAULT_POOD = "tiny-imagenet"
_PARTS = "SAE's parts"
_POOD = "Public out-of-distribution (POOD) images"


def attack(
    context: Context,
    target: Annotated[str, option("The class that images should become.", metavar="NAME")],
    eps: Annotated[str, option("The budget per pixel: 32 or 32/255.", metavar="N")] = "32",
    model: Annotated[
        Path | None,
        option("f_1, or a folder or sequence file that starts with it.", metavar="PATH"),
    ] = None,
    labels: options.Labels = None,
    clip: Annotated[
        str | None,
        option(
            f"ARCH:TAG, hf-hub:…, local-dir:… or none. By default {DEFAULT_CLIP}.", metavar="SPEC"
        ),
    ] = None,
    method: Annotated[AttackName, option("The attack.")] = "sae",
    preset: options.PresetOption = None,
    steps: Annotated[int | None, option("In place of the preset's.")] = None,
    batch_size: Annotated[int | None, option("In place of the preset's.")] = None,
    micro_batch: Annotated[int, option("Images in memory at once.")] = 32,
    seed: Annotated[int, option("For the start, the batches and the augmentation.")] = 0,
    defense: Annotated[Wrapper | None, option("Adapt to this defense.")] = None,
    out: Annotated[Path | None, option("A .safetensors file, or a folder.", metavar="PATH")] = None,
    run: options.Run = None,
    device: options.Device = "auto",
    pood: Annotated[
        str | None,
        option(f"As --dataset. By default {DEFAULT_POOD}.", metavar="SOURCE", panel=_POOD),
    ] = None,
    pood_images: Annotated[int | None, option("Use at most this many.", panel=_POOD)] = None,
    pood_keep: Annotated[
        list[str] | None, option("Keep this class despite its name.", metavar="NAME", panel=_POOD)
    ] = None,
    pood_drop: Annotated[
        list[str] | None, option("Drop this class too.", metavar="NAME", panel=_POOD)
    ] = None,
    clip_weight: Annotated[float, option("0 switches the CLIP term off.", panel=_PARTS)] = 1,
    surrogate_weight: Annotated[float, option("0 switches f_1's term off.", panel=_PARTS)] = 1,
    bce: Annotated[Probability, option("What f_1's term is taken on.", panel=_PARTS)] = "sigmoid",
    filter: Annotated[bool, option("Drop images close to the target.", panel=_PARTS)] = True,
    sigma: Annotated[float, option("The filter's highest cosine.", panel=_PARTS)] = 0.7,
    augment: Annotated[bool, option("Rotate, scale, shift, flip and patch.", panel=_PARTS)] = True,
    trust_clip: Annotated[
        bool, option("Go on if CLIP fails its self-check.", "--trust-clip", panel=_PARTS)
    ] = False,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    bgr: options.Bgr = None,
    layout: options.Layout = None,
    size: options.Size = None,
    output: options.Output = None,
    features: options.Features = None,
) -> None:
    """Make a universal, targeted perturbation against the first model. Repeat it to resume."""
    from saecli.data.loading import load_images, portable
    from saecli.models.sequence import find_models
    from saecli.models.spec import Feeding
    from saecli.report import wording

    keep_freed_memory()
    with Display() as display:
        paths, folder = locate([model] if model else [], run, display)
        known = folder.remembered() if folder else Remembered()
        settings = settings_from(
            AttackSettings, context, clip=clip or known.clip, preset=preset or known.preset
        )
        if out and not out.is_dir():
            if out.suffix != ".safetensors":
                raise InputError(f"--out {out} must end in .safetensors, or be an existing folder.")
            require_writable([out])
        models = find_models(*paths, labels=labels, feeding=settings_from(Feeding, context))
        source = pood or known.pood or DEFAULT_POOD
        if portable(source) == known.dataset:
            raise InputError(f"{source} is what the models learned. Give other images as --pood.")
        images = load_images(source, "train", listener=display)

        from saecli.attacks.attack import attack

        perturbation = attack(
            models[0],
            images,
            settings,
            future_labels=[name for later in models[1:] for name in later.labels or ()],
            out=out or (folder.perturbations if folder else Path()),
            device=device,
            listener=display,
        )
    if folder:  # the first ones given stay; later flags, and --clip none, are for one call
        folder.remember(
            pood=known.pood or (pood and portable(pood)),
            clip=known.clip or (_portable_clip(clip) if clip and settings.uses_clip else None),
        )
    norms = wording.gradient_norms(perturbation.provenance).items()
    summary = [
        ("Perturbation", perturbation.name),
        ("Attack", wording.attack_name(perturbation.provenance)),
        ("Success on POOD images", wording.percent(perturbation.provenance["pood_success"])),
        ("Median gradient norm", ", ".join(f"{term} {norm:.3g}" for term, norm in norms)),
        ("Time", f"{perturbation.provenance['seconds']:.0f} s"),
    ]
    show(facts(summary))


def _portable_clip(spec: str) -> str:
    kind, _, place = spec.partition(":")
    return f"{kind}:{Path(place).resolve()}" if place and Path(place).exists() else spec
