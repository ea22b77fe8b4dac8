"""What a graph itself shows about its input and its outputs."""

from dataclasses import dataclass

import numpy as np
import onnx

from cil_export.common.errors import InputError
from cil_export.common.images import MAX_SIDE, Size
from saecli.models.graph_search import (
    PASSING,
    SQUASHING,
    dimensions,
    fed_inputs,
    find_logits,
    source_of,
)
from saecli.models.onnx_file import OnnxFile
from saecli.models.spec import Layout, ModelIO

MAX_BATCH_PIXELS = 2**25
_INPUT_TYPES = ("float32", "float16", "float64", "uint8", "int8")
_SCORE_NAMES = ("logits", "probabilities", "probs", "scores")
_SAME_SCORES = (*PASSING, *SQUASHING, "QLinearSoftmax", "QLinearSigmoid")


@dataclass(frozen=True)
class Signature:
    input: str
    dtype: np.dtype
    layout: Layout
    channels: int
    size: Size | None  # None if any size will do
    batch: int | None  # None if any batch size will do
    output: str

    def shape(self, batch: int, size: Size) -> tuple[int, ...]:
        if self.layout == "nchw":
            return batch, self.channels, *size
        return batch, *size, self.channels

    def __str__(self) -> str:
        shape = self.shape(self.batch or 0, self.size or (0, 0))
        return f"{self.dtype} [{','.join(str(n or '?') for n in shape)}] {self.layout.upper()}"


def read_signature(file: OnnxFile, io: ModelIO, usual: Size | None = None) -> Signature:
    """`usual` is its owner's size, for a graph that leaves the size open."""
    graph, path = file.outline.graph, file.path
    inputs = fed_inputs(graph)
    if len(inputs) != 1:
        names = [value.name for value in inputs]
        raise InputError(f"{path} has the inputs {names}. Export it with one input: the images.")
    dims, dtype = dimensions(inputs[0]), _dtype(inputs[0])
    if len(dims) != 4 or dtype not in _INPUT_TYPES:
        raise InputError(
            f"{path} takes {dtype} {dims}, which is not a batch of images. Export it with an "
            f"NCHW or NHWC input of type {', '.join(_INPUT_TYPES)}."
        )
    axes: dict[Layout, int] = {"nchw": 1, "nhwc": 3}
    possible = [layout for layout, axis in axes.items() if dims[axis] in (1, 3)]
    possible = possible or [layout for layout, axis in axes.items() if dims[axis] is None]
    if len(possible) > 1:  # Optimum leaves every axis open, but names them
        symbols = [dim.dim_param for dim in inputs[0].type.tensor_type.shape.dim]
        possible = [
            option for option in possible if "channel" in symbols[axes[option]].lower()
        ] or possible
    if io.layout:
        possible = [io.layout] if dims[axes[io.layout]] in (1, 3, None) else []
    if not possible:
        layout_note = f" as {io.layout}" if io.layout else ""
        raise InputError(f"{path}'s input {dims} has neither one nor three channels{layout_note}.")
    if len(possible) > 1:
        raise InputError(f"{path}'s input {dims} could be NCHW or NHWC. Say which with --layout.")

    layout = possible[0]
    height, width = dims[2:] if layout == "nchw" else dims[1:3]
    given = io.sides or usual or (None, None)
    height, width = height or given[0], width or given[1]
    if io.sides not in (None, (height, width)):
        raise InputError(f"{path} only takes {height}×{width} images. Leave --size out.")
    side = max(height or 0, width or 0)
    if side > MAX_SIDE or (dims[0] or 1) * (height or 224) * (width or 224) > MAX_BATCH_PIXELS:
        raise InputError(
            f"{path}'s input {dims} is beyond the limit of {MAX_SIDE} pixels a side and "
            f"{MAX_BATCH_PIXELS:,} a batch. Export it for smaller ones."
        )
    return Signature(
        inputs[0].name,
        np.dtype(dtype),
        layout,
        dims[axes[layout]] or 3,
        (height, width) if height and width else None,
        dims[0],
        _choose_output(file, io.output),
    )


def _dtype(value: onnx.ValueInfoProto) -> str:
    element = value.type.tensor_type.elem_type
    return str(onnx.helper.tensor_dtype_to_np_dtype(element)) if element else "no tensor"


def _choose_output(file: OnnxFile, wanted: str | None) -> str:
    """Neither position nor rank tells logits from features or partial scores; a name may."""
    outputs = list(file.outline.graph.output)
    if file.wrapping and file.wrapping.scores:  # the class names belong to that one
        outputs = [value for value in outputs if value.name == file.wrapping.scores]
    names = [value.name for value in outputs]
    if wanted is not None:
        candidates = [name for name in names if name == wanted]
    elif len(names) == 1:
        candidates = names
    else:
        candidates = [name for usual in _SCORE_NAMES for name in names if name.lower() == usual]
    shapes = {value.name: dimensions(value) for value in outputs}
    # Calibrated probabilities give other answers than the logits beside them.
    alike = [name for name in candidates if shapes[name][1:] == shapes[candidates[0]][1:]]
    sources = {source_of(file.outline.graph, name, _SAME_SCORES) for name in alike}
    if len(sources) != 1:
        shown = ", ".join(f"{value.name} {dimensions(value)}" for value in outputs)
        raise InputError(
            f"{file.path} has the outputs {shown}. Name the class scores with --output."
        )
    # Of logits alone, nothing would show that a threshold is for their sigmoids.
    return max(alike, key=lambda name: find_logits(file.outline.graph, name)[1] == "Sigmoid")
