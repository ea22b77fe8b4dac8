"""Options that several commands take, and the step from flags to settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from typer import Argument, Context, Option

from cil_export.common.errors import InputError
from cil_export.common.settings import SMOOTHING_DRAWS, DeviceChoice, Interpolation, Preset, Resize
from saecli.attacks.settings import DEFAULT_POOD
from saecli.encoders.specs import DEFAULT_CLIP
from saecli.evaluation.settings import ImageScope, Judged

Settings = TypeVar("Settings", bound=BaseModel)


def option(help: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, case_sensitive=False, **more)


def _model_io(help: str, *names: str, **more: Any) -> Any:
    return option(
        help, *names, panel="Other people's models: the input is (x·scale − mean)/std", **more
    )


def _pood(help: str, **more: Any) -> Any:
    return option(help, panel="Public out-of-distribution (POOD) images", **more)


def gate_option(help: str, *names: str, metavar: str | None = "RATE") -> Any:
    panel = "The gate: rates are fractions, such as 0.3, or 30%"
    return option(help, *names, metavar=metavar, panel=panel)


def _report(help: str, name: str) -> Any:
    return option(help, name, metavar="FILE", panel="Reports")


Models = Annotated[
    list[Path] | None, Argument(help="ONNX files, oldest first; a folder; or a sequence file.")
]
Run = Annotated[Path | None, option("The run folder. By default ./sae-run.", metavar="DIR")]
Device = Annotated[DeviceChoice, option("auto takes CUDA if there is a GPU.")]
PresetOption = Annotated[Preset | None, option("By default paper on CUDA and quick on a CPU.")]
Dataset = Annotated[
    str | None,
    option("A path, cifar100, cifar10, tiny-imagenet, or imagenet100:FOLDER.", metavar="SOURCE"),
]
Labels = Annotated[Path | None, option("Class names in the order of the outputs.", metavar="FILE")]
Limit = Annotated[int | None, option("Use a seeded sample of this many images.", min=1)]
Images = Annotated[ImageScope, option("seen: only the classes that a model has learned.")]
Defense = Annotated[
    Literal["jpeg", "bit-depth", "median", "smoothing", "none"] | None,
    option("Put this in front of the models. By default, what they were trained with."),
]
SmoothingDraws = Annotated[
    int | None, option(f"Votes per image under smoothing. By default {SMOOTHING_DRAWS}.")
]

MaxAsr = Annotated[str | None, gate_option("For the worst model after f_1. Recommended.")]
MaxSasr = Annotated[str | None, gate_option("For the mean over the models.")]
MinCleanAccuracy = Annotated[str | None, gate_option("For every model.")]
AllowWeakAttack = Annotated[
    bool,
    gate_option(
        "Pass even if nothing shows that the attack was strong.",
        "--allow-weak-attack",
        metavar=None,
    ),
]
TrustPreprocessing = Annotated[
    bool,
    gate_option(
        "Judge even if another preprocessing scores better.", "--trust-preprocessing", metavar=None
    ),
]

TrustTarget = Annotated[
    bool,
    gate_option(
        "Pass even if a model doesn't recognise the target.", "--trust-target", metavar=None
    ),
]
TrustOrder = Annotated[
    bool, gate_option("Take the models' order as it is given.", "--trust-order", metavar=None)
]
Judge = Annotated[Judged, gate_option("last: only the release that ships.", metavar=None)]

Json = Annotated[Path | None, _report("Write the result.", "--json")]
Html = Annotated[Path | None, _report("Write a self-contained HTML page.", "--html")]
Junit = Annotated[Path | None, _report("Write JUnit XML.", "--junit")]
Markdown = Annotated[Path | None, _report("Write a Markdown summary.", "--markdown")]

Target = Annotated[str | None, option("δ's target class, if its file doesn't say.", metavar="NAME")]
Eps = Annotated[
    str | None, option("δ's budget, if its file doesn't say: 32 or 32/255.", metavar="N")
]
DeltaRange = Annotated[
    Literal["0,1", "-1,1", "0,255"], option("The pixel range that δ is stored for.")
]

Clip = Annotated[
    str | None,
    option(f"ARCH:TAG, hf-hub:…, local-dir:… or none. By default {DEFAULT_CLIP}.", metavar="SPEC"),
]
ClipSize = Annotated[int | None, option("Run the encoder at this size. The loss is measured.")]
TrustClip = Annotated[bool, option("Go on if CLIP fails its self-check.", "--trust-clip")]
Steps = Annotated[int | None, option("In place of the preset's.")]
MicroBatch = Annotated[
    int | None, option("Images in memory at once. By default 32, or what a GPU holds.")
]
Compile = Annotated[bool, option("Compile CLIP and f_1 with torch, for a GPU.", "--compile")]
Pood = Annotated[str | None, _pood(f"As --dataset. By default {DEFAULT_POOD}.", metavar="SOURCE")]
PoodImages = Annotated[int | None, _pood("Use at most this many.")]
PoodKeep = Annotated[list[str] | None, _pood("Keep this class despite its name.", metavar="NAME")]
PoodDrop = Annotated[list[str] | None, _pood("Drop this class too.", metavar="NAME")]

Mean = Annotated[str | None, _model_io("Per channel.", metavar="R,G,B")]
Std = Annotated[str | None, _model_io("Per channel.", metavar="R,G,B")]
Scale = Annotated[float | None, _model_io("The value of white.", metavar="1|255")]
Bgr = Annotated[bool | None, _model_io("The model takes blue first.", "--bgr/--rgb")]
Layout = Annotated[Literal["nchw", "nhwc"] | None, _model_io("If the graph leaves it open.")]
Size = Annotated[int | None, _model_io("The image's side, if the graph leaves it open.")]
ResizeOption = Annotated[Resize | None, _model_io("How a photo is brought to the model's size.")]
Crop = Annotated[float | None, _model_io("The share of the side that is kept.", metavar="0.875")]
InterpolationOption = Annotated[Interpolation | None, _model_io("By default bilinear.")]
Output = Annotated[str | None, _model_io("The output that holds the class scores.", metavar="NAME")]
Features = Annotated[str | None, _model_io("The tensor that feeds the head.", metavar="NAME")]


def settings_from(kind: type[Settings], context: Context, **values: Any) -> Settings:
    """Each field takes the flag of the same name, unless `values` has it."""
    flags = {name: context.params.get(name) for name in kind.model_fields} | values
    try:
        return kind(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        text = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["loc"] and not text.startswith("--"):
            text = f"--{str(problem['loc'][0]).replace('_', '-')}: {text}"
        raise InputError(f"{text[0].upper()}{text[1:]}.") from error
