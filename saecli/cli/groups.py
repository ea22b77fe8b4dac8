"""The groups of options that several commands take. Each is declared once, here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

from cil_export.common.errors import InputError
from cil_export.common.settings import SMOOTHING_DRAWS, Interpolation, Resize
from saecli.attacks.settings import DEFAULT_POOD
from saecli.cli import options
from saecli.cli.options import ATTACKS, IMAGES, option, several
from saecli.encoders.specs import DEFAULT_CLIP
from saecli.evaluation.settings import ImageScope

THREATS = "Other threats"
LIMITS = "More limits: a rate is a fraction, such as 0.3, or 30%"
REPORTS = "More reports"

Pood = Annotated[
    str | None,
    option(
        f"Public images of other classes, for the attacker. By default {DEFAULT_POOD}.",
        metavar="SOURCE",
    ),
]


def limit(help: str, panel: str | None = LIMITS) -> Any:
    return option(help, metavar="RATE", panel=panel)


def _override(help: str, name: str) -> Any:
    return option(help, name, panel="Accepting what a sanity check finds")


def _pood(help: str, **more: Any) -> Any:
    return option(help, panel="Public out-of-distribution (POOD) images", **more)


def _model(help: str, *names: str, **more: Any) -> Any:
    panel = "Other people's models: the input is (x·scale − mean)/std"
    return option(help, *names, panel=panel, **more)


@dataclass(kw_only=True)
class Subjects:
    models: Annotated[
        list[Path] | None,
        Argument(help="ONNX files, oldest first; a folder; or a sequence file.", metavar="MODELS"),
    ] = None
    labels: options.Labels = None
    dataset: options.Dataset = None
    limit: options.Limit = None


@dataclass(kw_only=True)
class Measuring:
    images: Annotated[
        ImageScope, option("seen: only the classes that a model has learned.", panel=IMAGES)
    ] = "all"
    smoothing_draws: Annotated[
        int | None, option(f"Votes under smoothing. By default {SMOOTHING_DRAWS}.", panel=IMAGES)
    ] = None


@dataclass(kw_only=True)
class Work:
    seed: Annotated[int, option("For all that is random.", panel=options.WORK)] = 0
    run: options.Run = None
    device: options.Device = "auto"


@dataclass(kw_only=True)
class Uploading:
    upload: Annotated[
        str | None,
        option("What a photo goes through: resize=256,jpeg=75.", metavar="STEPS", panel=THREATS),
    ] = None


@dataclass(kw_only=True)
class Threats(Uploading):
    protect: Annotated[
        list[str] | None, several("Ask whether images of this class can slip past.", "CLASS")
    ] = None
    untargeted: Annotated[
        bool, option("Ask whether images can get any wrong answer.", "--untargeted", panel=THREATS)
    ] = False
    patch: Annotated[
        str | None, option("A sticker of this share of the area.", metavar="5%", panel=THREATS)
    ] = None
    per_image: Annotated[bool, option("Attack each image by itself.", "--per-image")] = False
    informed: Annotated[
        str | None,
        option("Images like the task's, for the attacker.", metavar="SOURCE", panel=THREATS),
    ] = None


@dataclass(kw_only=True)
class Trusting:
    trust_preprocessing: Annotated[
        bool, _override("Judge even if another preprocessing is better.", "--trust-preprocessing")
    ] = False
    trust_target: Annotated[
        bool,
        _override("Pass even if a class has no images, or isn't recognised.", "--trust-target"),
    ] = False
    trust_order: Annotated[
        bool, _override("Take the models' order as it is given.", "--trust-order")
    ] = False


@dataclass(kw_only=True)
class Limits(Trusting):
    max_asr: Annotated[
        str | None,
        limit("The most that an attack made on the first release may reach on a later one.", None),
    ] = None
    max_evasion: Annotated[str | None, limit("The same, with --protect.")] = None
    min_robust_accuracy: Annotated[
        str | None,
        limit("The least accuracy that the newest release must keep under attack.", None),
    ] = None
    min_clean_accuracy: Annotated[str | None, limit("For every model.")] = None
    max_accuracy_drop: Annotated[
        str | None, limit("The most clean accuracy that the newest release may have lost.")
    ] = None
    max_recall_drop: Annotated[str | None, limit("The same, for each class.")] = None
    allow_weak_attack: Annotated[
        bool, _override("Pass even if the attack may be weak.", "--allow-weak-attack")
    ] = False
    max_sasr: Annotated[str | None, limit("For the mean over the models.")] = None
    judge: Annotated[
        Literal["updates", "last"], option("last: only the release that ships.", panel=LIMITS)
    ] = "updates"
    baseline: Annotated[
        Path | None, option("Fail if a rate has risen since this earlier --json.", metavar="FILE")
    ] = None
    tolerance: Annotated[str | None, limit("The rise allowed over it. By default 0.02.")] = None


@dataclass(kw_only=True)
class Reports:
    html: options.Html = None
    json: Annotated[Path | None, option("Write the result as JSON.", "--json", metavar="FILE")] = (
        None
    )
    junit: Annotated[
        Path | None, option("JUnit XML.", "--junit", metavar="FILE", panel=REPORTS)
    ] = None
    markdown: Annotated[
        Path | None, option("A summary.", "--markdown", metavar="FILE", panel=REPORTS)
    ] = None

    def reports(self) -> dict[str, Path]:
        paths = {kind: getattr(self, kind) for kind in ("json", "html", "junit", "markdown")}
        return {kind: path for kind, path in paths.items() if path}


@dataclass(kw_only=True)
class Attacking:
    clip: Annotated[
        str | None,
        option(
            f"A CLIP model that helps the attack: ARCH:TAG, hf-hub:…, local-dir:…, or none, "
            f"which is much faster. By default {DEFAULT_CLIP}.",
            metavar="SPEC",
        ),
    ] = None
    pood: Pood = None
    preset: options.PresetOption = None
    micro_batch: Annotated[
        int | None,
        option("Images in memory at once. By default 32, or what a GPU holds.", panel=ATTACKS),
    ] = None
    compile: Annotated[
        bool, option("Compile the networks with torch, for a GPU.", "--compile", panel=ATTACKS)
    ] = False
    clip_size: Annotated[
        int | None, option("Run the encoder at this size. The loss is measured.", panel=ATTACKS)
    ] = None
    trust_clip: Annotated[
        bool, _override("Go on if CLIP fails its self-check.", "--trust-clip")
    ] = False
    pood_images: Annotated[int | None, _pood("Use at most this many.")] = None
    pood_keep: Annotated[
        list[str] | None, _pood("Keep this class despite its name.", metavar="NAME")
    ] = None
    pood_drop: Annotated[list[str] | None, _pood("Drop this class too.", metavar="NAME")] = None


@dataclass(kw_only=True)
class ModelFlags:
    mean: Annotated[str | None, _model("Per channel.", metavar="R,G,B")] = None
    std: Annotated[str | None, _model("Per channel.", metavar="R,G,B")] = None
    scale: Annotated[float | None, _model("The value of white.", metavar="1|255")] = None
    bgr: Annotated[bool | None, _model("The model takes blue first.", "--bgr/--rgb")] = None
    layout: Annotated[Literal["nchw", "nhwc"] | None, _model("If the graph leaves it open.")] = None
    size: Annotated[str | None, _model("If the graph leaves it open.", metavar="224|HxW")] = None
    resize: Annotated[Resize | None, _model("How a photo is brought to the model's size.")] = None
    crop: Annotated[
        float | None, _model("The share of the side that is kept.", metavar="0.875")
    ] = None
    interpolation: Annotated[Interpolation | None, _model("By default bilinear.")] = None
    output: Annotated[str | None, _model("The output with the class scores.", metavar="NAME")] = (
        None
    )
    features: Annotated[str | None, _model("The tensor that feeds the head.", metavar="NAME")] = (
        None
    )
    problem_type: Annotated[
        str | None, _model("single-label, multi-label or binary.", metavar="TYPE")
    ] = None
    threshold: Annotated[float | None, _model("The probability that an answer needs.")] = None


@dataclass(kw_only=True)
class ForeignDelta:
    target: Annotated[
        list[str] | None, option("δ's target class, if its file doesn't say.", metavar="NAME")
    ] = None
    eps: Annotated[
        str | None, option("δ's budget, if its file doesn't say: 32 or 32/255.", metavar="N")
    ] = None
    delta_range: options.DeltaRange = "0,1"

    def one_target(self) -> str | None:
        """audit takes the flag repeatedly, so keeping only the last would surprise."""
        if len(set(self.target or ())) > 1:
            raise InputError("A stored δ has one target. Give --target once, or use saecli audit.")
        return self.target[0] if self.target else None


@dataclass(kw_only=True)
class AuditScope:
    """Of an audit, whether by itself or within a retraining."""

    target: Annotated[
        list[str] | None,
        several("The class that the attacker wants. By default, each in turn.", "NAME"),
    ] = None
    eps: Annotated[
        list[str] | None,
        several(
            "The most that a pixel may change, in levels of 255. By default 32. "
            "search finds the smallest that breaks a limit.",
            "N",
        ),
    ] = None
    max_direct_asr: Annotated[
        str | None, limit("The most that an attack made on the newest release may reach.", None)
    ] = None
    defense: Annotated[
        list[str] | None, several("none, jpeg, bit-depth, median or smoothing.", "NAME", THREATS)
    ] = None
    leaked: Annotated[
        Path | None, option("The release that stands for f_1.", metavar="MODEL", panel=THREATS)
    ] = None
    backbone: Annotated[
        str | None,
        option(
            "The attacker has this public network, and no release.",
            metavar="timm:NAME",
            panel=THREATS,
        ),
    ] = None
    max_direct_evasion: Annotated[str | None, limit("As --max-direct-asr, with --protect.")] = None
    time_limit: Annotated[
        str | None, option("Stop after this long. A repeat goes on.", metavar="3m")
    ] = None
    fail_fast: Annotated[
        bool, option("Stop at the first certain failure.", "--fail-fast", panel=ATTACKS)
    ] = False
    ray: Annotated[
        str | None, option("Attack on this Ray cluster.", metavar="ADDRESS", panel=options.WORK)
    ] = None


@dataclass(kw_only=True)
class Auditing(
    Subjects, AuditScope, Threats, Limits, Reports, Attacking, Measuring, Work, ModelFlags
):
    """All that `audit`, `harden` and `update` share."""
