"""ResNets as PyCIL has them, as stages that MEMO can split, and timm's pretrained networks."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from cil_export.common.blocks import ConvNorm, NonLocalDenoiser, PaddedShortcut, Residual
from cil_export.common.errors import InputError, describe
from cil_export.plan import TIMM

# Each block starts close to the identity. PyCIL's start at 1 makes the first steps overshoot, and
# with some seeds the network never quite recovers.
RESIDUAL_SCALE = 0.2


@dataclass(frozen=True)
class Layout:
    width: int
    blocks: tuple[int, ...]
    expansion: int = 1

    @property
    def for_thumbnails(self) -> bool:
        return len(self.blocks) == 3


LAYOUTS: dict[str, Layout] = {
    "resnet8": Layout(16, (1, 1, 1)),
    "resnet32": Layout(16, (5, 5, 5)),
    "resnet18": Layout(64, (2, 2, 2, 2)),
    "resnet50": Layout(64, (3, 4, 6, 3), expansion=4),
}


class Backbone(nn.Module):
    def __init__(self, stem: nn.Module, stages: list[nn.Module], width: int) -> None:
        super().__init__()
        self.stem = stem
        self.stages = nn.ModuleList(stages)
        self.width = width

    def forward(self, x: Tensor) -> list[Tensor]:
        """Each stage's output."""
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]

    def load_pretrained(self) -> None:
        """Ours start from nothing."""

    def split_last_stage(self) -> tuple[nn.Module, "Backbone"]:
        *shared, last = self.stages
        return nn.Sequential(self.stem, *shared), Backbone(nn.Identity(), [last], self.width)


def build_resnet(
    name: str,
    *,
    cosine: bool = False,
    denoise: bool = False,
    wide_stem: bool = True,
    stem_pools: bool = True,
) -> Backbone:
    """`cosine` is PODNet's variant: projection shortcuts, and no ReLU at the very end."""
    layout = LAYOUTS[name]
    channels = layout.width
    if layout.for_thumbnails:
        stem = nn.Sequential(ConvNorm(3, channels, 3), nn.ReLU(inplace=True))
    else:
        first = ConvNorm(3, channels, 7, 2) if wide_stem else ConvNorm(3, channels, 3)
        stem = nn.Sequential(first, nn.ReLU(inplace=True))
        if stem_pools:
            stem.append(nn.MaxPool2d(3, 2, 1))

    stages: list[nn.Module] = []
    for level, count in enumerate(layout.blocks):
        stage = nn.Sequential()
        inner = layout.width * 2**level
        outputs = inner * layout.expansion
        for index in range(count):
            stride = 2 if level > 0 and index == 0 else 1
            layers = _residual_layers(channels, inner, outputs, stride)
            nn.init.constant_(layers[-1].norm.weight, RESIDUAL_SCALE)
            shortcut: nn.Module = nn.Identity()
            if channels != outputs:
                padded = layout.for_thumbnails and not cosine
                shortcut = PaddedShortcut() if padded else ConvNorm(channels, outputs, 1, stride)
            is_last = level == len(layout.blocks) - 1 and index == count - 1
            stage.append(Residual(layers, shortcut, final_relu=not (cosine and is_last)))
            channels = outputs
        if denoise:
            stage.append(NonLocalDenoiser(channels))
        stages.append(stage)
    return Backbone(stem, stages, channels)


def _residual_layers(inputs: int, inner: int, outputs: int, stride: int) -> list[ConvNorm]:
    if inner == outputs:
        return [ConvNorm(inputs, inner, 3, stride), ConvNorm(inner, outputs, 3)]
    return [
        ConvNorm(inputs, inner, 1),
        ConvNorm(inner, inner, 3, stride),
        ConvNorm(inner, outputs, 1),
    ]


class PretrainedBackbone(Backbone):
    """One stage, whose map is the pooled features. Its weights come with `load_pretrained`."""

    def __init__(self, name: str, side: int) -> None:
        options = {"img_size": side} if published_config(name).get("fixed_input_size") else {}
        network = _create(name, **options)
        try:
            with torch.no_grad():
                width = network.eval()(torch.zeros(1, 3, side, side)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"{name} can't take images of {side} px: {describe(error)}. Change --image-size."
            ) from error
        super().__init__(nn.Identity(), [network.train()], width)
        self.name, self.options = name, options
        self.statistics = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]

    def load_pretrained(self) -> None:
        published = _create(self.name, pretrained=True, **self.options)
        self.stages[0].load_state_dict(published.state_dict())

    def train(self, mode: bool = True) -> Self:
        """Once frozen, its BatchNorm statistics stay too."""
        return super().train(mode and any(weight.requires_grad for weight in self.parameters()))

    def forward(self, x: Tensor) -> list[Tensor]:
        is_alone = self.training and len(x) == 1  # BatchNorm can't learn from one 1×1 map
        features = self.stages[0](torch.cat([x, x]))[:1] if is_alone else self.stages[0](x)
        return [features[:, :, None, None]]


@cache
def published_config(name: str) -> dict[str, Any]:
    with torch.random.fork_rng([]):
        return _create(name).pretrained_cfg


def _create(name: str, **options: Any) -> Any:
    import timm  # takes seconds

    try:
        return timm.create_model(name.removeprefix(TIMM), num_classes=0, **options)
    except Exception as error:
        raise InputError(
            f"The backbone {name} can't be had: {describe(error)}. Check its name, or download it "
            "elsewhere and give --backbone timm:local-dir:FOLDER."
        ) from error
