"""The classifier that a PyCIL checkpoint predicts with. Every tensor must be accounted for."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor, nn

from cil_export.common.blocks import ConvNorm, Residual
from cil_export.common.errors import InputError, reading
from cil_export.common.weights_only import load_weights
from cil_export.networks.backbones import Backbone, build_resnet
from cil_export.networks.classifier import BiasCorrection, Classifier, ProxyHead, Statistics
from cil_export.settings import MethodName

# Heads that only serve training, and the one that PyCIL's backbones carry and never call.
_UNUSED = re.compile(r"(aux_fc|fe_fc|oldfc|convnet\.fc|convnets\.\d+\.fc)\.(weight|bias)")

_HOLDERS = ("model_state_dict", "state_dict", "model", "network", "net")
_METHODS_BY_KEY: dict[str, tuple[MethodName, ...]] = {
    "TaskAgnosticExtractor.": ("memo",),
    "bias_layers.": ("bic",),
    "fc.sigma": ("podnet",),
    "aux_fc.": ("der",),
    "fe_fc.": ("foster",),
    "convnets.": ("der", "foster"),
}
CIFAR_SIDE = 32  # for it, PyCIL's large ResNets have no max-pool, which leaves no trace in weights
_STEM = r"\w+(\.0)?\.conv1(\.0)?\.weight"
_NORM_ENTRIES = ("weight", "bias", "running_mean", "running_var")


class PyCilCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "a PyCIL checkpoint", "Give what save_checkpoint or torch.save wrote."):
            content = load_weights(path)
            if not isinstance(content, dict):
                raise ValueError(f"it holds a {type(content).__name__}, not named weights")
            task = content.get("tasks")
            self.task = task if isinstance(task, int) else None
            tensors = _named_tensors(content)
        # Those that could have written these keys; empty for the plain network of several.
        self.methods: tuple[MethodName, ...] = ()
        for prefix, methods in _METHODS_BY_KEY.items():
            if not self.methods and any(key.startswith(prefix) for key in tensors):
                self.methods = methods
        self.unread = {key: value for key, value in tensors.items() if not _UNUSED.fullmatch(key)}

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.path} can't be imported: {cause}.")

    def find(self, pattern: str) -> list[str]:
        return [key for key in self.unread if re.fullmatch(pattern, key)]

    def rows(self, key: str) -> int:
        if key not in self.unread or self.unread[key].ndim != 2:
            raise self.refusal(f"it has no matrix {key}")
        return len(self.unread[key])

    def read_into(self, destination: Tensor, key: str) -> None:
        if key not in self.unread:
            raise self.refusal(f"it lacks {key}")
        value = self.unread.pop(key)
        if value.shape != destination.shape:
            raise self.refusal(f"{key} is {list(value.shape)}, not {list(destination.shape)}")
        if not value.isfinite().all():
            raise self.refusal(f"{key} holds NaN or infinite values")
        destination.detach().copy_(value)

    def require_all_read(self) -> None:
        left = [key for key in self.unread if not key.endswith(".num_batches_tracked")]
        if left:
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise self.refusal(
                f"none of the nine methods has {', '.join(left[:5])}{more}, "
                "and leaving weights out could change the answers"
            )


def _named_tensors(content: dict) -> dict[str, Tensor]:
    holders = [key for key in _HOLDERS if isinstance(content.get(key), dict)]
    if holders:
        content = content[holders[0]]
    elif isinstance(content.get("convnet"), dict):  # the survey's files of the first task
        parts = ("convnet", "fc")
        content = {f"{part}.{key}": value for part in parts for key, value in content[part].items()}
    for key, value in content.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"its entry {key!r} is no tensor")
    # DataParallel and torch.compile add theirs at any depth.
    keys = [re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key) for key in content]
    # The head and the backbone part ways at once, so whatever all keys share is a wrapper's.
    shared = os.path.commonprefix(keys)  # noqa: RUF071
    start = shared.rfind(".") + 1 if any(".fc." in key for key in keys) else 0
    return {key[start:]: value for key, value in zip(keys, content.values(), strict=True)}


def class_count(checkpoint: PyCilCheckpoint, proxies: int) -> int:
    if checkpoint.methods != ("podnet",):
        return checkpoint.rows("fc.weight")
    rows = [checkpoint.rows(key) for key in _proxy_keys(checkpoint)]
    if any(count % proxies for count in rows):
        raise checkpoint.refusal(f"its head doesn't have {proxies} rows a class. Give --proxies")
    return sum(rows) // proxies


def rebuild(
    checkpoint: PyCilCheckpoint,
    statistics: Statistics,
    task_sizes: Sequence[int],
    proxies: int,
    side: int = 32,
) -> Classifier:
    """`task_sizes` are the classes that each task so far added. Only BiC needs them."""
    classes, blank = class_count(checkpoint, proxies), blank_backbone(checkpoint, side)
    network = Classifier(blank, nn.Identity(), statistics)
    network.backbones = nn.ModuleList()
    for trunk, branch in _prefixes(checkpoint):
        backbone = copy.deepcopy(blank)
        fill_backbone(backbone, checkpoint, trunk, branch)
        if trunk != branch:
            shared, backbone = backbone.split_last_stage()
            network.trunk = shared if trunk else network.trunk
        network.backbones.append(backbone)

    if checkpoint.methods == ("podnet",):
        network.head = _proxy_head(checkpoint, network.width, proxies)
    else:
        network.head = nn.Linear(network.width, classes)
        checkpoint.read_into(network.head.weight, "fc.weight")
        checkpoint.read_into(network.head.bias, "fc.bias")
    if checkpoint.methods == ("bic",):
        _bias_correction(checkpoint, task_sizes, classes).fold_into(network.head)
    checkpoint.require_all_read()
    return network.frozen_copy()


def _prefixes(checkpoint: PyCilCheckpoint) -> list[tuple[str | None, str]]:
    """For each backbone, where its trunk and its last stage are. MEMO's share one trunk."""
    memo = checkpoint.methods == ("memo",)
    group = "AdaptiveExtractors" if memo else "convnets"
    count = len({key.split(".")[1] for key in checkpoint.find(rf"{group}\.\d+\..*")})
    branches = [f"{group}.{index}." for index in range(count)] or ["convnet."]
    if memo:
        return [(None if n else "TaskAgnosticExtractor.", b) for n, b in enumerate(branches)]
    return [(branch, branch) for branch in branches]


def _proxy_keys(checkpoint: PyCilCheckpoint) -> list[str]:
    return ["fc.weight"] if "fc.weight" in checkpoint.unread else ["fc.fc1.weight", "fc.fc2.weight"]


def _proxy_head(checkpoint: PyCilCheckpoint, features: int, proxies: int) -> ProxyHead:
    head = ProxyHead(features, proxies)
    for key in _proxy_keys(checkpoint):
        head.add_classes(checkpoint.rows(key) // proxies)
        checkpoint.read_into(head.tasks[-1], key)
    checkpoint.read_into(head.sigma, "fc.sigma")
    return head


def _bias_correction(
    checkpoint: PyCilCheckpoint, task_sizes: Sequence[int], classes: int
) -> BiasCorrection:
    tasks = len(checkpoint.find(r"bias_layers\.\d+\.alpha"))
    if len(task_sizes) != tasks or sum(task_sizes) != classes:
        raise checkpoint.refusal(
            f"BiC corrects each task's classes, and it isn't known how its {classes} classes split "
            f"into {tasks} tasks. Give every task's checkpoint, or the true --increment and "
            "--initial-classes"
        )
    correction = BiasCorrection()
    for task, size in enumerate(task_sizes):
        correction.add_classes(size)
        checkpoint.read_into(correction.pairs[-1][:1], f"bias_layers.{task}.alpha")
        checkpoint.read_into(correction.pairs[-1][1:], f"bias_layers.{task}.beta")
    return correction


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
        prefix = branch if is_last else trunk
        if prefix is not None:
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
