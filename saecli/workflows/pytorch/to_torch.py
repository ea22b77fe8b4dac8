"""A retrained ONNX model's weights, back in the module that its original was exported from."""

import copy
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from cil_export.common.errors import InputError, reading
from saecli.common.names import listing
from saecli.models import graph_search as search
from saecli.models.classifier import OnnxClassifier, agree
from saecli.models.graph_cleanup import normalise
from saecli.models.layer_statistics import statistics_of
from saecli.models.sequence import model_classes
from saecli.models.spec import ModelSpec
from saecli.workflows.pytorch.from_torch import TOLERANCE, Logits
from saecli.workflows.pytorch.placing import Placed, Slot, Stored, aligned, stored_uses
from saecli.workflows.pytorch.usage import BatchNorm, Usage

# Training leaves each layer's weights much as they were. Another network's have about 0.1.
USUAL_LIKENESS, LEAST_LIKENESS = 0.6, 0.3
HALF_TOLERANCE = 2e-2
_COUNTS_OF_CLASSES = "num_classes", "num_labels"


@torch.no_grad()
def to_torch(model: str | Path | ModelSpec, module: nn.Module) -> nn.Module:
    """A copy of `module` with the weights of `model`, which `harden` or `update` made from it.

    The copy is in evaluation mode, and its scores are checked against onnxruntime's.
    """
    onnx_model = OnnxClassifier(model if isinstance(model, ModelSpec) else ModelSpec(Path(model)))
    uses, name = stored_uses(onnx_model), type(module).__name__
    copied = copy.deepcopy(module).to("cpu", torch.float32).eval()
    inputs, expected = _ends_of(onnx_model)
    with reading(name, f"the module of {onnx_model.path}"), Usage() as usage:
        widths = Logits(copied)(inputs[0]).shape[-1], expected[0].shape[-1]
    slots = _slots(copied, usage, uses, widths)
    placed = aligned(slots, uses, widths)
    _require_alike(placed, f"{name} isn't the module that {onnx_model.path} was trained from")
    for slot, _, values, _ in placed:
        _store(copied, slot, values)
    _name_classes(copied, onnx_model, widths)
    in_graph = {own.slot.parameter: own.stored.running for own in placed}
    statistics = statistics_of(onnx_model)
    noted = {own.slot.parameter: statistics.get(own.stored.name) for own in placed}
    for norm in usage.norms:  # its own weight is in the graph, or else it was folded into a layer's
        # An earlier call may have given the module other statistics than the graph's.
        for own, values in zip(
            (norm.mean, norm.variance), in_graph.get(norm.weight, ()), strict=False
        ):
            own.copy_(values)
        found = noted.get(
            norm.weight if norm.weight in noted or not norm.layer else norm.layer.weight
        )
        if found is not None:
            _recentre(norm, *torch.tensor(found))
    tolerance = HALF_TOLERANCE if onnx_model.file.is_lossy else TOLERANCE
    for scores in (Logits(copied)(images).numpy() for images in inputs):
        if any(own.shape == scores.shape and agree(own, scores, tolerance) for own in expected):
            like = next(module.parameters())
            return copied.to(like.device, like.dtype)
    raise InputError(
        f"With the weights of {onnx_model.path}, {name} gives other scores than onnxruntime. "
        + _unplaced(slots, uses, placed)
    )


def _ends_of(model: OnnxClassifier) -> tuple[list[Tensor], list[np.ndarray]]:
    """What the module may take and give, since the graph may have steps before and after it."""
    graph, cards = normalise(model.file.with_weights()).graph, model.test_cards()
    varying = search.from_image(graph, model.signature.input)
    first = next(node for node in graph.node if search.is_layer(node) and node.input[0] in varying)
    scores = search.source_of(graph, model.signature.output, search.PASSING + search.SQUASHING)
    names = [first.input[0], scores, model.signature.output]
    normalised, *outputs = (own.astype(np.float32) for own in model.other_outputs(cards, names))
    fed = np.concatenate([model.prepare(card[None])[:1] for card in cards]).astype(np.float32)
    images = [fed, normalised] if fed.shape == normalised.shape else [normalised]
    return [*map(torch.tensor, images if normalised.ndim == 4 else [fed])], outputs


def _slots(
    module: nn.Module, usage: Usage, uses: list[Stored], widths: tuple[int, int]
) -> list[Slot]:
    """A folded BatchNorm scales its layer's weight, and its bias stands for the layer's."""
    names: dict[Tensor, str] = {own: name for name, own in module.named_parameters()}
    slots = [Slot(names[parameter], parameter) for parameter in usage.parameters]
    matrices = aligned([slot for slot in slots if slot.parameter.ndim > 1], uses, widths)
    found = {own.slot.parameter: own for own in matrices}
    changed: dict[Tensor | None, Slot | None] = {}
    for norm in usage.norms:
        match = norm.layer and found.get(norm.layer.weight)
        if not (norm.layer and match) or match.stored.meets_norm:
            continue
        weight, bias = norm.layer
        norm.weight[(norm.weight == 0) & match.values.flatten(1).any(1)] = 1  # it has woken
        offset = norm.scale * ((0 if bias is None else bias) - norm.mean)
        changed[weight] = Slot(names[weight], weight, norm.scale.view(-1, *[1] * (weight.ndim - 1)))
        changed[norm.bias] = Slot(names[norm.bias], norm.bias, offset=offset)
        changed[bias] = changed[norm.weight] = None
    return [*filter(None, (changed.get(slot.parameter, slot) for slot in slots))]


def _require_alike(placed: list[Placed], problem: str) -> None:
    layers = [own for own in placed if own.slot.parameter.squeeze().ndim > 1]
    strangers = [own.slot.name for own in layers if own.likeness < LEAST_LIKENESS]
    if layers and not strangers and median(own.likeness for own in layers) >= USUAL_LIKENESS:
        return
    cause = f"{listing(strangers)} hold other values" if strangers else "its layers are others"
    raise InputError(f"{problem}: {cause}. Load the original release's checkpoint into it first.")


def _store(module: nn.Module, slot: Slot, values: Tensor) -> None:
    if values.shape == slot.parameter.shape:
        unfolded = (values - slot.offset) / slot.scale
        slot.parameter.copy_(unfolded.where(slot.scale != 0, slot.parameter))
        return
    old, slot.parameter.data = (
        len(slot.parameter),
        values.clone(memory_format=torch.contiguous_format),
    )
    slot.parameter.grad = None
    head = module.get_submodule(slot.name.rpartition(".")[0])
    counts = [(head, "out_features"), (head, "out_channels")]
    counts += [(part, name) for part in module.modules() for name in _COUNTS_OF_CLASSES]
    for owner, name in counts:
        if vars(owner).get(name) == old:
            setattr(owner, name, len(values))


def _name_classes(module: nn.Module, model: OnnxClassifier, widths: tuple[int, int]) -> None:
    """Hugging Face counts the classes by their names."""
    old, new = widths
    names = model.spec.labels or model_classes([model.path], None)
    for config in (getattr(part, "config", None) for part in module.modules()):
        if config and len(getattr(config, "id2label", None) or {}) == old:
            added = {n: names[n] if n < len(names) else f"LABEL_{n}" for n in range(old, new)}
            config.id2label |= added
            if getattr(config, "label2id", None):
                config.label2id |= {name: number for number, name in added.items()}


def _recentre(norm: BatchNorm, mean: Tensor, variance: Tensor) -> None:
    """Gives it the statistics that lead to those of its output, and keeps what it computes."""
    is_live = (norm.scale != 0) & (variance > 0)
    scale = norm.scale[is_live]
    norm.mean[is_live] += (mean - norm.bias)[is_live] / scale
    norm.variance[is_live] = variance[is_live] / scale**2
    norm.weight[is_live] = scale * (norm.variance[is_live] + norm.eps).sqrt()
    norm.bias[is_live] = mean[is_live]


def _unplaced(slots: list[Slot], uses: list[Stored], placed: list[Placed]) -> str:
    has_place, is_filled = {own.stored.name for own in placed}, {own.slot.name for own in placed}
    homeless = list(dict.fromkeys(own.name for own in uses if own.name not in has_place))
    empty = list(dict.fromkeys(own.name for own in slots if own.name not in is_filled))
    sentences = [f"It has no place for {listing(homeless)}."] if homeless else []
    sentences += [f"The file has nothing for {listing(empty)}."] if empty else []
    return " ".join(sentences) or (
        "Every weight found its place, so the two differ in something else, such as an activation "
        "or BatchNorm's statistics. Give the very module that was exported."
    )
