"""The groups of options that several commands take. Each is declared once, here."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from cil_export.common.errors import InputError
from cil_export.common.settings import SMOOTHING_DRAWS, DeviceChoice, Interpolation, Preset, Resize
from saecli.cli import options
from saecli.cli.options import ATTACKS, IMAGES, argument, option, several, switch
from saecli.encoders.specs import DEFAULT_CLIP
from saecli.evaluation.settings import ImageScope
from saecli.perturbations.kinds import PixelRange

THREATS = "Other threats"
LIMITS = "More limits: a rate is a fraction, such as 0.3, or 30%"
REPORTS = "More reports"


def limit(help: str, panel: str | None = LIMITS) -> Any:
    return option(help, metavar="RATE", panel=panel)


_override = partial(switch, panel="Accepting what a sanity check finds")
_pood = partial(option, panel="Public out-of-distribution (POOD) images")
_model = partial(option, panel="Other people's models: the input is (x·scale − mean)/std")


class Subjects:
    models: list[Path] | None = argument(
        "ONNX files, oldest first; a folder; or a sequence file.", metavar="MODELS"
    )
    labels: Path | None = options.LABELS
    dataset: str | None = options.DATASET
    limit: int | None = options.LIMIT


class Measuring:
    images: ImageScope = option(
        "seen: only the classes that a model has learned.", "all", panel=IMAGES
    )
    smoothing_draws: int | None = option(
        f"Votes under smoothing. By default {SMOOTHING_DRAWS}.", panel=IMAGES
    )


class Work:
    seed: int = option("For all that is random.", 0, panel=options.WORK)
    run: Path | None = options.RUN
    device: DeviceChoice = options.DEVICE


class Uploading:
    upload: str | None = option(
        "What a photo goes through: resize=256,jpeg=75.", metavar="STEPS", panel=THREATS
    )


class Threats(Uploading):
    protect: list[str] | None = several("Ask whether images of this class can slip past.", "CLASS")
    untargeted: bool = switch("Ask whether images can get any wrong answer.", panel=THREATS)
    patch: str | None = option("A sticker of this share of the area.", metavar="5%", panel=THREATS)
    per_image: bool = switch("Attack each image by itself.")
    informed: str | None = option(
        "Images like the task's, for the attacker.", metavar="SOURCE", panel=THREATS
    )


class Trusting:
    trust_preprocessing: bool = _override("Judge even if another preprocessing is better.")
    trust_target: bool = _override("Pass even if a class has no images, or isn't recognised.")
    trust_order: bool = _override("Take the models' order as it is given.")


class Limits(Trusting):
    max_asr: str | None = limit(
        "The most that an attack made on the first release may reach on a later one.", None
    )
    max_direct_asr: str | None = limit(
        "The most that an attack made on the newest release may reach.", None
    )
    max_evasion: str | None = limit("As --max-asr, with --protect.")
    max_direct_evasion: str | None = limit("As --max-direct-asr, with --protect.")
    min_robust_accuracy: str | None = limit(
        "The least accuracy that the newest release must keep under attack.", None
    )
    min_clean_accuracy: str | None = limit("For every model.")
    max_accuracy_drop: str | None = limit(
        "The most clean accuracy that the newest release may have lost."
    )
    max_recall_drop: str | None = limit("The same, for each class.")
    allow_weak_attack: bool = _override("Pass even if the attack may be weak.")
    max_sasr: str | None = limit("For the mean over the models.")
    judge: Literal["updates", "last"] = option(
        "last: only the release that ships.", "updates", panel=LIMITS
    )
    baseline: Path | None = option(
        "Fail if a rate has risen since this earlier --json.", metavar="FILE"
    )
    tolerance: str | None = limit("The rise allowed over it. By default 0.02.")


class Reports:
    html: Path | None = options.HTML
    json: Path | None = option("Write the result as JSON.", metavar="FILE")
    junit: Path | None = option("JUnit XML.", metavar="FILE", panel=REPORTS)
    markdown: Path | None = option("A summary.", metavar="FILE", panel=REPORTS)


class Attacking:
    clip: str | None = option(
        f"A CLIP model that helps the attack: ARCH:TAG, hf-hub:…, local-dir:…, or none, "
        f"which is much faster. By default {DEFAULT_CLIP}.",
        metavar="SPEC",
    )
    pood: str | None = options.POOD
    preset: Preset | None = options.PRESET
    micro_batch: int | None = option(
        "Images in memory at once. By default 32, or what a GPU holds.", panel=ATTACKS
    )
    compile: bool = switch("Compile the networks with torch, for a GPU.", panel=ATTACKS)
    clip_size: int | None = option(
        "Run the encoder at this size. The loss is measured.", panel=ATTACKS
    )
    trust_clip: bool = _override("Go on if CLIP fails its self-check.")
    pood_images: int | None = _pood("Use at most this many.")
    pood_keep: list[str] | None = _pood("Keep this class despite its name.", metavar="NAME")
    pood_drop: list[str] | None = _pood("Drop this class too.", metavar="NAME")


class ModelFlags:
    mean: str | None = _model("Per channel.", metavar="R,G,B")
    std: str | None = _model("Per channel.", metavar="R,G,B")
    scale: float | None = _model("The value of white.", metavar="1|255")
    bgr: bool | None = _model("The model takes blue first.", names=["--bgr/--rgb"])
    layout: Literal["nchw", "nhwc"] | None = _model("If the graph leaves it open.")
    size: str | None = _model("If the graph leaves it open.", metavar="224|HxW")
    resize: Resize | None = _model("How a photo is brought to the model's size.")
    crop: float | None = _model("The share of the side that is kept.", metavar="0.875")
    interpolation: Interpolation | None = _model("By default bilinear.")
    output: str | None = _model("The output with the class scores.", metavar="NAME")
    features: str | None = _model("The tensor that feeds the head.", metavar="NAME")
    problem_type: str | None = _model("single-label, multi-label or binary.", metavar="TYPE")
    threshold: float | None = _model("The probability that an answer needs.")


class ForeignDelta:
    target: list[str] | None = option("δ's target class, if its file doesn't say.", metavar="NAME")
    eps: str | None = option("δ's budget, if its file doesn't say: 32 or 32/255.", metavar="N")
    delta_range: PixelRange = options.DELTA_RANGE


def one_target(flags: ForeignDelta) -> str | None:
    """audit takes the flag repeatedly, so keeping only the last would surprise."""
    if len(set(flags.target or ())) > 1:
        raise InputError("A stored δ has one target. Give --target once, or use saecli audit.")
    return flags.target[0] if flags.target else None


class AuditScope:
    """Of an audit, whether by itself or within a retraining."""

    target: list[str] | None = several(
        "The class that the attacker wants. By default, each in turn.", "NAME"
    )
    eps: list[str] | None = several(
        "The most that a pixel may change, in levels of 255. By default 32. "
        "search finds the smallest that breaks a limit.",
        "N",
    )
    defense: list[str] | None = several(
        "none, jpeg, bit-depth, median or smoothing.", "NAME", THREATS
    )
    leaked: Path | None = option("The release that stands for f_1.", metavar="MODEL", panel=THREATS)
    backbone: str | None = option(
        "The attacker has this public network, and no release.", metavar="timm:NAME", panel=THREATS
    )
    time_limit: str | None = option("Stop after this long. A repeat goes on.", metavar="3m")
    fail_fast: bool = switch("Stop at the first certain failure.", panel=ATTACKS)
    ray: str | None = option("Attack on this Ray cluster.", metavar="ADDRESS", panel=options.WORK)


class Auditing(
    Subjects, AuditScope, Threats, Limits, Reports, Attacking, Measuring, Work, ModelFlags
):
    """All that `audit`, `harden` and `update` share."""
