"""Which operators a surrogate may hold.

onnx2pytorch looks an operator that it doesn't know up by name in torch. Only listed
operators reach it, so a model file never chooses what code runs.
"""

import onnx
from onnx import TensorProto

from saecli.models.graph_cleanup import from_image

ALLOWED = frozenset(
    """Abs Add AveragePool BatchNormalization Cast Celu Clip Concat Constant Conv ConvTranspose
    Cos DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Gather Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GroupNormalization HardSigmoid HardSwish Identity
    InstanceNormalization LRN LayerNormalization LeakyRelu Less Log LogSoftmax LpNormalization
    MatMul Max MaxPool Mean Min Mish Mul Neg PRelu Pad Pow Reciprocal ReduceL1 ReduceL2
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare Relu Reshape Resize
    Selu Sigmoid Sin Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh
    Tile Transpose Unsqueeze Upsample Where""".split()  # noqa: SIM905 (reads better than quotes)
)

_STEPS = ("ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "Round", "Sign", "TopK")
_INTEGER = ("QLinear", "QGemm", "DynamicQuantize", "ConvInteger", "MatMulInteger", "MatMulNBits")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def gradient_breakers(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], image: str) -> set[str]:
    """Operators among `nodes` that give the right outputs and no useful gradient."""
    varying = from_image(graph, image)
    return {
        node.op_type
        for node in nodes
        if varying.intersection(node.input)
        and (
            node.op_type in _STEPS
            or node.op_type.startswith(_INTEGER)
            or (node.op_type == "Cast" and _cast_type(node) not in _FLOATS)
        )
    }


def unsupported(graph: onnx.GraphProto) -> set[str]:
    return {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for node in graph.node
        if node.op_type not in ALLOWED or node.domain not in ("", "ai.onnx")
    }


def _cast_type(node: onnx.NodeProto) -> int:
    return next(attribute.i for attribute in node.attribute if attribute.name == "to")
