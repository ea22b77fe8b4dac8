"""More classes for an ONNX model, with its old scores and its interface kept."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from cil_export.common.errors import InputError
from cil_export.common.metadata import ModelMetadata
from cil_export.export import to_onnx
from cil_export.networks.classifier import BiasCorrection, NearestMeanHead, Output, ProxyHead
from saecli.models.classifier import OnnxClassifier
from saecli.models.growing import last_layer, with_more_classes
from saecli.models.spec import ModelIO, ModelSpec
from saecli.models.weights import trainable_weights
from tests.support import toy
from tests.support.graphs import graph, normal
from tests.test_weights import FORMS, PIXELS, network, opened, optimised, with_other_outputs

node = helper.make_node
NEW = ["yak", "zebra"]


def grown_from(model):
    """Checked against what onnxruntime makes of the two files."""
    proto = with_more_classes(model, NEW)
    onnx.shape_inference.infer_shapes(proto, strict_mode=True)
    grown = opened(proto, "grown.onnx", **model.io.model_dump(exclude_none=True))
    before, after = model.outputs(PIXELS), grown.outputs(PIXELS)
    assert after.shape == (len(PIXELS), model.width + 2) and np.isfinite(after).all()
    old = after[:, :-2]
    if model.head.squashed_by == "Softmax":
        old = old / old.sum(1, keepdims=True)
    assert np.allclose(old, before, atol=1e-4)
    layer = last_layer(grown)
    assert trainable_weights(grown)[layer.weight].shape[layer.class_axis] % grown.width == 0
    return grown


@pytest.mark.parametrize("form", [*FORMS, optimised])
def test_a_cosine_head_grows_however_it_is_stored(form):
    grown_from(opened(form(network())))


def test_the_last_layer_is_named_by_its_stored_tensors():
    assert last_layer(opened(network())) == ("weight", "bias", 0, "features")


@pytest.mark.parametrize("ending", [None, "Softmax", "LogSoftmax", "Sigmoid"])
def test_a_convolutional_head_grows_with_its_reshape(ending):
    nodes = [
        node("Conv", ["x", "kernel"], ["maps"]),
        node("Conv", ["maps", "weight", "bias"], ["votes"]),
        node("GlobalAveragePool", ["votes"], ["pooled"]),
        node("Reshape", ["pooled", "shape"], ["logits"]),
        node(ending or "Identity", ["logits"], ["y"]),
    ]
    tensors = {"kernel": normal(4, 3, 3, 3), "weight": normal(4, 4, 1, 1), "bias": normal(4)}
    proto = onnx.shape_inference.infer_shapes(graph(nodes, tensors | {"shape": np.array([-1, 4])}))
    model = opened(proto)
    grown = opened(with_more_classes(model, NEW), "grown.onnx")
    before, after = (own.other_outputs(PIXELS, ["logits"])[0] for own in (model, grown))
    assert np.allclose(after, np.hstack([before, *[before.mean(1, keepdims=True)] * 2]), atol=1e-4)
    assert grown.file.outline.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 6


def test_both_layers_of_an_averaged_head_grow_and_the_best_five_stay_five():
    nodes = [
        node("Flatten", ["x"], ["row"]),
        node("Gemm", ["row", "w1", "b1"], ["first"], transB=1),
        node("Gemm", ["row", "w2", "b2"], ["second"], transB=1),
        node("Add", ["first", "second"], ["both"]),
        node("Div", ["both", "two"], ["y"]),
    ]
    weights = {f"w{n}": n * normal(5, 3 * toy.SIDE**2) / 30 for n in (1, 2)}
    numbers = {"b1": normal(5), "b2": normal(5), "two": np.array(2, "f")}
    proto = graph(nodes, weights | numbers)
    proto.graph.node.append(node("Constant", [], ["k"], value_ints=[5]))
    proto.graph.node.append(node("TopK", ["y", "k"], ["scores", "best"]))
    proto.graph.output.append(helper.make_tensor_value_info("best", TensorProto.INT64, ["N", 5]))
    grown = grown_from(opened(proto, output="y"))
    assert grown.file.outline.graph.output[1].type.tensor_type.shape.dim[1].dim_value == 5


def test_an_old_graph_that_lists_its_weights_as_inputs_grows():
    grown_from(opened(onnx.load(toy.model("old.onnx", weights_as_inputs=True, opset=8, batch=2))))


class Headed(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.trunk, self.head = torch.nn.Conv2d(3, 10, 3), head

    def forward(self, images):
        features = self.trunk(images).mean((2, 3))
        return Output(self.head(features), features, [])


def by_tasks(module):
    module.add_classes(6)
    module.add_classes(4)
    return module


# With ten features, classes and proxies, no size tells which axis is the classes'.
HEADS = {
    "linear": lambda: torch.nn.Linear(10, 10),
    "bic": lambda: torch.nn.Sequential(torch.nn.Linear(10, 10), by_tasks(BiasCorrection())),
    "podnet": lambda: by_tasks(ProxyHead(10)),
    "simplecil": lambda: by_tasks(ProxyHead(10, proxies=1)),
    # The exporter folds only small constants, so this one joins and normalises in the graph.
    "large podnet": lambda: torch.nn.Sequential(
        torch.nn.Linear(10, 1000), by_tasks(ProxyHead(1000))
    ),
    "square podnet": lambda: torch.nn.Sequential(
        torch.nn.Linear(10, 1000), by_tasks(ProxyHead(1000, proxies=100))
    ),
    "nme": lambda: NearestMeanHead(torch.randn(10, 10)),
}


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_our_own_heads_grow_with_their_metadata(head):
    torch.manual_seed(0)
    names = {"class_names": tuple("abcdefghij"), "future_names": ("zebra", "owl"), "task": 2}
    rest = {"method": "", "head": head, "features": "features", "defense": None, "checkpoint": ""}
    network = Headed(HEADS[head]()).requires_grad_(False)
    content = to_onnx(network, torch.rand(2, 3, toy.SIDE, toy.SIDE), ModelMetadata(**names, **rest))
    grown = grown_from(opened(onnx.load_from_string(content)))
    assert grown.names() == (*"abcdefghij", *NEW, "owl")
    assert grown.metadata.task == 3 and grown.file.is_as_exported


def test_names_in_the_graph_grow():
    proto = with_other_outputs()
    names = {"domain": "ai.onnx.ml", "keys_int64s": range(5), "values_strings": list("abcde")}
    proto.graph.node.append(node("ArgMin", ["logits"], ["last"], axis=1, keepdims=0))
    proto.graph.node.append(node("LabelEncoder", ["last"], ["name"], **names))
    proto.graph.output.append(helper.make_tensor_value_info("name", TensorProto.STRING, ["N"]))
    grown = grown_from(opened(proto))
    session = onnxruntime.InferenceSession(grown.path)
    assert [output.name for output in session.get_outputs()] == [o.name for o in proto.graph.output]
    assert list(session.run(["by_name"], {"x": grown.prepare(PIXELS)})[0][0]) == [*"abcde", *NEW]
    encoder = next(n for n in onnx.load(grown.path).graph.node if n.op_type == "LabelEncoder")
    assert [len(part.ints) + len(part.strings) for part in encoder.attribute] == [7, 7]
    proto.graph.node[-1].attribute[0].ints[-1] = 409
    with pytest.raises(InputError, match="an id of your own"):
        grown_from(opened(proto))


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        repr,
        ",".join,
        "\n".join,
        lambda names: repr(dict(enumerate(names))),
        lambda names: json.dumps(dict(enumerate(names))),
    ],
)
def test_names_in_the_metadata_keep_their_notation(write):
    proto = network()
    helper.set_model_props(proto, {"names": write([*"abcde"]), "num_classes": "5"})
    properties = with_more_classes(opened(proto), NEW).metadata_props
    assert [entry.value for entry in properties] == [write([*"abcde", *NEW]), "7"]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (node("LpNormalization", ["logits"], ["y"]), "LpNormalization"),
        (node("Gather", ["logits", "order"], ["y"], axis=1), "Gather"),
        (node("Gather", ["logits", "some"], ["y"], axis=1), "5 outputs for 3 classes"),
        (node("ReduceMax", ["logits"], ["y"], axes=[1]), "only one number"),
    ],
)
def test_other_heads_are_refused_with_the_cause(ending, cause):
    proto = network()
    proto.graph.node.append(ending)
    proto.graph.output[0].name = "y"
    for name, places in {"order": [4, 3, 2, 1, 0], "some": [0, 1, 2]}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(places), name))
    with pytest.raises(InputError, match=cause):
        with_more_classes(opened(proto), NEW)


@pytest.mark.parametrize(
    "name",
    [
        "icarl-cifar100/model_3",
        "third-party/ace_resnet32_cifar100",
        "third-party/marabou_gtsrb_nhwc",
        "third-party/mlperf_resnet8_softmax",
    ],
)
def test_other_peoples_models_grow(shared, name):
    grown_from(opened(onnx.load(shared / f"models/{name}.onnx")))


@pytest.mark.parametrize("ids", [[1, 2, 3, 4, 5, 6], [10, 20, 30, 40, 50, 60]])
def test_a_table_of_class_ids_grows_or_is_refused_before_any_training(ids):
    toy.model("plain.onnx")
    proto = onnx.load("plain.onnx")
    graph, scores = proto.graph, proto.graph.output[0].name
    graph.initializer.append(numpy_helper.from_array(np.array(ids), "ids"))
    graph.node.append(helper.make_node("ArgMax", [scores], ["best"], axis=1))
    graph.node.append(helper.make_node("Gather", ["ids", "best"], ["id"]))
    graph.output.append(helper.make_empty_tensor_value_info("id"))
    onnx.save(proto, "ids.onnx")
    model = OnnxClassifier(ModelSpec(Path("ids.onnx"), toy.NAMES, ModelIO(output=scores)))
    if ids[0] == 10:
        with pytest.raises(InputError, match="Gather gives each class an id of your own"):
            with_more_classes(model, ["fox"])
        return
    grown = {own.name: own for own in with_more_classes(model, ["fox"]).graph.initializer}
    assert numpy_helper.to_array(grown["ids"]).tolist() == [*ids, 7]
