"""How far an attack on the first release carries on full-size photos, and what it costs.

python -m benchmarks.photos MODELS DATASET POOD [--targets hen --eps 32 --seeds 0 1 2]

Without --targets, it takes ten that are drawn at random, and are the same in every run.
Times are in plain gradients: that of one image through the first release, in the same run.
The models take photos that are squashed to one size.
"""

import argparse
import time
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

import saecli
from benchmarks.plain import Release
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.pixels import to_images, to_pixels
from saecli.attacks.attacker import Attacker
from saecli.workflows.audit.transformer_copy import transformer_copy

DRAW_SEED = 2027


def seconds_a_gradient(release, rounds=4, batch=4):
    images, times = torch.rand(batch, 3, *release.size, requires_grad=True), []
    for _ in range(rounds + 1):
        start = time.process_time()
        torch.autograd.grad(release(images).sum(), images)
        times.append(time.process_time() - start)
    return fmean(times[1:]) / batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "dataset", "pood", "--out"):
        parser.add_argument(name)
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--methods", nargs="+", default=["sae-plus"])
    parser.add_argument("--eps", nargs="+", type=int, default=[32])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--clip", default="none")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--transformer", metavar="DIR", help="attack a copy of f_1, kept there")
    given = parser.parse_args()
    keep_freed_memory()
    models = saecli.find_models(given.models, io=saecli.ModelIO(resize="squash", scale=1))
    test = saecli.load_images(given.dataset).sample(given.limit, 0)
    pood, releases = saecli.load_images(given.pood, "train"), [*map(Release, models)]
    drawn = np.random.default_rng(DRAW_SEED).choice(releases[0].classes, 10, replace=False)
    attacked_model, augment = models[0], {}
    if given.transformer:  # as an audit's inherited attacker does
        settings, augment = saecli.AttackSettings(method="sae-plus"), {"augment": True}
        attacker = Attacker(models[0], pood)
        attacked_model = transformer_copy(attacker, settings, Path(given.transformer))
    for method, eps in product(given.methods, given.eps):
        table = []
        for target, seed in product(given.targets or drawn.tolist(), given.seeds):
            own = {"method": method, "target": target, "eps": eps, "seed": seed} | augment
            settings = saecli.AttackSettings(**own, clip=given.clip, steps=given.steps)
            start = time.process_time()
            found = saecli.attack(attacked_model, pood, settings, out=given.out)
            pixels = to_pixels(releases[0].read(test, target))
            attacked = to_images(torch.tensor(found.apply(pixels)))
            cost = (time.process_time() - start) / seconds_a_gradient(releases[0])
            rates = [release.rate(attacked, found.target) for release in releases]
            table.append(rates)
            shown = ", ".join(f"{rate:.1%}" for rate in rates)
            print(
                f"{method}, ε {eps}, {target}, seed {seed}: {shown}; {cost:,.0f} gradients",
                flush=True,
            )
        for model, rates in zip(models, zip(*table, strict=True), strict=True):
            print(f"  {model.path.name}: mean {fmean(rates):.1%}, worst {min(rates):.1%}")


if __name__ == "__main__":
    main()
