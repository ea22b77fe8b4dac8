"""Our operators against onnxruntime's, in the forms that the zoo's exporters don't write."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper
from packaging.version import Version

from saecli.models.interpreter import Interpreter
from saecli.models.operators.fixed_convolution import FixedConvolution
from saecli.models.operators.refusal import Unsupported
from saecli.models.operators.windows import convolution
from tests.support.graphs import graph, interpreted, normal
from tests.support.pretend_device import StrictDevice

A = np.array
KERNEL, POOL = normal(4, 3, 3, 2), {"kernel_shape": [3, 2], "strides": [2, 2]}
# Operator, its inputs after the image, its attributes, and perhaps an opset.
CASES = [
    *(
        (name, [], {})
        for name in ("Abs", "Atan", "Celu", "Elu", "HardSigmoid", "Mish", "Selu", "Softsign")
    ),
    ("LeakyRelu", [], {"alpha": 0.3}),
    ("ThresholdedRelu", [], {"alpha": 0.2}),
    ("PRelu", [normal(3, 1, 1)], {}),
    ("Clip", [None, A(0.2, "f")], {}),
    ("Clip", [], {"min": -0.1, "max": 0.4}, 9),
    ("Softmax", [], {}, 11),
    ("LogSoftmax", [], {"axis": 2}),
    ("CumSum", [A(2)], {"exclusive": 1, "reverse": 1}),
    ("Conv", [KERNEL], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ("Conv", [KERNEL], {"auto_pad": "SAME_LOWER"}),
    ("Conv", [KERNEL, normal(4)], {"pads": [0, 1, 2, 0], "dilations": [2, 1]}),
    (
        "ConvTranspose",
        [normal(3, 2, 3, 3)],
        {"strides": [2, 2], "pads": [1, 0, 0, 1], "output_padding": [1, 1]},
    ),
    ("MaxPool", [], POOL | {"auto_pad": "SAME_UPPER"}),
    ("MaxPool", [], POOL | {"ceil_mode": 1, "pads": [1, 0, 1, 0]}),
    ("AveragePool", [], POOL | {"pads": [0, 0, 2, 1]}),
    ("AveragePool", [], POOL | {"pads": [1, 1, 1, 1], "count_include_pad": 1}),
    ("AveragePool", [], POOL | {"ceil_mode": 1}),
    ("GlobalMaxPool", [], {}),
    ("Resize", [None, A([1, 1, 1.5, 2], "f")], {"mode": "nearest"}),
    (
        "Resize",
        [None, None, A([2, 3, 4, 11])],
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    ),
    ("Resize", [None, None, A([4, 5])], {"mode": "cubic", "antialias": 1, "axes": [2, 3]}),
    ("Upsample", [A([1, 1, 2, 2], "f")], {"mode": "linear"}, 9),
    *(
        ("Pad", [A([0, 0, 2, 1, 0, 0, 1, 3])], {"mode": mode})
        for mode in ("reflect", "edge", "wrap")
    ),
    ("Pad", [A([1, -2]), A(0.5, "f"), A([-1])], {}),
    ("Slice", [A([-2, 1]), A([-100, 99]), A([3, 2]), A([-2, 3])], {}),
    ("Gather", [A([[-1, 0], [2, 2]])], {"axis": 2}),
    ("GatherND", [A([[[1, 2]], [[0, 5]]])], {"batch_dims": 1}),
    ("GatherElements", [np.full((2, 3, 7, 2), -2)], {"axis": 3}),
    ("Reshape", [A([0, -1, 7])], {}),
    ("Unsqueeze", [A([-1, 1])], {}),
    ("Tile", [A([1, 2, 1, 3])], {}),
    ("Trilu", [A(1)], {"upper": 0}),
    ("SpaceToDepth", [], {"blocksize": 7}),
    ("LRN", [], {"size": 3, "alpha": 0.5}),
    ("ImageScaler", [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}, 7),
    ("Scale", [], {"scale": 0.5}, 7),
    *(
        (name, [], {"alpha": 0.5, "beta": 2.0}, 7)
        for name in ("Affine", "ParametricSoftplus", "ScaledTanh")
    ),
    ("LpNormalization", [], {"axis": 1, "p": 1}),
    ("InstanceNormalization", [normal(3), normal(3)], {}),
    ("GroupNormalization", [normal(3), normal(3)], {"num_groups": 1}, 21),
    ("RMSNormalization", [normal(7, 7)], {"axis": 2}, 23),
    *(
        (f"Reduce{name}", [A([1, -1])], {"keepdims": 0})
        for name in ("L1", "L2", "LogSumExp", "Min", "SumSquare")
    ),
    ("Attention", [normal(2, 1, 5, 7), normal(2, 1, 5, 4), normal(7, 5)], {"scale": 0.7}, 23),
    ("Attention", [normal(2, 3, 7, 7), normal(2, 3, 7, 7)], {"is_causal": 1, "softcap": 2.0}, 23),
    *(
        (
            "RotaryEmbedding",
            [normal(2, 7, 2), 1 - normal(2, 7, 2)],
            {"interleaved": n, "rotary_embedding_dim": 4},
            23,
        )
        for n in (0, 1)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_it_is_onnxruntimes(case):
    operator, inputs, attributes, opset = (*case, 19)[:4]
    if attributes.get("is_causal") and Version(onnxruntime.__version__) < Version("1.27"):
        pytest.skip("onnxruntime computed this case differently before 1.27")
    weights = {f"w{n}": value for n, value in enumerate(inputs) if value is not None}
    names = ["" if value is None else f"w{n}" for n, value in enumerate(inputs)]
    model = graph(
        [helper.make_node(operator, ["x", *names], ["y"], **attributes)], weights, 7, opset
    )
    assert_as_onnxruntime(model)


def assert_as_onnxruntime(model):
    images = np.random.RandomState(1).normal(size=(2, 3, 7, 7)).astype("f")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (found,) = interpreted(model, x=images)
    np.testing.assert_allclose(found, session.run(None, {"x": images})[0], atol=2e-5)
    network = Interpreter(model)
    network.move_to(torch.device("meta"))
    with StrictDevice():  # a GPU would refuse a tensor that the operator made on the host
        assert network({"x": torch.empty(images.shape, device="meta")})[0].shape == found.shape


def test_an_attribute_that_we_dont_know_is_never_ignored():
    model = graph([helper.make_node("Relu", ["x"], ["y"], slope=2.0)], {})
    with pytest.raises(Unsupported, match="slope"):
        Interpreter(model)({"x": torch.zeros(1)})


# On tokens of [2, 21, 7]. No tool writes these forms for the tiny models of test_tool_written.py.
RUNTIME_CASES = [
    ("FastGelu", [normal(7)], {}),
    ("FusedMatMul", [normal(21, 2, 4)], {"transA": 1, "transBatchB": 1, "alpha": 0.5}),
    (
        "Attention",
        [normal(7, 14), normal(14), None, None, normal(1, 2, 21, 21)],
        {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 6]},
    ),
    (
        "MultiHeadAttention",
        [normal(2, 5, 7), normal(2, 5, 7) + 1, normal(21)],
        {"num_heads": 7, "scale": 0.3},
    ),
]


@pytest.mark.parametrize("case", RUNTIME_CASES, ids=lambda case: case[0])
def test_onnxruntimes_own_operators(case):
    operator, inputs, attributes = case
    weights = {f"w{n}": value for n, value in enumerate(inputs) if value is not None}
    names = ["" if value is None else f"w{n}" for n, value in enumerate(inputs)]
    nodes = [
        helper.make_node("Reshape", ["x", "shape"], ["tokens"]),
        helper.make_node(operator, ["tokens", *names], ["y"], domain="com.microsoft", **attributes),
    ]
    model = graph(nodes, weights | {"shape": A([2, 21, 7])}, 7)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_as_onnxruntime(model)


@pytest.mark.parametrize("side", [(2, 2), (1, 1), (1, 3)])
@pytest.mark.parametrize(
    "window", [{"pads": [1, 1, 1, 1]}, {"pads": [1, 2, 1, 0], "strides": [2, 1]}], ids=str
)
def test_a_convolution_of_a_small_map_as_one_matrix_is_the_same(side, window):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(s, generator=generator) for s in [(2, 5, *side), (7, 5, 3, 3), 7]
    )
    fixed = FixedConvolution()
    torch.testing.assert_close(
        fixed(x, weight, bias, **window), convolution(x, weight, bias, **window)
    )
    assert fixed.prepared


@pytest.mark.parametrize("side", [(16, 16), (9, 12)])
@pytest.mark.parametrize("kernel", [(7, 7), (4, 3), (1, 1)])
@pytest.mark.parametrize(
    "window", [{"pads": [3, 1, 0, 2]}, {}, {"auto_pad": "SAME_UPPER"}], ids=str
)
def test_a_first_convolution_in_blocks_is_the_same(side, kernel, window):
    generator, window = torch.Generator().manual_seed(0), window | {"strides": [2, 2]}
    x, weight, bias = (
        torch.randn(s, generator=generator) for s in [(2, 3, *side), (5, 3, *kernel), 5]
    )
    fixed, x = FixedConvolution(), x.requires_grad_()
    ours, plain = (run(x, weight, bias, **window) for run in (fixed, convolution))
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), x) for y in (ours, plain)), atol=1e-4, rtol=0
    )
    assert fixed.prepared
