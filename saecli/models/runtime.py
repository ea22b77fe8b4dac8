"""onnxruntime sessions that run where they were asked to, or not at all."""

import os
import shutil
from pathlib import Path

import onnxruntime

from cil_export.common.errors import InputError, reading
from cil_export.common.settings import DeviceChoice

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


def choose_provider(device: DeviceChoice) -> str:
    # The GPU wheel lists CUDA on any machine. Asking for the driver first spares loading torch.
    if device == "cpu" or (device == "auto" and not shutil.which("nvidia-smi")):
        return CPU
    from cil_export.common.devices import choose_device

    if choose_device(device).type == "cpu":
        return CPU
    if CUDA not in onnxruntime.get_available_providers():
        raise InputError(
            "This onnxruntime has no CUDA provider. Uninstall onnxruntime and onnxruntime-gpu, "
            "then install onnxruntime-gpu alone; or use --device cpu."
        )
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
    """Given `graph`, the path only names it."""
    # TF32 would make predictions depend on the GPU's generation.
    providers = [(CUDA, {"use_tf32": "0"}), CPU] if provider == CUDA else [CPU]
    with reading(path, "a model that onnxruntime can run", "Export it with standard operators."):
        session = onnxruntime.InferenceSession(
            graph or str(path), session_options(), providers=providers, enable_fallback=0
        )
    session.disable_fallback()
    if session.get_providers()[0] != provider:
        raise InputError(
            "onnxruntime couldn't start CUDA. It needs the same CUDA and cuDNN major versions "
            "as torch. Fix the installation, or use --device cpu."
        )
    return session
