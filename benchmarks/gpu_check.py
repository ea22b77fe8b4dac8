"""Proves the CUDA path against the CPU, with no download: `make gpu-check`.

python -m benchmarks.gpu_check [cpu]

`cpu` runs the same script with the CPU on both sides, which only proves the script.
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import saecli
from cil_export.common.devices import choose_device
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.targets import learned_classes
from saecli.data import icons
from saecli.demo.demo import PACKAGED_CLIP, write_zip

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
    return all(checks)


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
