"""A simplified ONNX graph, run operator by operator in torch."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from saecli.models.operators import NUMBERS, OPERATORS


class _Step(NamedTuple):
    run: Callable[..., Any]
    inputs: list[Any]  # a tensor's name, or a value in a tuple
    outputs: list[str]
    spent: list[str]  # tensors that no later step reads


class Interpreter:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph, self.opset = model.graph, model.opset_import[0].version
        self.outputs = [value.name for value in graph.output]
        self.constants = {
            tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in graph.initializer
        }
        readers = Counter([*self.outputs, *(name for node in graph.node for name in node.input)])
        self.steps = []
        for node in graph.node:
            readers.subtract(node.input)
            self.steps.append(self._step(node, [name for name in node.input if not readers[name]]))

    def _step(self, node: onnx.NodeProto, spent: list[str]) -> _Step:
        function = OPERATORS[node.op_type]
        parameters = inspect.signature(function).parameters
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        of_graph = {"opset": self.opset, "outputs": len(node.output)}
        attributes |= {name: value for name, value in of_graph.items() if name in parameters}
        inputs: list[Any] = [name or (None,) for name in node.input]
        while inputs[-1] == (None,):
            inputs.pop()
        is_variadic = next(iter(parameters.values())).kind == inspect.Parameter.VAR_POSITIONAL
        for place, parameter in enumerate([] if is_variadic else list(parameters)[: len(inputs)]):
            if parameter in NUMBERS and inputs[place] in self.constants:
                inputs[place] = (self.constants[inputs[place]].tolist(),)
        return _Step(partial(function, **attributes), inputs, list(node.output), spent)

    def move_to(self, device: torch.device) -> None:
        self.constants = {name: tensor.to(device) for name, tensor in self.constants.items()}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        values = {**self.constants, **inputs}
        for run, arguments, outputs, spent in self.steps:
            found = run(*(values[own] if isinstance(own, str) else own[0] for own in arguments))
            values.update(
                zip(outputs, found if isinstance(found, tuple) else [found], strict=False)
            )
            for name in spent:
                values.pop(name, None)
        return [values[name] for name in self.outputs]


def unsupported(graph: onnx.GraphProto) -> set[str]:
    return {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for node in graph.node
        if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx")
    }
