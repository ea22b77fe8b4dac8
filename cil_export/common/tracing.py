"""From a torch module to an ONNX graph."""

import logging
import warnings

import onnx
import torch
from torch import Tensor, nn

OPSET = 18


def trace(module: nn.Module, sample: Tensor, outputs: list[str]) -> onnx.ModelProto:
    """A graph that takes any number of `images`."""
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module.eval(),
            (sample[:2].contiguous(),),
            input_names=["images"],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with the exporting machine's paths
    return model
