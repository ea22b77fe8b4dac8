"""Finding the parameter that each of a graph's weights came from.

Exporters rename, transpose, fold and merge weights, but they keep the order of their uses. So the
two sequences are aligned, by shape and by how alike the values still are.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from onnx.numpy_helper import to_array
from torch import Tensor

from saecli.models import graph_search as search
from saecli.models.classifier import OnnxClassifier
from saecli.models.graph_cleanup import normalise
from saecli.models.weights import trainable_weights

COMPARED_ROWS = 64


class Stored(NamedTuple):
    """One use of a graph's weight."""

    name: str
    values: Tensor
    meets_norm: bool  # a BatchNormalization reads the output of the node that uses it
    running: tuple[Tensor, ...] = ()  # the mean and the variance, if that node is one itself


class Slot(NamedTuple):
    """One use of a parameter. The graph holds it times `scale`, plus `offset`."""

    name: str
    parameter: Tensor
    scale: Tensor = torch.ones(())
    offset: Tensor = torch.zeros(())

    @property
    def exported(self) -> Tensor:
        return self.parameter * self.scale + self.offset


class Placed(NamedTuple):
    slot: Slot
    stored: Stored
    values: Tensor  # in the parameter's shape, with more rows if it is a head that has grown
    likeness: float  # from 0 to 1


def stored_uses(model: OnnxClassifier) -> list[Stored]:
    graph, weights = normalise(model.file.with_weights()).graph, trainable_weights(model)
    varying = search.from_image(graph, model.signature.input)
    normalised = {node.input[0] for node in graph.node if node.op_type == "BatchNormalization"}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    sources, uses = {name: [name] for name in weights}, []
    for node in graph.node:
        read, output = search.values_read(node), node.output[0]
        names = [name for own in node.input if own in read for name in sources.get(own, ())]
        if output in varying:
            statistics = node.input[3:5] if node.op_type == "BatchNormalization" else []
            running = tuple(torch.tensor(to_array(stored[n])) for n in statistics if n in stored)
            uses += [
                Stored(n, torch.tensor(weights[n]), output in normalised, running) for n in names
            ]
        elif names:
            sources[output] = names
    return uses


def aligned(slots: Sequence[Slot], uses: Sequence[Stored], widths: tuple[int, int]) -> list[Placed]:
    """The best pairing that keeps both orders. `widths` are the module's and the graph's."""
    totals, options = np.zeros((len(slots) + 1, len(uses) + 1)), {}
    for row, slot in enumerate(slots):
        exported = slot.exported
        for column, stored in enumerate(uses):
            best = max(totals[row, column + 1], totals[row + 1, column])
            for values in _shaped(stored.values, exported.shape, widths):
                likeness = _likeness(values, exported)
                total = totals[row, column] + 1 + likeness + stored.name.endswith(slot.name)
                if total > best:
                    best, options[row, column] = total, Placed(slot, stored, values, likeness)
            totals[row + 1, column + 1] = best
    placed, row, column = [], len(slots) - 1, len(uses) - 1
    while min(row, column) >= 0:
        if (row, column) in options:
            placed.append(options[row, column])
            row, column = row - 1, column - 1
        elif totals[row, column + 1] >= totals[row + 1, column]:
            row -= 1
        else:
            column -= 1
    return placed[::-1]


def _shaped(values: Tensor, shape: torch.Size, widths: tuple[int, int]) -> Iterator[Tensor]:
    old, new = widths
    shapes = [shape, (new, *shape[1:])] if shape and shape[0] == old < new else [shape]
    for view in (values, values.T) if values.ndim == 2 else (values,):
        for wanted in shapes:
            if [size for size in view.shape if size > 1] == [size for size in wanted if size > 1]:
                yield view.reshape(wanted)


def _likeness(values: Tensor, exported: Tensor) -> float:
    """A matrix is compared row by row, since a folded BatchNorm scales each one."""
    is_matrix = exported.squeeze().ndim > 1
    count = min(len(exported), COMPARED_ROWS) if is_matrix else 1
    new, old = (
        own[:count].flatten(1) if is_matrix else own.flatten()[None, : exported.numel()]
        for own in (values, exported)
    )
    is_told = new.any(1) & old.any(1)  # zeros could have become anything
    cosines = F.cosine_similarity(new, old, eps=1e-30).abs()
    return float(cosines[is_told].mean()) if is_told.any() else 0.5
