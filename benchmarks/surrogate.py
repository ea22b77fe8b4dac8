"""A gradient through f_1 rebuilt from ONNX, against the torch module that it was exported from.

python -m benchmarks.surrogate RUN_FOLDER [--compile]
The module is at its fastest: frozen, channels-last, and with BatchNorm folded away.
"""

import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import DEVICE, median_seconds
from cil_export.checkpoints import Checkpoints
from cil_export.common.allocator import keep_freed_memory
from saecli import find_models
from saecli.models.classifier import OnnxClassifier
from saecli.models.surrogate import Surrogate
from saecli.workflows.run_folder import RunFolder

BATCHES = (32, 256) if DEVICE.type == "cuda" else (8, 16, 32)


def gradient(network, images):
    return torch.autograd.grad(network(images).logits[:, 0].sum(), images)


def main():
    keep_freed_memory()
    run = RunFolder(Path(sys.argv[1]))
    model = OnnxClassifier(find_models(run.models)[0])
    native = Checkpoints(run.checkpoints).load_task(0).predictor().frozen_copy()
    native.to(DEVICE, memory_format=torch.channels_last)
    for batch in BATCHES:
        rebuilt = Surrogate(model, model.signature.size, batch)
        rebuilt.move_to(DEVICE, compiles="--compile" in sys.argv)
        pixels = torch.rand(batch, *model.signature.size, 3, device=DEVICE)
        images = pixels.permute(0, 3, 1, 2).requires_grad_()
        ours, theirs = median_seconds([partial(gradient, n, images) for n in (rebuilt, native)], 60)
        rates = f"{batch / ours:.0f} against {batch / theirs:.0f} images/s"
        print(f"batch {batch}: {rates}, {theirs / ours:.0%}")


if __name__ == "__main__":
    main()
