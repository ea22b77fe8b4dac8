"""onnxruntime sessions that run where they were asked to, or not at all."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from cil_export.common.errors import InputError, reading
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.settings import DeviceChoice

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


def uses_gpu(device: DeviceChoice, listener: Listener = ignore) -> bool:
    # The GPU wheel lists CUDA on any machine. Asking for the driver first spares loading torch.
    if device == "cpu" or (device == "auto" and not shutil.which("nvidia-smi")):
        return False
    from cil_export.common.devices import choose_device

    return choose_device(device, listener).type == "cuda"


def choose_provider(device: DeviceChoice, listener: Listener = ignore) -> str:
    if not uses_gpu(device, listener):
        return CPU
    if CUDA not in onnxruntime.get_available_providers():
        text = (
            "This onnxruntime has no CUDA provider, so torch attacks on the GPU and the models are "
            "measured on the CPU. To measure on the GPU, install onnxruntime-gpu in its place."
        )
        listener(Message(text, warning=True))
        return CPU
    onnxruntime.preload_dlls()
    return CUDA


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures are raised; the log would only repeat them
    threads = os.environ.get("OMP_NUM_THREADS", "")  # so that one setting limits torch too
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    return options


def open_session(
    path: Path | str, provider: str, graph: bytes | None = None
) -> onnxruntime.InferenceSession:
    """Given `graph`, the path names it and says where its weights are."""
    # TF32 would make predictions depend on the GPU's generation.
    providers = [(CUDA, {"use_tf32": "0"}), CPU] if provider == CUDA else [CPU]
    options, folder = session_options(), str(Path(path).parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    with reading(path, "a model that onnxruntime can run", "Export it with standard operators."):
        session = onnxruntime.InferenceSession(
            graph or str(path), options, providers=providers, enable_fallback=0
        )
    session.disable_fallback()
    if session.get_providers()[0] != provider:
        raise InputError(
            "onnxruntime couldn't start CUDA. It needs the same CUDA and cuDNN major versions "
            "as torch. Fix the installation, or use --device cpu."
        )
    return session


def folding_session(model: onnx.ModelProto, saved_to: str = "") -> onnxruntime.InferenceSession:
    """It folds constants, and brings in none of onnxruntime's own operators."""
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # so that weights fold too
    options.optimized_model_filepath = saved_to
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=[CPU], enable_fallback=0
    )


def sample(model: onnx.ModelProto, names: list[str]) -> list[np.ndarray]:
    """These tensors, for inputs of all ones."""
    outputs, feed = model.graph.output, {}
    for value in model.graph.input:
        tensor_type = value.type.tensor_type
        shape = [dim.dim_value or 1 for dim in tensor_type.shape.dim]
        feed[value.name] = np.ones(shape, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    added = set(names) - {value.name for value in outputs}
    outputs.extend(map(helper.make_empty_tensor_value_info, added))
    session = folding_session(model)
    del outputs[len(outputs) - len(added) :]
    return session.run(names, feed)


def run_operator(
    name: str, inputs: Sequence[np.ndarray | None], domain: str = "", **attributes: Any
) -> np.ndarray:
    """onnxruntime's own answer, at opset 19."""
    given = {f"x{n}": value for n, value in enumerate(inputs) if value is not None}
    names = [f"x{n}" if f"x{n}" in given else "" for n in range(len(inputs))]
    node = helper.make_node(name, names, ["y"], domain=domain, **attributes)
    tensors = [numpy_helper.from_array(value, input_name) for input_name, value in given.items()]
    graph = helper.make_graph([node], name, [], [helper.make_empty_tensor_value_info("y")], tensors)
    opsets = [helper.make_opsetid(domain, 1 if domain else 19)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return open_session(f"A {name} operator", CPU, model.SerializeToString()).run(None, {})[0]
