"""Small ONNX graphs, written by hand."""

import numpy as np
import torch
from onnx import helper, numpy_helper

from cil_export.common.devices import without_tf32
from saecli.models.interpreter import Interpreter
from tests.support import DEVICE, toy


def graph(nodes, weights, side=toy.SIDE, opset=17):
    tensors = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    inputs = [helper.make_tensor_value_info("x", 1, ["N", 3, side, side])]
    outputs = [helper.make_tensor_value_info(nodes[-1].output[0], 1, None)]
    whole = helper.make_graph(nodes, "awkward", inputs, outputs, tensors)
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def normal(*shape):
    return np.random.RandomState(0).normal(size=shape).astype(np.float32)


@without_tf32()
def interpreted(model, **inputs):
    """The outputs of the graph rebuilt in torch, on the tests' device."""
    network = Interpreter(model)
    network.move_to(torch.device(DEVICE))
    outputs = network({name: torch.tensor(own, device=DEVICE) for name, own in inputs.items()})
    return [output.cpu() for output in outputs]
