from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Context

from cil_export.common.allocator import keep_freed_memory
from cil_export.common.errors import InputError
from cil_export.common.events import Listener
from cil_export.common.options import parse_options
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings, Probability
from saecli.cli import groups, options
from saecli.cli.console import Display, show
from saecli.cli.locations import (
    files_read,
    locate,
    public_images,
    remembered,
    require_dataset,
    training_images,
)
from saecli.cli.options import option, settings_from
from saecli.common.names import listing
from saecli.common.outputs import require_writable
from saecli.encoders.specs import portable_clip
from saecli.report.terminal import facts
from saecli.workflows.run_folder import Remembered

if TYPE_CHECKING:
    from saecli.data.dataset import ImageSet
    from saecli.perturbations.base import AnyPerturbation

_PARTS = "The parts of sae and sae-plus"
_BASELINES = "The baselines"


@dataclass(kw_only=True)
class Flags(groups.Threats, groups.Attacking, groups.Work, groups.ModelFlags):
    target: Annotated[
        list[str] | None,
        option("The class that images should become. Several: a,b or all.", metavar="NAME"),
    ] = None
    eps: Annotated[str, option("The budget per pixel: 32 or 32/255.", metavar="N")] = "32"
    model: Annotated[
        Path | None,
        option("f_1, or a folder or sequence file that starts with it.", metavar="PATH"),
    ] = None
    labels: options.Labels = None
    method: Annotated[
        str | None,
        option(f"{', '.join(ATTACKS)}. By default sae; sae-plus is stronger.", metavar="ATTACK"),
    ] = None
    out: Annotated[
        Path | None,
        option("A .safetensors file (.onnx for a network), or a folder.", metavar="PATH"),
    ] = None
    dataset: Annotated[
        str | None,
        option(
            "With --protect: its training split has the examples.",
            metavar="SOURCE",
            panel=groups.THREATS,
        ),
    ] = None
    defense: Annotated[
        Literal["jpeg", "bit-depth", "median", "smoothing", "none"] | None,
        option("Adapt to it. By default, the one that the model declares.", panel=groups.THREATS),
    ] = None
    steps: Annotated[int | None, option("In place of the preset's.", panel=options.ATTACKS)] = None
    batch_size: Annotated[
        int | None, option("In place of the preset's.", panel=options.ATTACKS)
    ] = None
    attack_options: Annotated[
        list[str] | None,
        option(
            "A plug-in attack's setting.", "--option", metavar="NAME=VALUE", panel=options.ATTACKS
        ),
    ] = None
    clip_weight: Annotated[float, option("0 switches the CLIP term off.", panel=_PARTS)] = 1
    surrogate_weight: Annotated[float, option("0 switches f_1's term off.", panel=_PARTS)] = 1
    look_alike_weight: Annotated[
        float, option("sae-plus: of the push from look-alikes.", panel=_PARTS)
    ] = 1
    colour_weight: Annotated[float, option("sae-plus: of the colour penalty.", panel=_PARTS)] = 1
    bce: Annotated[
        Probability | None, option("What f_1's term is taken on. Usually softmax.", panel=_PARTS)
    ] = None
    filter: Annotated[bool, option("Drop images close to the target.", panel=_PARTS)] = True
    sigma: Annotated[
        float | None, option("The filter's highest cosine. By default 0.7 or more.", panel=_PARTS)
    ] = None
    augment: Annotated[
        bool | None, option("Rotate, scale, shift, flip and patch.", panel=_PARTS)
    ] = None
    width: Annotated[
        float | None, option("Of the trained networks; 1 is as published.", panel=_BASELINES)
    ] = None
    guides: Annotated[
        str | None,
        option(
            "Public pictures of the target, for aim and gaker.", metavar="SOURCE", panel=_BASELINES
        ),
    ] = None


def attack(context: Context, flags: Flags) -> None:
    """Make a perturbation against the first model. Repeat it to resume."""
    from saecli.attacks.targets import goals_to_attack, later_labels, learned_classes
    from saecli.data.loading import portable
    from saecli.models.sequence import find_models
    from saecli.models.spec import ModelIO

    keep_freed_memory()
    with Display() as display:
        paths, folder = locate([flags.model] if flags.model else [], flags.run, display)
        known, out = remembered(folder), flags.out
        defaults = {"clip": flags.clip or known.clip, "preset": flags.preset or known.preset}
        given = parse_options(flags.attack_options or ())
        settings = settings_from(AttackSettings, context, target=None, options=given, **defaults)
        goals_to_attack(flags.target or (), settings.other_goals)
        models = find_models(*paths, labels=flags.labels, io=settings_from(ModelIO, context))
        classes = learned_classes(models[0])
        goals = goals_to_attack(flags.target or (), settings.other_goals, classes)
        if out and not out.is_dir() and (out.suffix or len(goals) == 1):
            if out.suffix != (suffix := settings.traits.suffix):
                raise InputError(f"--out {out} must end in {suffix}, or be an existing folder.")
            require_writable(
                [out], [*files_read(context, models[:1]), *(own.path for own in models)]
            )
        images, guides = _own_images(flags, settings, known, classes, display), flags.guides
        pictures = public_images(guides, "--guides", [known.dataset], display) if guides else None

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


def _own_images(
    flags: Flags,
    settings: AttackSettings,
    known: Remembered,
    classes: Sequence[str],
    listener: Listener,
) -> "ImageSet":
    if flags.informed:
        return public_images(flags.informed, "--informed", [], listener)
    # An attack on each image only needs some to check its surrogate on.
    if not settings.examples and not (flags.per_image and flags.dataset):
        public = flags.pood or known.pood or DEFAULT_POOD
        return public_images(public, "--pood", [known.dataset], listener)
    source = require_dataset(flags.dataset, known)
    if flags.per_image:
        return public_images(source, "--dataset", [], listener)
    if (examples := training_images(source, known, listener, lambda: classes)) is None:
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
