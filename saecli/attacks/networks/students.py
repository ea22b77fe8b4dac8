"""CleanSheet's substitute models: ResNet-18, VGG-16 and MobileNetV2."""

from torch import nn
from torchvision.models import MobileNetV2, vgg

from cil_export.common.blocks import ConvNorm, Residual
from cil_export.common.images import THUMBNAIL_SIDE, Size
from saecli.attacks.networks.trunk import scaled


def build_students(classes: int, size: Size, width: float) -> list[nn.Module]:
    """For thumbnails, their first layers keep the resolution, as is usual on CIFAR."""
    stride = 1 if max(size) <= THUMBNAIL_SIDE else 2
    return [
        _resnet18(classes, width, stride),
        _vgg16(classes, width),
        _mobilenet(classes, width, stride),
    ]


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def _resnet18(classes: int, width: float, stem_stride: int) -> nn.Module:
    channels = scaled(64, width)
    layers: list[nn.Module] = [ConvNorm(3, channels, 3), nn.ReLU()]
    if stem_stride > 1:
        layers = [ConvNorm(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for block in range(8):
        outputs, stride = scaled(64 * 2 ** (block // 2), width), 1 + (block in (2, 4, 6))
        shortcut = ConvNorm(channels, outputs, 1, stride) if stride > 1 else nn.Identity()
        body = [ConvNorm(channels, outputs, 3, stride), ConvNorm(outputs, outputs, 3)]
        layers.append(Residual(body, shortcut, final_relu=True))
        channels = outputs
    return nn.Sequential(*layers, *_head(channels, classes))


def _vgg16(classes: int, width: float) -> nn.Module:
    plan = [step if step == "M" else scaled(step, width) for step in vgg.cfgs["D"][:-1]]
    return nn.Sequential(vgg.make_layers(plan, batch_norm=True), *_head(plan[-1], classes))


def _mobilenet(classes: int, width: float, stem_stride: int) -> nn.Module:
    network = MobileNetV2(classes, width)
    for early in (network.features[0][0], network.features[2].conv[1][0]):
        early.stride = (stem_stride, stem_stride)
    return network
