"""Each channel's mean and variance after a layer, noted on that layer's weight.

Retraining moves them. A BatchNorm that is unfolded again needs them, or the first steps of further
training would rescale every channel. They change no answer.
"""

import base64

import numpy as np
import onnx

from saecli.models import graph_search as search
from saecli.models.classifier import OnnxClassifier
from saecli.models.weights import restamped, trainable_weights, with_new_weights

_OPERATORS = "Conv", "Gemm", "BatchNormalization"
_PREFIX = "saecli output statistics, format 1: "
IMAGES_AT_ONCE = 8


def with_statistics(model: OnnxClassifier, pixels: np.ndarray) -> onnx.ModelProto:
    proto, weights = with_new_weights(model, {}), trainable_weights(model)
    nodes = [node for node in proto.graph.node if node.op_type in _OPERATORS]
    outputs = {node.input[1]: node.output[0] for node in nodes if node.input[1] in weights}
    moments: dict[str, list[np.ndarray]] = {name: [] for name in outputs}
    count = model.signature.batch or IMAGES_AT_ONCE
    for start in range(0, len(pixels), count):
        batch = model.prepare(pixels.take(range(start, start + count), 0, mode="wrap"))
        for name, values in zip(outputs, model.run(batch, [*outputs.values()]), strict=True):
            channels = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1).astype(np.float64)
            moments[name].append(np.stack([channels.mean(1), np.square(channels).mean(1)]))
    stored = search.stored_tensors(proto)
    for name, each in moments.items():
        mean, square = np.mean(each, 0)
        packed = np.stack([mean, (square - mean**2).clip(0)]).astype("<f4").tobytes()
        stored[name].doc_string = _PREFIX + base64.b64encode(packed).decode()
    return restamped(proto)


def statistics_of(model: OnnxClassifier) -> dict[str, np.ndarray]:
    """By weight, the means and then the variances."""
    notes = {name: own.doc_string for name, own in search.stored_tensors(model.file.proto).items()}
    return {
        name: np.frombuffer(base64.b64decode(note.removeprefix(_PREFIX)), "<f4").reshape(2, -1)
        for name, note in notes.items()
        if note.startswith(_PREFIX)
    }
