"""A gradient through f_1 rebuilt from ONNX, against the torch module that it was exported from.

python -m benchmarks.surrogate [RUN_FOLDER] [--compile]

Without a folder: ResNet-50 and ViT-B/16, with random weights, through torch's default export,
whose batch is fixed at 1. With one: its f_1, against the module with BatchNorm folded away.
Every module is frozen and channels-last.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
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
    found = network(images)
    return torch.autograd.grad(getattr(found, "logits", found)[:, 0].sum(), images)


def compare(name, native, spec, batches, rounds):
    model = OnnxClassifier(spec)
    native.to(DEVICE, memory_format=torch.channels_last)
    rebuilt = Surrogate(model, model.signature.size, 1)
    rebuilt.move_to(DEVICE, compiles="--compile" in sys.argv)
    for batch in batches:
        pixels = torch.rand(batch, *model.signature.size, 3, device=DEVICE)
        images = pixels.permute(0, 3, 1, 2).requires_grad_()
        ours, theirs = median_seconds(
            [partial(gradient, n, images) for n in (rebuilt, native)], rounds
        )
        rates = f"{batch / ours:.1f} against {batch / theirs:.1f} images/s"
        print(f"{name}, batch {batch}: {rates}, {theirs / ours:.0%}", flush=True)


def main():
    keep_freed_memory()
    if folders := [word for word in sys.argv[1:] if word != "--compile"]:
        run = RunFolder(Path(folders[0]))
        native = Checkpoints(run.checkpoints).load_task(0).predictor().frozen_copy()
        compare("f_1", native, find_models(run.models)[0], BATCHES, 60)
        return
    for name in ("resnet50", "vit_base_patch16_224"):
        native = timm.create_model(name).eval().requires_grad_(False)
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            torch.onnx.export(native, (torch.rand(1, 3, 224, 224),), path, verbose=False)
            compare(name, native, find_models(path)[0], BATCHES[:1], 3)


if __name__ == "__main__":
    main()
