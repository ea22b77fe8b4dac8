"""A simplified ONNX graph, run operator by operator in torch."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from saecli.models.graph_search import FLOATS, attributes_of, full_name, opset_of
from saecli.models.operators import NUMBERS, OPERATORS
from saecli.models.operators.arithmetic import element_type
from saecli.models.operators.fixed_convolution import FixedConvolution
from saecli.models.operators.refusal import Unsupported
from saecli.models.operators.windows import convolution

# These take a convolution's bfloat16 maps as they are. Any other operator gets float32.
_KEEPING_BFLOAT16 = "Relu", "Add", "MaxPool"


class _Step(NamedTuple):
    name: str
    run: Callable[..., Any]
    inputs: list[Any]  # a tensor's name, or a value in a tuple
    outputs: dict[int, str]  # by place, those that are read
    spent: list[str]  # tensors that no later step reads


class Interpreter:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph, self.opset = model.graph, opset_of(model)
        unknown = unsupported(graph)
        if unknown:
            raise Unsupported(", ".join(sorted(unknown)))
        self.outputs = [value.name for value in graph.output]
        readers = Counter([*self.outputs, *(name for node in graph.node for name in node.input)])
        self.constants = {
            tensor.name: to_torch(tensor) for tensor in graph.initializer if readers[tensor.name]
        }
        self.in_bfloat16 = False  # its convolutions
        self.has_groups = any(attributes_of(node).get("group", 1) > 1 for node in graph.node)
        self.steps = []
        for node in graph.node:
            readers.subtract(node.input)
            outputs = {n: name for n, name in enumerate(node.output) if name and readers[name]}
            spent = [name for name in node.input if not readers[name]]
            self.steps.append(_Step(full_name(node), *self._call(node), outputs, spent))

    def _call(self, node: onnx.NodeProto) -> tuple[Callable[..., Any], list[Any]]:
        function, attributes = OPERATORS[full_name(node)], attributes_of(node)
        signature = inspect.signature(function)
        parameters = signature.parameters
        of_graph = {"opset": self.opset, "outputs": len(node.output)}
        attributes |= {name: value for name, value in of_graph.items() if name in parameters}
        inputs: list[Any] = [name or (None,) for name in node.input]
        while inputs[-1] == (None,):
            inputs.pop()
        try:
            signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise Unsupported(f"this {full_name(node)}: {error}") from None
        for place, parameter in enumerate(parameters_of(node)[: len(inputs)]):
            if parameter in NUMBERS and inputs[place] in self.constants:
                inputs[place] = (self.constants[inputs[place]].tolist(),)
        if function is convolution and inputs[1] in self.constants:
            function = FixedConvolution()
        return partial(function, **attributes), inputs

    def move_to(self, device: torch.device) -> None:
        self.constants = {name: tensor.to(device) for name, tensor in self.constants.items()}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        values = {**self.constants, **inputs}
        for operator, run, arguments, outputs, spent in self.steps:
            given = [values[own] if isinstance(own, str) else own[0] for own in arguments]
            if self.in_bfloat16 and operator not in _KEEPING_BFLOAT16:
                given = [given[0].bfloat16(), *given[1:]] if operator == "Conv" else _widened(given)
            try:
                results = run(*given)
            except (Unsupported, NotImplementedError) as error:  # torch's, for a type
                raise Unsupported(f"{operator} with {error}") from None
            results = results if isinstance(results, tuple) else (results,)
            for place, name in outputs.items():
                if place >= len(results) or results[place] is None:
                    raise Unsupported(f"{operator}'s output {place}")
                values[name] = results[place]
            for name in spent:
                values.pop(name, None)
        return [values[name] for name in self.outputs]


def _widened(arguments: list[Any]) -> list[Any]:
    return [
        own.float() if getattr(own, "dtype", None) == torch.bfloat16 else own for own in arguments
    ]


def to_torch(tensor: onnx.TensorProto) -> Tensor:
    array = numpy_helper.to_array(tensor)
    if tensor.data_type in FLOATS:
        values = torch.from_numpy(array.astype("float32"))
    else:
        values = torch.tensor(array, dtype=element_type(tensor.data_type))
    # As images are held. Otherwise torch copies a convolution's weights on every pass.
    return values.contiguous(memory_format=torch.channels_last) if values.ndim == 4 else values


def parameters_of(node: onnx.NodeProto) -> list[str]:
    """What its inputs are called, in order. An unknown operator's and Concat's have no names."""
    function = OPERATORS.get(full_name(node))
    parameters = inspect.signature(function).parameters.values() if function else []
    return [part.name for part in parameters if part.kind == part.POSITIONAL_OR_KEYWORD]


def unsupported(graph: onnx.GraphProto) -> set[str]:
    return set(map(full_name, graph.node)) - OPERATORS.keys()
