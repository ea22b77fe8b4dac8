"""What an attacker gains from a public backbone: `audit --backbone`, beside a plain attack.

python -m benchmarks.stand_in BACKBONE DATASET POOD MODEL [MODEL ...] [--eps 32] [--steps 100]

The models have the same classes and take photos alike. One δ is measured on them all.
The targets are drawn at random from the classes that the stand-in wasn't tuned on.
"""

import argparse
import time
from statistics import fmean

import numpy as np
import timm
import torch
import torch.nn.functional as F

import saecli
from benchmarks.plain import Release
from cil_export.common.allocator import keep_freed_memory
from cil_export.networks.backbones import published_config
from saecli.data.dataset import ranks

TUNED_ON, DRAW_SEED, TARGETS = ("banana", "potato", "lemon"), 2027, 5
PHOTOS, PLAIN_STEPS, PLAIN_BATCH, SHIFT = 10, 250, 12, 4


def plain_stand_in(backbone, images, labels, classes):
    """The frozen backbone, with a linear head that is fitted to those images."""
    config = published_config(backbone)
    size = {"img_size": images.shape[2:]} if config.get("fixed_input_size") else {}
    body = timm.create_model(backbone.removeprefix("timm:"), pretrained=True, num_classes=0, **size)
    body.eval().requires_grad_(False)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    features = body((images - mean) / std)
    head = torch.nn.Linear(features.shape[1], classes)
    optimiser = torch.optim.Adam(head.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(300):
        optimiser.zero_grad()
        F.cross_entropy(head(features), labels).backward()
        optimiser.step()
    head.requires_grad_(False)
    return lambda batch: head(body((batch - mean) / std))


def plain_attack(model, images, target, eps):
    """Adam on the cross-entropy, with each batch shifted."""
    delta = torch.zeros(images.shape[1:], requires_grad=True)
    optimiser = torch.optim.Adam([delta], eps / 255 / 6)
    for _ in range(PLAIN_STEPS):
        batch = (images[torch.randint(len(images), (PLAIN_BATCH,))] + delta).clamp(0, 1)
        batch = batch.roll(torch.randint(-SHIFT, SHIFT + 1, (2,)).tolist(), (2, 3))
        optimiser.zero_grad()
        F.cross_entropy(model(batch), torch.full((PLAIN_BATCH,), target)).backward()
        optimiser.step()
        delta.data.clamp_(-eps / 255, eps / 255)
    return delta.detach()


def plain_deltas(given, models, train, test, targets):
    release, few = Release(models[0]), train.select(ranks(train) < PHOTOS)
    labels = torch.tensor([release.classes.index(few.class_names[label]) for label in few.labels])
    torch.manual_seed(0)
    images = release.read(few)
    model = plain_stand_in(given.backbone, images, labels, len(release.classes))
    return [plain_attack(model, images, release.classes.index(own), given.eps) for own in targets]


def audited_deltas(given, models, train, test, targets):
    """No attack can break that limit, so none stops early."""
    found = saecli.audit(
        models,
        test,
        saecli.load_images(given.pood, "train"),
        saecli.AttackSettings(eps=given.eps, clip="none", steps=given.steps),
        saecli.AuditSettings(backbone=given.backbone, targets=targets),
        gate=saecli.Gate(max_asr=1, trust_order=True, trust_target=True),
        train=train,
        out=given.out,
    )
    print("Accuracy:", ", ".join(f"{model.clean_accuracy:.1%}" for model in found.models))
    files = {result.target: result.perturbation for result in found.results}
    return [torch.tensor(saecli.load_perturbation(files[own]).delta) for own in targets]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("backbone", "dataset", "pood", "--resize"):
        parser.add_argument(name)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--out", default="sae-audit")
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--eps", type=int, default=32)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--attacks", nargs="+", default=["plain", "audit"])
    given = parser.parse_args()
    keep_freed_memory()
    io = saecli.ModelIO(resize=given.resize, scale=1, problem_type="single-label")
    models = [saecli.find_models(path, io=io)[-1] for path in given.models]
    train, test = (saecli.load_images(given.dataset, split) for split in ("train", "test"))
    fresh = sorted(set(test.class_names) - set(TUNED_ON))
    drawn = np.random.default_rng(DRAW_SEED).choice(fresh, TARGETS, replace=False).tolist()
    targets = given.targets or drawn
    for attack in given.attacks:
        start, make = time.process_time(), {"plain": plain_deltas, "audit": audited_deltas}[attack]
        deltas = make(given, models, train, test, targets)
        print(f"{attack}, towards {', '.join(targets)}: {time.process_time() - start:.0f} CPU s")
        for path, release in zip(given.models, map(Release, models), strict=True):
            rates = [
                release.rate(release.read(test, target) + delta, target)
                for target, delta in zip(targets, deltas, strict=True)
            ]
            shown = ", ".join(f"{rate:.1%}" for rate in rates)
            print(f"  {path}: {shown}; mean {fmean(rates):.1%}", flush=True)


if __name__ == "__main__":
    main()
