"""Choosing a torch device, without ever falling back silently."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cil_export.common.errors import InputError
from cil_export.common.settings import DeviceChoice, Preset

# By CUDA's major version.
_OLDEST_DRIVER = {"12": 525, "13": 580}
_OLDER_WHEELS = (
    "Or else install torch and onnxruntime-gpu in their CUDA 12.6 builds, or use --device cpu."
)


def choose_device(choice: DeviceChoice) -> torch.device:
    if choice == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        _require_known_card()
        return torch.device("cuda")
    _require_recent_driver()
    if choice == "cuda":
        raise InputError(
            "--device cuda: torch finds no usable GPU. Check the driver with nvidia-smi, "
            "or use --device cpu."
        )
    return torch.device("cpu")


def _require_known_card() -> None:
    """torch would only warn, and fail at the first kernel."""
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list() if "sm_" in name]
    major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        raise InputError(
            f"This torch needs a GPU of compute capability {min(built) / 10} or later, and the "
            f"{torch.cuda.get_device_name()} has {major}.{minor}. Use a newer card. {_OLDER_WHEELS}"
        )


def _require_recent_driver() -> None:
    """With an old driver torch sees no GPU, and the work would quietly take days on the CPU."""
    needed = _OLDEST_DRIVER.get((torch.version.cuda or "").partition(".")[0])
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not needed or is_hidden or not (program := shutil.which("nvidia-smi")):
        return
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    if driver.isdecimal() and int(driver) < needed:
        raise InputError(
            f"This torch is built for CUDA {torch.version.cuda}, which needs NVIDIA's driver "
            f"{needed} or later, and {driver} is installed. Upgrade the driver. {_OLDER_WHEELS}"
        )


def free_memory(device: torch.device) -> int | None:
    """A GPU's, in bytes, with what torch holds and doesn't use."""
    if device.type != "cuda":
        return None
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN uses TF32 by default, which makes results depend on the GPU's generation."""
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def default_preset(device: torch.device) -> Preset:
    return "paper" if device.type == "cuda" else "quick"


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to the device without waiting for the work queued there."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    return torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 on GPUs that have it. It has float32's range, so no loss scaling is needed."""
    if enabled and device.type == "cuda" and has_bfloat16(device):
        return torch.autocast("cuda", torch.bfloat16)
    return torch.autocast("cpu", enabled=False)
