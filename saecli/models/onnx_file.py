"""An ONNX file on disk: its graph, the weight files beside it, and one hash for them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from cil_export.common.errors import InputError, reading
from cil_export.common.files import digest, file_digest
from cil_export.common.metadata import ModelMetadata
from saecli.common.inputs import MIB, require_file
from saecli.models.graph_search import from_image
from saecli.models.plain_outputs import unwrap_outputs

MAX_GRAPH_BYTES = 2048 * MIB  # protobuf's own limit


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    proto: onnx.ModelProto  # without the weights that sit in other files
    sha256: str
    metadata: ModelMetadata | None
    is_rewritten: bool = False  # its outputs were unwrapped, so `proto` differs from the file
    output_labels: tuple[str, ...] | None = None  # the class names that the wrapping held

    @classmethod
    def read(cls, path: Path, unwraps: bool = True) -> "OnnxFile":
        require_file(path, "an ONNX model", MAX_GRAPH_BYTES)
        with reading(path, "an ONNX model", "Check that it is one, and was copied whole."):
            proto = onnx.load_model_from_string(path.read_bytes())
            if not proto.graph.node:
                raise ValueError("it holds no graph")
            parts = [*map(ExternalDataInfo, _external(proto))]
            locations = {part.location for part in parts}
            files = [path, *(_weights_file(path, location) for location in sorted(locations))]
            sizes = dict(zip(sorted(locations), (f.stat().st_size for f in files[1:]), strict=True))
            for part in parts:
                if (part.offset or 0) + (part.length or 0) > sizes[part.location]:
                    raise ValueError(f"its weights, in {part.location}, are cut short")
            hashes = [file_digest(file) for file in files]
            unwrapped = unwrap_outputs(proto.graph) if unwraps else (False, None)
        properties = {entry.key: entry.value for entry in proto.metadata_props}
        metadata = ModelMetadata.from_properties(properties, path)
        return cls(path, proto, digest(hashes) if locations else hashes[0], metadata, *unwrapped)

    def operators(self) -> set[str]:
        return {node.op_type for node in _nodes(self.proto)}

    def training_operators(self) -> set[str]:
        """Those that normalise by the statistics of whatever batch they are given."""
        graph = self.proto.graph
        fed = {own.name for own in graph.input} - {own.name for own in graph.initializer}
        varying = from_image(graph, *fed)
        # BiT and NFNet standardise their weights by such a node, which never sees an image.
        on_images = [node for node in graph.node if varying.intersection(node.input)]
        return {
            node.op_type
            for node in (*on_images, *_nodes(self.proto)[len(graph.node) :])
            if node.op_type == "BatchNormalization"
            and (
                any(node.output[1:])
                or any(a.name == "training_mode" and a.i for a in node.attribute)
            )
        }

    def with_weights(self) -> onnx.ModelProto:
        """A self-contained copy. onnx's own loader refuses the links that model caches use."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        for tensor in _external(proto):
            info = ExternalDataInfo(tensor)
            with _weights_file(self.path, info.location).open("rb") as file:
                file.seek(info.offset or 0)
                tensor.raw_data = file.read(info.length or -1)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return proto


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
    return path


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The main graph's come first."""
    nodes = [node for graph in _graphs(model.graph) for node in graph.node]
    return nodes + [node for function in model.functions for node in function.node]


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = [tensor for graph in _graphs(model.graph) for tensor in graph.initializer]
    tensors += [attribute.t for node in _nodes(model) for attribute in node.attribute]
    return [tensor for tensor in tensors if uses_external_data(tensor)]
