"""The classifier that a PyCIL checkpoint predicts with."""

import copy
from collections.abc import Sequence

from torch import nn

from cil_export.networks.classifier import Classifier, Statistics
from cil_export.networks.heads import BiasCorrection, ProxyHead
from cil_export.pycil.backbones import blank_backbone, fill_backbone
from cil_export.pycil.checkpoint import PyCilCheckpoint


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
        fill_backbone(backbone := copy.deepcopy(blank), checkpoint, trunk, branch)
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
