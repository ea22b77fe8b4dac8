"""What `saecli.Adversary` adds to a team's own fine-tuning, and what it costs.

python -m benchmarks.own_loop DATASET LABELS FOLDER [--eps 16] [--side 64] [--epochs 10 5 5]

A pretrained ResNet-18 learns half of the classes of LABELS, then three quarters, then all, each
time on every image of those. `--eps 0` leaves the adversary out. Audit FOLDER/v3.onnx afterwards,
with `--resize squash --trust-preprocessing`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import timm
import torch
from torchvision import transforms

import saecli
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.images import Geometry

BATCH = 32
SHARES = 0.5, 0.75, 1  # of the classes, in each release
NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def read(source, split, names, side):
    images = saecli.load_images(source, split).fitted_by(Geometry(resize="squash"))
    pixels = torch.tensor(images.read(np.arange(len(images)), (side, side)))
    labels = [names.index(images.class_names[label]) for label in images.labels]
    return pixels.permute(0, 3, 1, 2) / 255, torch.tensor(labels)


def widen(model, classes):
    earlier = model.fc.state_dict()
    model.reset_classifier(classes)
    for name, tensor in model.fc.state_dict().items():
        tensor[: len(earlier[name])] = earlier[name]


def fine_tune(model, adversary, images, labels, epochs):
    crop = transforms.RandomResizedCrop(images.shape[-1], (0.5, 1))
    view = transforms.Compose([crop, transforms.RandomHorizontalFlip()])
    body = [own for name, own in model.named_parameters() if not name.startswith("fc.")]
    optimiser = torch.optim.AdamW([{"params": body}, {"params": model.fc.parameters()}], fused=True)
    steps = len(images) // BATCH
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, [1e-3, 1e-2], epochs * steps)
    for _ in range(epochs):
        for places in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            batch = adversary(torch.stack([*map(view, images[places])]))
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(NORMALISE(batch)), labels[places]).backward()
            optimiser.step()
            rates.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "dataset", "labels", "folder":
        parser.add_argument(name, type=Path)
    for name, default in ("--eps", 16), ("--side", 64), ("--seed", 0):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--epochs", type=int, nargs=3, default=(10, 5, 5))
    given = parser.parse_args()
    keep_freed_memory()
    names, side = given.labels.read_text().split(), given.side
    train, test = (read(given.dataset, split, names, side) for split in ("train", "test"))
    torch.manual_seed(given.seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=1)
    adversary = torch.nn.Identity()
    if given.eps:
        budget = saecli.SharedDelta(eps=given.eps)
        adversary = saecli.Adversary(
            saecli.Threat(goal=saecli.WrongAnswer(), constraint=budget), side
        )
    for number, (share, epochs) in enumerate(zip(SHARES, given.epochs, strict=True), 1):
        classes, start = round(share * len(names)), time.process_time()
        widen(model, classes)
        fine_tune(model.train(), adversary, *(own[train[1] < classes] for own in train), epochs)
        seconds, (images, labels) = (
            time.process_time() - start,
            (own[test[1] < classes] for own in test),
        )
        with torch.no_grad():
            accuracy = (model.eval()(NORMALISE(images)).argmax(1) == labels).float().mean()
        print(f"v{number}: accuracy {accuracy:.1%}, after {seconds:.0f} s", flush=True)
    given.folder.mkdir(parents=True, exist_ok=True)
    whole, example = torch.nn.Sequential(NORMALISE, model), images[:1]
    axes = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(whole.eval(), (example,), given.folder / "v3.onnx", dynamo=False, **axes)


if __name__ == "__main__":
    main()
