"""Choosing a torch device, without ever falling back silently."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.settings import DeviceChoice, Preset

# By CUDA's major version.
_OLDEST_DRIVER = {"12": 525, "13": 580}
_OLDER_WHEELS = (
    "Or else install torch for CUDA 12.6 with onnxruntime-gpu 1.26, or use --device cpu."
)


def choose_device(choice: DeviceChoice, listener: Listener = ignore) -> torch.device:
    """`listener` is told if the machine has a GPU that goes unused."""
    if choice == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        _require_known_card()
        return torch.device("cuda")
    cause = "torch finds no usable GPU. Check the driver with nvidia-smi"
    driver = _driver_version()
    if driver:
        _require_recent(driver)
        if not torch.version.cuda:
            cause = "this torch was built without CUDA. Install a CUDA build of it"
    if choice == "cuda":
        raise InputError(f"--device cuda: {cause}, or use --device cpu.")
    if driver:
        listener(Message(f"The GPU goes unused: {cause}, or use --device cpu.", warning=True))
    return torch.device("cpu")


def _require_known_card() -> None:
    """torch would only warn, and fail at the first kernel."""
    names = torch.cuda.get_arch_list()
    built, portable = (
        [int(re.sub(r"\D", "", name)) for name in names if name.startswith(kind)]
        for kind in ("sm_", "compute_")
    )
    major, minor = torch.cuda.get_device_capability()
    card, has = 10 * major + minor, f"the {torch.cuda.get_device_name()} has {major}.{minor}"
    # A kernel runs on later cards of its own generation. PTX is compiled for any later card.
    usable = [*portable, *(capability for capability in built if capability // 10 == major)]
    if not built or any(capability <= card for capability in usable):
        return
    if card < min(built):
        raise InputError(
            f"This torch needs a GPU of compute capability {min(built) / 10} or later, and {has}. "
            f"Use a newer card. {_OLDER_WHEELS}"
        )
    raise InputError(
        f"This torch has kernels for compute capability {', '.join(str(n / 10) for n in built)}, "
        f"and {has}. Install torch and onnxruntime-gpu for a newer CUDA, or use --device cpu."
    )


def _driver_version() -> int | None:
    """None without an NVIDIA GPU, or if it was hidden on purpose."""
    program = shutil.which("nvidia-smi")
    if not program or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    return int(driver) if driver.isdecimal() else None


def _require_recent(driver: int) -> None:
    """With an old driver torch sees no GPU, and the work would quietly take days on the CPU."""
    needed = _OLDEST_DRIVER.get((torch.version.cuda or "").partition(".")[0], 0)
    if driver < needed:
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


def mixed_precision(device: torch.device, is_long: bool) -> torch.autocast:
    """bfloat16 where the hardware has it. It has float32's range, so no loss scaling is needed.

    On a CPU only long work uses it, so that short runs agree between CPUs.
    """
    if device.type == "cuda" and has_bfloat16(device):
        return torch.autocast("cuda", torch.bfloat16)
    is_used = is_long and device.type == "cpu" and has_bfloat16(device)
    return torch.autocast("cpu", torch.bfloat16, enabled=is_used)
