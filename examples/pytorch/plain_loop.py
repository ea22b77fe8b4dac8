"""Fine-tunes a timm model against saecli's adversary, and exports it for `saecli audit`.

python plain_loop.py images/train resnet18.a1_in1k models/v1.onnx [EPOCHS] [SIDE]

A name without a dot, such as resnet18, starts from random weights.
"""

import sys
from pathlib import Path

import timm
import torch
from torchvision import datasets, transforms

import saecli

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main(folder, name, out, epochs="20", side="64"):
    epochs, side, normalise = int(epochs), int(side), transforms.Normalize(MEAN, STD)
    steps = [transforms.RandomResizedCrop(side, (0.5, 1)), transforms.ToTensor(), normalise]
    data = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(data, 32, shuffle=True, drop_last=True)
    model = timm.create_model(name, pretrained="." in name, num_classes=len(data.classes))
    optimiser = torch.optim.AdamW(model.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, epochs * len(loader))

    threat = saecli.Threat(goal=saecli.WrongAnswer(), constraint=saecli.SharedDelta(eps=8))  # added
    adversary = saecli.Adversary(threat, side, epochs * len(loader), mean=MEAN, std=STD)  # added
    for epoch in range(epochs):
        for images, labels in loader:
            images = adversary(images)  # added
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            rates.step()
        print(f"Epoch {epoch + 1}: the last loss is {loss.item():.2f}")

    saecli.from_torch(model, data.classes, side, path=out)
    Path(out).with_name("labels.txt").write_text("\n".join(data.classes) + "\n", encoding="utf-8")
    Path(out).with_name("sequence.toml").write_text(f"mean = {list(MEAN)}\nstd = {list(STD)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
