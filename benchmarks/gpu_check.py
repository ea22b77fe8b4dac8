"""Proves the CUDA path against the CPU, with no download: `make gpu-check`.

python -m benchmarks.gpu_check [cpu]

`cpu` runs the same script with the CPU on both sides, which only proves the script.
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

import saecli
from cil_export.common.devices import choose_device
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.targets import learned_classes
from saecli.data import icons
from saecli.demo.demo import PACKAGED_CLIP, write_zip
from saecli.workflows.retrain.retrain import harden
from saecli.workflows.retrain.settings import HardenSettings
from saecli.workflows.sweep.grid import Grid
from saecli.workflows.sweep.settings import Cluster

DEVICE = sys.argv[1] if sys.argv[1:] else "cuda"
STEPS, BATCH = 30, 16


def timed(name, images, work):
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start, result = time.perf_counter(), work()
    seconds = time.perf_counter() - start
    peak = (
        f", peak {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB" if DEVICE == "cuda" else ""
    )
    print(
        f"{name}: {seconds:.1f} s, {images / seconds:,.0f} images/s with start-up{peak}", flush=True
    )
    return result


def agrees(name, on_device, on_cpu, tolerance):
    verdict = "ok" if abs(on_device - on_cpu) <= tolerance else "FAULT"
    print(f"  {verdict}: {name} is {on_device:.1%} on {DEVICE} and {on_cpu:.1%} on the CPU")
    return verdict == "ok"


def check(folder):
    names, data = icons.CLASSES[:8], folder / "icons.zip"
    write_zip(
        data, {"train": icons.draw(names, 200, "train"), "test": icons.draw(names, 25, "test")}
    )
    test, pood = saecli.load_images(data), icons.draw(icons.POOD_CLASSES, 4, "pood")
    write_zip(folder / "pood.zip", {"train": pood})
    settings = saecli.TrainSettings(
        preset="quick", backbone="resnet8", tasks=2, epochs=8, memory_size=200
    )

    def train(device, run):
        return saecli.train_cil(data, settings, run=folder / run, device=device).average_accuracy

    accuracy = timed("Training", 8 * 1800, lambda: train(DEVICE, "device"))
    checks = [agrees("accuracy", accuracy, train("cpu", "cpu"), 0.15)]
    models = saecli.find_models(*saecli.export(folder / "device"))
    for method in ATTACKS.built_in:
        own = saecli.AttackSettings(
            target=learned_classes(models[0])[0],
            method=method,
            clip=f"local-dir:{PACKAGED_CLIP}",
            preset="quick",
            steps=STEPS,
        )

        def attack(device, own=own):
            return saecli.attack(models[0], pood, own, device=device)

        def sasr(found, device):
            return saecli.evaluate(models, test, found, device=device).sasr

        found = timed(ATTACKS[method].title, STEPS * BATCH, lambda attack=attack: attack(DEVICE))
        measured = timed("  Evaluation", 6 * len(test), lambda found=found: sasr(found, DEVICE))
        checks.append(agrees("its SASR", measured, sasr(found, "cpu"), 0.02))
        if ATTACKS[method].kind == "additive":
            checks.append(
                agrees("the SASR of a δ made", measured, sasr(attack("cpu"), "cpu"), 0.15)
            )
    checks += [compiled_agrees(models, pood, test), ray_agrees(folder, models, data)]
    checks.append(hardening_agrees(folder, models, data, pood))
    return all(checks)


def compiled_agrees(models, pood, test):
    def sasr(compiles):
        own = saecli.AttackSettings(
            target=learned_classes(models[0])[0],
            clip=f"local-dir:{PACKAGED_CLIP}",
            preset="quick",
            steps=STEPS,
            compile=compiles,
        )
        found = saecli.attack(models[0], pood, own, device=DEVICE if compiles else "cpu")
        return saecli.evaluate(models, test, found, device="cpu").sasr

    measured = timed("--compile", STEPS * BATCH, lambda: sasr(True))
    return agrees("the SASR of a δ made", measured, sasr(False), 0.15)


def hardening_agrees(folder, models, data, pood):
    images = [saecli.load_images(data, split) for split in ("train", "test")]
    target = learned_classes(models[0])[0]
    attack = saecli.AttackSettings(
        target=target, method="sae-plus", eps=8, clip="none", preset="quick", steps=STEPS
    )

    def accuracy(device, name):
        return harden(
            *(models, *images, pood, attack, folder / f"{name}.onnx"),
            *(HardenSettings(steps=10 * STEPS), saecli.AuditSettings()),
            gate=saecli.Gate(),
            evaluation=saecli.EvaluationSettings(),
            device=device,
        ).accuracy.overall.after

    measured = timed("Hardening", 10 * STEPS * 32, lambda: accuracy(DEVICE, "hard-device"))
    return agrees("the hardened accuracy", measured, accuracy("cpu", "hard-cpu"), 0.1)


def ray_agrees(folder, models, data):
    """A sweep on one local node, whose jobs each ask for the GPU."""
    # Read when Ray is imported: stay on loopback, and report nothing.
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    from ray import cluster_utils

    grid = Grid(
        datasets=str(data),
        methods={"name": "checked", "models": str(models[0].path.parent)},
        attacks="uap",
        targets=1,
        preset="quick",
        pood=str(folder / "pood.zip"),
        clip="none",
        attack={"steps": STEPS},
    )
    # Without this file, Ray asks the clouds' metadata services which one it runs on.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    node = {"num_gpus": int(DEVICE == "cuda"), "node_ip_address": "127.0.0.1"}
    with mock.patch.dict(os.environ, HOME=str(folder)):
        nodes = cluster_utils.Cluster(True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster = Cluster(ray=nodes.address)
            (row,) = saecli.sweep(grid, folder / "ray", cluster=cluster, device=DEVICE)
        finally:
            nodes.shutdown()
    if row.failure:
        print(f"  FAULT: under Ray, {row.failure}")
        return False
    (local,) = saecli.sweep(grid, folder / "local", device="cpu")
    return agrees("the SASR under Ray", row.result.sasr, local.result.sasr, 0.15)


def main():
    try:
        choose_device(DEVICE)
    except saecli.InputError as error:
        sys.exit(str(error))
    with TemporaryDirectory() as folder:
        os.environ["SAECLI_CACHE"] = folder
        sys.exit(0 if check(Path(folder)) else "The two devices disagree.")


if __name__ == "__main__":
    main()
