"""Filling our backbones from PyCIL's, whose layers have other names."""

from collections.abc import Iterator

from cil_export.common.blocks import ConvNorm, Residual
from cil_export.networks.resnet import Backbone, build_resnet
from cil_export.pycil.checkpoint import PyCilCheckpoint

CIFAR_SIDE = 32  # for it, PyCIL's large ResNets have no max-pool, which leaves no trace in weights
_STEM = r"\w+(\.0)?\.conv1(\.0)?\.weight"
_NORM_ENTRIES = ("weight", "bias", "running_mean", "running_var")


def is_resnet32(checkpoint: PyCilCheckpoint) -> bool:
    return bool(checkpoint.find(r".*\.conv_1_3x3\.weight"))


def has_wide_stem(checkpoint: PyCilCheckpoint) -> bool:
    return any(checkpoint.unread[key].shape[-1:] == (7,) for key in checkpoint.find(_STEM))


def blank_backbone(checkpoint: PyCilCheckpoint, side: int) -> Backbone:
    cosine = checkpoint.methods == ("podnet",)
    if is_resnet32(checkpoint):
        return build_resnet("resnet32", cosine=cosine)
    if not checkpoint.find(_STEM):
        raise checkpoint.refusal("it holds no ResNet-32, ResNet-18 or ResNet-50 of PyCIL's")
    return build_resnet(
        "resnet50" if checkpoint.find(r".*\.conv3\.weight") else "resnet18",
        cosine=cosine,
        wide_stem=has_wide_stem(checkpoint),
        stem_pools=side > CIFAR_SIDE,
    )


def fill_backbone(
    backbone: Backbone, checkpoint: PyCilCheckpoint, trunk: str | None, branch: str
) -> None:
    """`branch` prefixes the last stage's keys, and `trunk` the others; None leaves those out."""
    thumbnails = len(backbone.stages) == 3
    layers: list[tuple[ConvNorm, str, str]] = []
    if trunk is not None:
        stem = next(layer for layer in backbone.stem.modules() if isinstance(layer, ConvNorm))
        conv, norm = ("conv_1_3x3", "bn_1") if thumbnails else ("conv1", "bn1")
        if f"{trunk}conv1.0.weight" in checkpoint.unread:
            conv, norm = "conv1.0", "conv1.1"
        layers.append((stem, trunk + conv, trunk + norm))
    for number, stage in enumerate(backbone.stages, 1):
        is_last = number == len(backbone.stages)
        name = f"stage_{number}" if thumbnails else f"layer{number}"
        if is_last and thumbnails and trunk != branch:
            name = "final_stage"
        if (prefix := branch if is_last else trunk) is not None:
            for index, block in enumerate(stage.children()):
                assert isinstance(block, Residual)
                layers += _block_layers(block, f"{prefix}{name}.{index}.", thumbnails)

    for layer, conv, norm in layers:
        checkpoint.read_into(layer.conv.weight, f"{conv}.weight")
        for entry in _NORM_ENTRIES:
            checkpoint.read_into(getattr(layer.norm, entry), f"{norm}.{entry}")


def _block_layers(
    block: Residual, prefix: str, thumbnails: bool
) -> Iterator[tuple[ConvNorm, str, str]]:
    for layer, suffix in zip(block.layers, ("_a", "_b") if thumbnails else "123", strict=False):
        assert isinstance(layer, ConvNorm)
        yield layer, f"{prefix}conv{suffix}", f"{prefix}bn{suffix}"
    if isinstance(block.shortcut, ConvNorm):
        conv, norm = ("conv", "bn") if thumbnails else ("0", "1")
        yield block.shortcut, f"{prefix}downsample.{conv}", f"{prefix}downsample.{norm}"
