"""Timing rivals in turn, so that a machine's drift falls on all alike."""

import time
from statistics import median

import torch

from cil_export.common.devices import choose_device

DEVICE = choose_device("auto")


def median_seconds(steps, rounds=7):
    """For each step. A first round warms up, and isn't counted."""
    times = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [median(own[1:]) for own in times]
