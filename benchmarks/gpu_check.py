"""Proves the CUDA path against the CPU, with no download: `make gpu-check`.

python -m benchmarks.gpu_check [--cpu] [WORD ...]

`--cpu` runs the same script with the CPU on both sides, which only proves the script.
Words choose the checks whose names hold one of them.
It runs in a bare checkout, and names each check that it skips for want of a package.
`make wheels` gathers the packages that it can't do without, for a machine with no network.
"""

import os
import sys
import time
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import onnxruntime
import torch
from torch import nn

import saecli
from benchmarks.timing import median_seconds
from cil_export.checkpoints import Checkpoints
from cil_export.common.devices import choose_device, default_preset, without_tf32
from cil_export.common.pixels import to_images
from cil_export.export import export_sequence
from cil_export.training import train_sequence
from saecli.attacks.catalogue import ATTACKS
from saecli.attacks.passes import Network
from saecli.data.icons import CLASSES, POOD_CLASSES
from saecli.models.classifier import OnnxClassifier
from saecli.models.differentiable import through_defense
from saecli.models.runtime import CUDA
from saecli.models.surrogate_checks import checked_surrogate

DEVICE = "cpu" if "--cpu" in sys.argv else "cuda"
WORDS = [word.lower() for word in sys.argv[1:] if word != "--cpu"]
MEASURES_ON_DEVICE = CUDA in onnxruntime.get_available_providers()
STEPS, WARM_UP_STEPS = 30, 10
EPS = 8  # at which the attacks only partly succeed
NAMES, SIDE = CLASSES[:8], 32
ENCODER = {"clip": f"local-dir:{Path(saecli.__file__).parent / 'demo/clip'}", "trust_clip": True}


def draw(names, per_class, seed):
    """Each class is a faint pattern of blocks, under noise."""
    patterns = [np.random.default_rng(list(name.encode())).normal(size=(4, 4, 3)) for name in names]
    blocks = np.stack(patterns).repeat(SIDE // 4, 1).repeat(SIDE // 4, 2)
    labels = np.tile(np.arange(len(names)), per_class)
    pixels = np.random.default_rng(seed).normal(128 + 15 * blocks[labels], 20)
    return saecli.ImageSet.from_arrays(pixels.clip(0, 255).astype(np.uint8), labels, names)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def verdict(holds, finding):
    print(f"  {'ok' if holds else 'FAULT'}: {finding}")
    return holds


def agrees(name, on_device, on_cpu, tolerance):
    finding = f"{name} is {on_device:.1%} on {DEVICE} and {on_cpu:.1%} on the CPU"
    return verdict(abs(on_device - on_cpu) <= tolerance, finding)


def are_alike(name, on_device, on_cpu, most):
    """Two rates also agree where both attacks do nothing, or all that can be done."""
    distance = np.linalg.norm(on_device - on_cpu) / np.linalg.norm(on_cpu)
    return verdict(distance <= most, f"the two {name} differ by {distance:.1%} of their length")


def start_alike(on_device, on_cpu):
    ours, theirs = (
        np.array([term["loss"][0] for term in found.provenance["history"]["terms"].values()])
        for found in (on_device, on_cpu)
    )
    losses = f"{ours.round(3)} on {DEVICE} and {theirs.round(3)} on the CPU"
    return verdict(
        np.allclose(ours, theirs, rtol=0.05, atol=1e-3), f"the first losses are {losses}"
    )


def gradients():
    """Through the layers that the trained models lack, and through defenses."""
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.ReLU(), nn.AvgPool2d(3, 1, 1)),
        *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Flatten()),
        nn.Linear(16 * (SIDE // 8) ** 2, len(NAMES)),
    )
    model = OnnxClassifier(saecli.from_torch(network, NAMES, SIDE))
    pixels = draw(NAMES, 2, seed=3).read(np.arange(2 * len(NAMES)), (SIDE, SIDE))

    @without_tf32()
    def gradient(device, kind, defense):
        surrogate = checked_surrogate(model, pixels, len(pixels), device=torch.device(device))
        images = to_images(torch.tensor(pixels)).to(device).requires_grad_()
        logits = Network(surrogate, kind == "soft").logits(through_defense(images, defense))
        return torch.autograd.grad(logits[:, 0].sum(), images)[0].cpu().numpy()

    results = []
    for kind, defense in ("exact", None), ("soft", None), ("soft", "jpeg"), ("soft", "bit-depth"):
        both = (gradient(device, kind, defense) for device in (DEVICE, "cpu"))
        results.append(are_alike(f"{kind} gradients behind {defense or 'no defense'}", *both, 0.05))
    return all(results)


class Checks:
    """Each gives whether the two devices agree. The others need the models of `training`."""

    def __init__(self, folder):
        self.folder, self.preset = folder, default_preset(torch.device(DEVICE))
        self.train, self.test = draw(NAMES, 100, seed=0), draw(NAMES, 25, seed=1)
        self.pood = draw(POOD_CLASSES, 4, seed=2)

    def training(self):
        settings = saecli.TrainSettings(
            preset="quick", backbone="resnet8", tasks=2, epochs=6, class_order=NAMES
        )

        def accuracy(device, run):
            done = train_sequence(self.train, self.test, self.folder / run, settings, device=device)
            return done.average_accuracy

        measured = accuracy(DEVICE, "device")
        paths = export_sequence(self.folder / "device", self.folder / "models")
        self.models = saecli.find_models(*paths)
        return agrees("accuracy", measured, accuracy("cpu", "cpu"), 0.15)

    def attack(self, method, **changes):
        if ATTACKS[method].clip == "needed":
            changes |= ENCODER
        if "clip" in changes:
            import_module("open_clip")  # the attack would report its absence as a bad --clip
        given = {"target": NAMES[0], "eps": EPS, "preset": self.preset, "steps": STEPS}
        given["clip"] = "none"
        settings = saecli.AttackSettings(method=method, **given | changes)
        times = {}

        def note_time(event):
            if isinstance(event, saecli.Progress) and event.done in (WARM_UP_STEPS, STEPS):
                times[event.done] = now()

        found = saecli.attack(
            self.models[0], self.pood, settings, device=DEVICE, listener=note_time
        )
        kind, batch = ATTACKS[method].kind, ATTACKS[method].recipe(self.preset).batch_size
        start, measured = now(), self._sasr(found, DEVICE)
        if kind == "iterative":  # its steps are taken while it is evaluated
            rate = STEPS * len(self.test) / (now() - start)
        else:
            rate = (STEPS - WARM_UP_STEPS) * batch / (times[STEPS] - times[WARM_UP_STEPS])
        bare = self._bare_rate(batch)
        print(f"  {rate:,.0f} images/s, against {bare:,.0f} for bare passes of {batch} through f_1")

        results = []
        if kind == "iterative" or MEASURES_ON_DEVICE:  # otherwise both sides would be the CPU
            results.append(agrees("its SASR", measured, self._sasr(found, "cpu"), 0.02))
        plain = settings.model_copy(update={"compile": False})
        if kind == "additive":
            again = saecli.attack(self.models[0], self.pood, plain, device="cpu")
            results.append(agrees("the SASR of a δ made", measured, self._sasr(again, "cpu"), 0.05))
            results.append(are_alike("δs", found.delta, again.delta, 0.45))
        elif kind != "iterative":  # a network's training drifts apart, and takes a CPU too long
            plain = plain.model_copy(update={"steps": 1})
            again = saecli.attack(self.models[0], self.pood, plain, device="cpu")
            results.append(start_alike(found, again))
        return all(results)

    def _sasr(self, found, device):
        return saecli.evaluate(self.models, self.test, found, device=device).sasr

    def _bare_rate(self, batch):
        """Forward and backward, through the torch module that f_1 was exported from."""
        network = Checkpoints(self.folder / "device").load_task(0).predictor().frozen_copy()
        network.to(DEVICE, memory_format=torch.channels_last)
        pixels = torch.rand(batch, SIDE, SIDE, 3, device=DEVICE)
        images = pixels.permute(0, 3, 1, 2).requires_grad_()
        (seconds,) = median_seconds(
            [lambda: torch.autograd.grad(network(images).logits.sum(), images)]
        )
        return batch / seconds

    def audit(self):
        """Every class at once, as rows of one batch."""
        attack = saecli.AttackSettings(eps=EPS, clip="none", preset=self.preset, steps=STEPS)

        def rates(device, folder):
            start = now()
            found = saecli.audit(
                *(self.models[-1:], self.test, self.pood, attack),
                saecli.AuditSettings(targets=["all"]),
                out=self.folder / folder,
                device=device,
            )
            print(f"  {(now() - start) / len(found.direct):.1f} s a class on {device}")
            return np.mean([result.sasr for result in found.direct])

        return agrees("the mean ASR", rates(DEVICE, "audit"), rates("cpu", "audit-cpu"), 0.05)

    def hardening(self):
        attack = saecli.AttackSettings(
            target=NAMES[0], method="sae-plus", eps=EPS, clip="none", preset="quick", steps=STEPS
        )

        def accuracy(device, name):
            return saecli.harden(
                self.models,
                self.train,
                self.test,
                self.pood,
                attack,
                self.folder / f"{name}.onnx",
                saecli.HardenSettings(steps=3 * STEPS),
                gate=saecli.Gate(max_direct_asr=0.9),
                device=device,
            ).accuracy.overall.after

        measured = accuracy(DEVICE, "hard-device")
        return agrees("the hardened accuracy", measured, accuracy("cpu", "hard-cpu"), 0.1)

    def ray(self):
        """A sweep on one local node, whose jobs each ask for the GPU."""
        # Read when Ray is imported: stay on loopback, and report nothing.
        os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        from ray import cluster_utils

        from saecli.demo.demo import write_zip
        from saecli.workflows.runner import Cluster
        from saecli.workflows.sweep.grid import Grid

        folder = self.folder
        write_zip(folder / "data.zip", {"train": self.train, "test": self.test})
        write_zip(folder / "pood.zip", {"train": self.pood})
        grid = Grid(
            datasets=str(folder / "data.zip"),
            methods={"name": "checked", "models": str(folder / "models")},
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
            return verdict(False, f"under Ray, {row.failure}")
        (local,) = saecli.sweep(grid, folder / "local", device="cpu")
        return agrees("the SASR under Ray", row.result.sasr, local.result.sasr, 0.15)


def timed(name, check):
    print(name, flush=True)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start, result = now(), check()
    print(f"  took {now() - start:.0f} s")
    if DEVICE == "cuda":
        print(f"  peak memory: {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB")
    return result


def check_all(checks):
    results, skipped = [timed("Training", checks.training)], []
    if not MEASURES_ON_DEVICE:
        skipped.append("Evaluation on CUDA, which needs onnxruntime-gpu")
    others = {"Gradients": gradients}
    others |= {ATTACKS[name].title: partial(checks.attack, name) for name in ATTACKS.built_in}
    others["SAE with an encoder"] = partial(checks.attack, "sae", **ENCODER)
    others["SAE with --compile"] = partial(checks.attack, "sae", compile=True)
    others["An audit of every class"] = checks.audit
    others["Hardening"] = checks.hardening
    others["A sweep on Ray"] = checks.ray
    for name, check in others.items():
        if WORDS and not any(word in name.lower() for word in WORDS):
            continue
        try:
            results.append(timed(name, check))
        except ModuleNotFoundError as error:
            if error.name.partition(".")[0] in ("saecli", "cil_export"):
                raise
            print("  skipped")
            skipped.append(f"{name}, which needs {error.name}")
        except Exception:  # time on a GPU is dear, so one fault mustn't hide the others
            results.append(verdict(False, traceback.format_exc()))
    for reason in skipped:
        print(f"Skipped: {reason}.")
    return all(results)


def main():
    try:
        choose_device(DEVICE)
    except saecli.InputError as error:
        sys.exit(str(error))
    with TemporaryDirectory() as folder:
        os.environ["SAECLI_CACHE"] = folder
        sys.exit(0 if check_all(Checks(Path(folder))) else "The two devices disagree.")


if __name__ == "__main__":
    main()
