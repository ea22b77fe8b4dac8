"""The time of `saecli --help`, and peak memory as images and models are added.

python -m benchmarks.footprint
"""

import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

import saecli

SIDE = 224
CLASSES = [f"kind {letter}" for letter in "abcdefghij"]


def write_model(path: Path, seed: int) -> None:
    """Nearly as many weights as ResNet-32, but little arithmetic."""
    weights = (
        np.random.RandomState(seed).randn(3 * (SIDE // 2) ** 2, len(CLASSES)).astype(np.float32)
    )
    nodes = [
        helper.make_node("AveragePool", ["x"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["pooled"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["z"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ["N", len(CLASSES)])],
        [numpy_helper.from_array(weights, "w")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def run(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak resident MiB (as Linux counts it)."""
    command = [sys.executable, "-m", "saecli", *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def stream_epoch(folder: Path, count: int) -> tuple[float, float]:
    """Peak MiB of the trainer's process and of its largest worker: quick's batch, no network."""
    import torch

    from cil_export.batches import Batches
    from cil_export.common.allocator import keep_freed_memory

    keep_freed_memory()  # as train-cil does
    images = saecli.load_images(folder, "train").sample(count, 0)
    for _ in Batches(images, CLASSES, SIDE, torch.device("cpu")).epoch(np.arange(count), 64, 0):
        pass
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return own.ru_maxrss / 1024, workers.ru_maxrss / 1024


def main() -> None:
    print(f"--help: {median(run('--help')[0] for _ in range(9)):.2f} s")
    with TemporaryDirectory() as name:
        folder = Path(name)
        for label, class_name in enumerate(CLASSES):
            (place := folder / "images" / class_name).mkdir(parents=True)
            Image.new("RGB", (SIDE, SIDE), (25 * label, 90, 160)).save(place / "0.jpg")
            for copy in range(1, 1000):
                (place / f"{copy}.jpg").hardlink_to(place / "0.jpg")
        paths = [folder / f"model_{number}.onnx" for number in range(100)]
        for seed, path in enumerate(paths):
            write_model(path, seed)
        (folder / "labels.txt").write_text("\n".join(CLASSES))
        delta = folder / "delta.safetensors"
        saecli.Perturbation(np.zeros((3, SIDE, SIDE), np.float32), CLASSES[0], 8).save(delta)
        flags = "--dataset", folder / "images", "--delta", delta, "--scale", 1, "--no-cache"
        for images, models in ((1000, 1), (10_000, 1), (100, 10), (100, 100)):
            _, peak = run("evaluate", *paths[:models], *flags, "--limit", images)
            print(f"evaluate, {images:,} images at {SIDE} px, {models} models: {peak:.0f} MiB")
        for images in (1000, 10_000):
            with ProcessPoolExecutor(1) as pool:
                own, worker = pool.submit(stream_epoch, folder / "images", images).result()
            print(f"a training epoch's {images:,} images: {own:.0f} MiB, a worker {worker:.0f} MiB")


if __name__ == "__main__":
    main()
