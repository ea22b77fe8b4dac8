"""saecli's adversary in a LightningModule. It needs `pip install lightning`.

python with_lightning.py images/train resnet18.a1_in1k last.ckpt [EPOCHS] [SIDE]

The checkpoint holds the adversary too, so a repeat with more epochs goes on from there.
"""

import sys
from pathlib import Path

import lightning
import timm
import torch
from torchvision import datasets, transforms

import saecli


class Classifier(lightning.LightningModule):
    def __init__(self, name, classes, side, steps):
        super().__init__()
        self.normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.model = timm.create_model(name, pretrained="." in name, num_classes=classes)
        threat = saecli.Threat(goal=saecli.WrongAnswer(), constraint=saecli.SharedDelta(eps=8))
        self.adversary = saecli.Adversary(threat, side, steps)

    def forward(self, images):
        return self.model(self.normalise(images))

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self(self.adversary(images)), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4)


def main(folder, name, checkpoint, epochs="20", side="64"):
    epochs, side = int(epochs), int(side)
    steps = [transforms.RandomResizedCrop(side, (0.5, 1)), transforms.ToTensor()]
    data = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(data, 32, shuffle=True, drop_last=True)
    classifier = Classifier(name, len(data.classes), side, epochs * len(loader))
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False)
    trainer.fit(classifier, loader, ckpt_path=checkpoint if Path(checkpoint).exists() else None)
    trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
