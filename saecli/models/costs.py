"""What a pass costs in time and memory, and how much of it is affordable."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

# Backward passes need room for gradients and cuDNN's workspace too.
_USABLE_SHARE = 0.5
_MOST_TIMED_RUNS = 5
_ENOUGH_SECONDS = 1


def seconds_of(run: Callable[[], object]) -> float:
    """The mean of a few runs, or of one slow one."""
    run()  # mostly start-up
    start, count = time.perf_counter(), 0
    while count < _MOST_TIMED_RUNS and time.perf_counter() - start < _ENOUGH_SECONDS:
        run()
        count += 1
    return (time.perf_counter() - start) / count


def saved_bytes(forward: Callable[[], object]) -> int:
    """What autograd keeps for the backward pass, weights included."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage  # held, so that no address is used twice
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with hooks, torch.compiler.set_stance("force_eager"):  # or a trial's size would be compiled
        forward()
    return sum(storage.nbytes() for storage in storages.values())


def largest_batch(needed: Callable[[int], int], free: int, most: int) -> int:
    """`needed` gives the bytes for so many images; only small counts are tried."""
    if most <= 2:
        return most
    few, more = 2, min(most, 4)
    per_image = max(1, needed(more) - needed(few)) / (more - few)
    fitting = int(_USABLE_SHARE * free / per_image)
    return most if fitting >= most else 2 ** max(1, fitting.bit_length() - 1)
