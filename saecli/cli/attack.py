from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.settings import Wrapper
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings, Probability
from saecli.cli import options
from saecli.cli.console import Display, show
from saecli.cli.locations import locate, public_images
from saecli.cli.options import option, settings_from
from saecli.common.outputs import require_writable
from saecli.encoders.specs import portable_clip
from saecli.report.terminal import facts
from saecli.workflows.run_folder import Remembered

if TYPE_CHECKING:
    from saecli.perturbations.per_image import AnyPerturbation

_PARTS = "The parts of sae and sae-plus"
_BASELINES = "The baselines"


def attack(
    context: Context,
    target: Annotated[
        list[str],
        option("The class that images should become. Several: a,b or all.", metavar="NAME"),
    ],
    eps: Annotated[str, option("The budget per pixel: 32 or 32/255.", metavar="N")] = "32",
    model: Annotated[
        Path | None,
        option("f_1, or a folder or sequence file that starts with it.", metavar="PATH"),
    ] = None,
    labels: options.Labels = None,
    clip: options.Clip = None,
    method: Annotated[
        str, option(f"{', '.join(ATTACKS)}. sae-plus is the strongest.", metavar="ATTACK")
    ] = "sae",
    preset: options.PresetOption = None,
    steps: options.Steps = None,
    batch_size: Annotated[int | None, option("In place of the preset's.")] = None,
    micro_batch: options.MicroBatch = None,
    seed: Annotated[int, option("For the start, the batches and the augmentation.")] = 0,
    defense: Annotated[Wrapper | None, option("Adapt to this defense.")] = None,
    out: Annotated[
        Path | None,
        option("A .safetensors file (.onnx for a network), or a folder.", metavar="PATH"),
    ] = None,
    run: options.Run = None,
    device: options.Device = "auto",
    compile: options.Compile = False,
    clip_size: options.ClipSize = None,
    trust_clip: options.TrustClip = False,
    pood: options.Pood = None,
    pood_images: options.PoodImages = None,
    pood_keep: options.PoodKeep = None,
    pood_drop: options.PoodDrop = None,
    clip_weight: Annotated[float, option("0 switches the CLIP term off.", panel=_PARTS)] = 1,
    surrogate_weight: Annotated[float, option("0 switches f_1's term off.", panel=_PARTS)] = 1,
    look_alike_weight: Annotated[
        float, option("sae-plus: of the push from look-alikes.", panel=_PARTS)
    ] = 1,
    colour_weight: Annotated[float, option("sae-plus: of the colour penalty.", panel=_PARTS)] = 1,
    bce: Annotated[Probability, option("What f_1's term is taken on.", panel=_PARTS)] = "sigmoid",
    filter: Annotated[bool, option("Drop images close to the target.", panel=_PARTS)] = True,
    sigma: Annotated[float, option("The filter's highest cosine.", panel=_PARTS)] = 0.7,
    augment: Annotated[bool, option("Rotate, scale, shift, flip and patch.", panel=_PARTS)] = True,
    width: Annotated[
        float | None, option("Of the trained networks; 1 is as published.", panel=_BASELINES)
    ] = None,
    guides: Annotated[
        str | None,
        option(
            "Public pictures of the target, for aim and gaker.", metavar="SOURCE", panel=_BASELINES
        ),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    bgr: options.Bgr = None,
    layout: options.Layout = None,
    size: options.Size = None,
    resize: options.ResizeOption = None,
    crop: options.Crop = None,
    interpolation: options.InterpolationOption = None,
    output: options.Output = None,
    features: options.Features = None,
) -> None:
    """Make a targeted perturbation against the first model. Repeat it to resume."""
    from saecli.attacks.targets import expand_targets, later_labels, learned_classes
    from saecli.data.loading import portable
    from saecli.models.sequence import find_models
    from saecli.models.spec import ModelIO

    keep_freed_memory()
    with Display() as display:
        paths, folder = locate([model] if model else [], run, display)
        known = folder.remembered() if folder else Remembered()
        settings = settings_from(
            AttackSettings,
            context,
            target=target[0],
            clip=clip or known.clip,
            preset=preset or known.preset,
        )
        models = find_models(*paths, labels=labels, io=settings_from(ModelIO, context))
        targets = expand_targets(target, learned_classes(models[0]))
        if out and not out.is_dir() and (out.suffix or len(targets) == 1):
            if out.suffix != (suffix := settings.traits.suffix):
                raise InputError(f"--out {out} must end in {suffix}, or be an existing folder.")
            require_writable([out], [spec.path for spec in models])
        images = public_images(
            pood or known.pood or DEFAULT_POOD, "--pood", [known.dataset], display
        )
        pictures = public_images(guides, "--guides", [known.dataset], display) if guides else None

        from saecli.attacks.attack import attack_each
        from saecli.attacks.attacker import Attacker

        attacker = Attacker(models[0], images, later_labels(models), pictures, device, display)
        place = out or (folder.perturbations if folder else Path())
        for found in attack_each(attacker, settings, targets, place):
            show(facts(_summary(found)), *[""] * (len(targets) > 1))
    if folder:  # the first ones given stay; later flags, and --clip none, are for one call
        folder.remember(
            pood=known.pood or (pood and portable(pood)),
            clip=known.clip or (portable_clip(clip) if clip and settings.uses_clip else None),
        )


def _summary(found: "AnyPerturbation") -> list[tuple[str, str]]:
    from saecli.report import wording

    norms = wording.gradient_norms(found.facts).items()
    success = found.facts.pood_success
    rows = [
        ("Perturbation", found.name),
        ("Attack", wording.attack_name(found.facts)),
        ("Success on POOD images", "" if success is None else wording.percent(success)),
        ("Median gradient norm", ", ".join(f"{term} {norm:.3g}" for term, norm in norms)),
        ("Time", f"{found.facts.seconds:.0f} s"),
    ]
    return [(name, value) for name, value in rows if value]
