from pathlib import Path
from typing import TYPE_CHECKING, Literal

from typer import Context

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.options import parse_options
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings, Probability
from saecli.cli import groups, options
from saecli.cli.console import Display, show
from saecli.cli.inputs import Inputs
from saecli.cli.options import option, settings_from
from saecli.common.names import listing
from saecli.encoders.specs import portable_clip
from saecli.report.terminal import facts

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet
    from saecli.perturbations.base import AnyPerturbation

_PARTS = "The parts of sae and sae-plus"
_BASELINES = "The baselines"


class Flags(groups.Threats, groups.Attacking, groups.Work, groups.ModelFlags):
    target: list[str] | None = option(
        "The class that images should become. Several: a,b or all.", metavar="NAME"
    )
    eps: str = option("The budget per pixel: 32 or 32/255.", "32", metavar="N")
    model: Path | None = option(
        "f_1, or a folder or sequence file that starts with it.", metavar="PATH"
    )
    labels: Path | None = options.LABELS
    method: str | None = option(
        f"{', '.join(ATTACKS)}. By default sae; sae-plus is stronger.", metavar="ATTACK"
    )
    out: Path | None = option(
        "A .safetensors file (.onnx for a network), or a folder.", metavar="PATH"
    )
    dataset: str | None = option(
        "With --protect: its training split has the examples.",
        metavar="SOURCE",
        panel=groups.THREATS,
    )
    defense: Literal["jpeg", "bit-depth", "median", "smoothing", "none"] | None = option(
        "Adapt to it. By default, the one that the model declares.", panel=groups.THREATS
    )
    steps: int | None = option("In place of the preset's.", panel=options.ATTACKS)
    batch_size: int | None = option("In place of the preset's.", panel=options.ATTACKS)
    attack_options: list[str] | None = option(
        "A plug-in attack's setting.",
        metavar="NAME=VALUE",
        panel=options.ATTACKS,
        names=["--option"],
    )
    clip_weight: float = option("0 switches the CLIP term off.", 1, panel=_PARTS)
    surrogate_weight: float = option("0 switches f_1's term off.", 1, panel=_PARTS)
    look_alike_weight: float = option("sae-plus: of the push from look-alikes.", 1, panel=_PARTS)
    colour_weight: float = option("sae-plus: of the colour penalty.", 1, panel=_PARTS)
    bce: Probability | None = option("What f_1's term is taken on. Usually softmax.", panel=_PARTS)
    filter: bool = option("Drop images close to the target.", True, panel=_PARTS)
    sigma: float | None = option(
        "The filter's highest cosine. By default 0.7 or more.", panel=_PARTS
    )
    augment: bool | None = option("Rotate, scale, shift, flip and patch.", panel=_PARTS)
    width: float | None = option("Of the trained networks; 1 is as published.", panel=_BASELINES)
    guides: str | None = option(
        "Public pictures of the target, for aim and gaker.", metavar="SOURCE", panel=_BASELINES
    )


def attack(context: Context, flags: Flags) -> None:
    """Make a perturbation against the first model. Repeat it to resume."""
    from saecli.attacks.targets import goals_to_attack, later_labels, learned_classes
    from saecli.data.loading import portable

    keep_freed_memory()
    with Display() as display:
        inputs = Inputs(context, [flags.model] if flags.model else None, display)
        folder, known, out = inputs.folder, inputs.known, flags.out
        defaults = {"clip": flags.clip or known.clip, "preset": flags.preset or known.preset}
        given = parse_options(flags.attack_options or ())
        settings = settings_from(AttackSettings, context, target=None, options=given, **defaults)
        goals_to_attack(flags.target or (), settings.other_goals)
        models = inputs.models()
        classes = learned_classes(models[0])
        goals = goals_to_attack(flags.target or (), settings.other_goals, classes)
        if out and not out.is_dir() and (out.suffix or len(goals) == 1):
            if out.suffix != (suffix := settings.traits.suffix):
                raise InputError(f"--out {out} must end in {suffix}, or be an existing folder.")
            inputs.require_kept([out], models[:1], *(own.path for own in models))
        images, guides = _own_images(flags, settings, inputs), flags.guides
        pictures = inputs.public_images(guides, "--guides", known.dataset) if guides else None

        from saecli.attacks.attack import attack_each
        from saecli.attacks.attacker import Attacker

        later, is_informed = later_labels(models), bool(flags.informed and not settings.examples)
        attacker = Attacker(models[0], images, later, pictures, flags.device, display, is_informed)
        place = out or (folder.perturbations if folder else Path())
        for made in attack_each(attacker, settings, goals, place):
            show(facts(_summary(made)), *[""] * (len(goals) > 1))
    if folder:  # the first ones given stay; later flags, and --clip none, are for one call
        clip = flags.clip and settings.uses_clip and portable_clip(flags.clip)
        folder.remember(
            pood=known.pood or (flags.pood and portable(flags.pood)),
            clip=known.clip or clip or None,
        )


def _own_images(flags: Flags, settings: AttackSettings, inputs: Inputs) -> "ImageSet":
    if flags.informed:
        return inputs.public_images(flags.informed, "--informed")
    # An attack on each image only needs some to check its surrogate on.
    if not settings.examples and not (flags.per_image and flags.dataset):
        public = flags.pood or inputs.known.pood or DEFAULT_POOD
        return inputs.public_images(public, "--pood", inputs.known.dataset)
    source = inputs.dataset
    if flags.per_image:
        return inputs.public_images(source, "--dataset")
    if (examples := inputs.training_images()) is None:
        raise InputError(
            f"{source} has no training split, and an attack never trains on the images that it is "
            f"scored on. Give other images of {listing(settings.examples)} with --informed."
        )
    return examples


def _summary(perturbation: "AnyPerturbation") -> list[tuple[str, str]]:
    from saecli.report import wording

    norms = wording.gradient_norms(perturbation.facts).items()
    success = perturbation.facts.pood_success
    rows = [
        ("Perturbation", perturbation.name),
        ("Attack", wording.attack_name(perturbation.facts)),
        ("Success on its own images", "" if success is None else wording.percent(success)),
        ("Median gradient norm", ", ".join(f"{term} {norm:.3g}" for term, norm in norms)),
        ("Time", f"{perturbation.facts.seconds:.0f} s"),
    ]
    return [(name, value) for name, value in rows if value]
