"""Choosing a torch device, without ever falling back silently."""

import torch

from cil_export.common.errors import InputError
from cil_export.common.settings import DeviceChoice, Preset


def choose_device(choice: DeviceChoice) -> torch.device:
    if choice == "cpu":
        return torch.device("cpu")
    if choice == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "--device cuda: torch finds no usable GPU. Check the driver with nvidia-smi, "
            "or use --device cpu."
        )
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def default_preset(device: torch.device) -> Preset:
    return "paper" if device.type == "cuda" else "quick"


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to the device without waiting for the work queued there."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 on GPUs that have it. It has float32's range, so no loss scaling is needed."""
    if enabled and device.type == "cuda" and torch.cuda.is_bf16_supported(False):
        return torch.autocast("cuda", torch.bfloat16)
    return torch.autocast("cpu", enabled=False)
