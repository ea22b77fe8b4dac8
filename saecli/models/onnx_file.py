"""An ONNX file on disk: its graph, the weight files beside it, and one hash for them all."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath

import onnx
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from cil_export.common.errors import InputError, reading
from cil_export.common.files import file_digest, stamp_of
from cil_export.common.keys import key_of
from cil_export.common.metadata import ModelMetadata, is_as_exported, properties_of
from saecli.common.inputs import MIB, require_file
from saecli.models.graph_search import (
    BYTES,
    PASSING,
    bodies_of,
    sort_nodes,
    source_of,
    stored_tensors,
)
from saecli.models.unwrapping import Wrapping, unwrap

MAX_GRAPH_BYTES = 2048 * MIB  # protobuf's own limit
_MAX_OUTLINE_VALUES = 1024  # in one tensor: shapes and scales stay, and weights don't
_REMEDY = "Check that it is one, and was copied whole."
_QUANTISED = ("Quantize", "QLinear", "MatMulNBits")  # in operators' names
# What retraining may note in a model's metadata, for later audits.
HELD_OUT_FIFTH = "saecli.held_out_fifth"  # it learned the rest of a data set without splits
SINGLE_LABEL = "saecli.single_label"  # as its original's scores showed, whatever its own look like
_Stamps = dict[Path, tuple[int, ...] | None]

# An audit opens each model many times.
_opened: dict[tuple[Path, bool], tuple[_Stamps, "OnnxFile"]] = {}


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    outline: onnx.ModelProto  # without the values of large tensors. Shared, so never change it
    sha256: str
    metadata: ModelMetadata | None
    is_as_exported: bool
    wrapping: Wrapping | None  # if any was taken off, the graph differs from the file's
    is_huge: bool  # with its weights, too large for one protobuf message
    weight_files: tuple[Path, ...]

    @classmethod
    def read(cls, path: Path, unwraps: bool = True) -> "OnnxFile":
        require_file(path, "an ONNX model", MAX_GRAPH_BYTES)
        key = path.absolute(), unwraps
        stamps, known = _opened.get(key, ({}, None))
        if known and all(
            file.is_file() and stamp_of(file) == stamp for file, stamp in stamps.items()
        ):
            return replace(known, path=path)
        stamps = {path.absolute(): stamp_of(path)}
        with reading(path, "an ONNX model", _REMEDY):
            proto = _parse(path)
            beside = _weights_files(path, proto)
            stamps |= {file.absolute(): stamp_of(file) for file in beside}
            hashes = [file_digest(file) for file in (path, *beside)]
            is_intact = is_as_exported(proto)
            wrapping = unwrap(proto.graph) if unwraps else None
        metadata = ModelMetadata.from_properties(properties_of(proto), path)
        sha256 = key_of(hashes) if beside else hashes[0]
        is_huge = sum(part.stat().st_size for part in (path, *beside)) >= MAX_GRAPH_BYTES
        file = cls(
            path, _outline(proto), sha256, metadata, is_intact, wrapping, is_huge, (*beside,)
        )
        if all(stamps.values()):
            _opened[key] = stamps, replace(file)  # a copy, which never holds `proto`
        return file

    @cached_property
    def proto(self) -> onnx.ModelProto:
        """Without the weights that sit in other files. Slow: prefer `outline`."""
        return self._read_again()

    def _read_again(self) -> onnx.ModelProto:
        with reading(self.path, "an ONNX model", _REMEDY):
            proto = _parse(self.path)
        if self.wrapping:
            unwrap(proto.graph)
        return proto

    def operators(self) -> set[str]:
        return {node.op_type for node in _nodes(self.outline)}

    @property
    def is_quantised(self) -> bool:
        """By its operators, or by a matrix of bytes that the graph scales by itself."""
        tensors = stored_tensors(self.outline).values()
        matrices = [tensor for tensor in tensors if sum(size > 1 for size in tensor.dims) > 1]
        has_bytes = any(tensor.data_type in BYTES for tensor in matrices)
        return has_bytes or any(word in name for name in self.operators() for word in _QUANTISED)

    @cached_property
    def has_attention(self) -> bool:
        """A fused operator, or a softmax whose weights are multiplied by more of the image."""
        graph = self.outline.graph
        weighing = [node.input[0] for node in graph.node if node.op_type in ("MatMul", "Einsum")]
        softmaxes = {node.output[0] for node in graph.node if node.op_type.endswith("Softmax")}
        is_fused = any("Attention" in name for name in self.operators())
        return is_fused or bool(softmaxes & {source_of(graph, name, PASSING) for name in weighing})

    def has_note(self, note: str) -> bool:
        return note in properties_of(self.outline)

    @property
    def is_lossy(self) -> bool:
        """Whether it rounds more coarsely than float32 does."""
        attributes = [attribute for node in _nodes(self.outline) for attribute in node.attribute]
        kinds = {tensor.data_type for tensor in stored_tensors(self.outline).values()}
        kinds |= {attribute.i for attribute in attributes if attribute.name == "to"}
        kinds |= {value.type.tensor_type.elem_type for value in self.outline.graph.input}
        return self.is_quantised or bool(kinds & {TensorProto.FLOAT16, TensorProto.BFLOAT16})

    def with_weights(self) -> onnx.ModelProto:
        """A copy that holds all its weights, but for those of `left_outside`."""
        proto = self._read_again()
        outside = {tensor.name for tensor in self.left_outside()}
        for tensor in _external(proto):
            if tensor.name not in outside:
                tensor.CopyFrom(self.loaded(tensor))
        return proto

    def left_outside(self) -> list[TensorProto]:
        """The large weights of a model that one protobuf message can't hold."""
        tensors = self.outline.graph.initializer if self.is_huge else []
        return [tensor for tensor in tensors if uses_external_data(tensor) and _is_large(tensor)]

    def loaded(self, tensor: TensorProto) -> TensorProto:
        """onnx's own loader refuses the links that model caches use."""
        info = ExternalDataInfo(tensor)
        with _weights_file(self.path, info.location).open("rb") as file:
            file.seek(info.offset or 0)
            content = file.read(info.length or -1)
        return TensorProto(
            name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=content
        )


def add_note(model: onnx.ModelProto, note: str) -> None:
    onnx.helper.set_model_props(model, properties_of(model) | {note: "true"})


def _is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > _MAX_OUTLINE_VALUES


def _parse(path: Path) -> onnx.ModelProto:
    proto = onnx.load_model_from_string(path.read_bytes())
    if not proto.graph.node:
        raise ValueError("it holds no graph")
    sort_nodes(proto.graph)
    return proto


def _outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """Empties `model`, whose memory is only given back once nothing refers to it."""
    for tensor in stored_tensors(model).values():
        if _is_large(tensor):
            for field in ("raw_data", "float_data", "int32_data", "int64_data", "double_data"):
                tensor.ClearField(field)
    return onnx.ModelProto.FromString(model.SerializeToString())


def _weights_files(path: Path, model: onnx.ModelProto) -> list[Path]:
    parts = [*map(ExternalDataInfo, _external(model))]
    files = {
        location: _weights_file(path, location)
        for location in sorted({part.location for part in parts})
    }
    for part in parts:
        if (part.offset or 0) + (part.length or 0) > files[part.location].stat().st_size:
            raise ValueError(f"its weights, in {part.location}, are cut short")
    return list(files.values())


def _weights_file(model: Path, location: str) -> Path:
    path = model.parent / location
    spelled = PureWindowsPath(location)  # knows both kinds of separator
    homes = (model.parent.resolve(), model.resolve().parent)
    if (
        spelled.anchor
        or ".." in spelled.parts
        or not any(map(path.resolve().is_relative_to, homes))
    ):
        raise InputError(f"{model} looks for weights outside its folder, at {location!r}.")
    if not path.is_file():
        raise InputError(f"{model} keeps its weights in {path}, which is missing. Copy it too.")
    require_file(path, f"the weights of {model.name}")
    return path


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The main graph's come first."""
    return [node for body in bodies_of(model) for node in body.node]


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in stored_tensors(model).values() if uses_external_data(tensor)]
