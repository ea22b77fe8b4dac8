"""SAE+ against plain universal PGD, on a pretrained ResNet-18 that learns three tasks at 128 px.

python -m benchmarks.pretrained CIFAR100 POOD FOLDER [STEPS]

The images are CIFAR-100's, upsampled from 32 px: the first 20 classes of the usual order, 120
training images each. Both attacks take the same steps of 16 images. PGD is the example plug-in's.
Repeat the command to resume.
"""

import sys
from pathlib import Path
from statistics import fmean

import numpy as np

import saecli
from cil_export.common.allocator import keep_freed_memory
from cil_export.split import order_classes
from examples.plugin.saecli_example.pgd import PGD

CLASSES, TRAINING_IMAGES, TEST_IMAGES = 20, 120, 20
TARGETS = ("bicycle", "snake", "table")
TRAINING = {"backbone": "timm:resnet18.a1_in1k", "image_size": 128, "preset": "quick"}
TRAINING |= {"initial_classes": 10, "increment": 5, "memory_size": 200}


def sequence(source, folder):
    arrays, names = (
        {},
        order_classes(saecli.load_images(source).class_names, saecli.TrainSettings()),
    )
    for split, count in (("train", TRAINING_IMAGES), ("test", TEST_IMAGES)):
        images = saecli.load_images(source, split)
        labels = np.array(images.class_names)[images.labels]
        chosen = np.concatenate(
            [np.flatnonzero(labels == name)[:count] for name in names[:CLASSES]]
        )
        arrays |= {
            f"{split}_images": images.read(chosen, (32, 32)),
            f"{split}_labels": labels[chosen],
        }
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(data := folder / "images.npz", **arrays)
    trained = saecli.train_cil(
        data, saecli.TrainSettings(**TRAINING, class_order=names[:CLASSES]), run=folder
    )
    print("Accuracy:", ", ".join(f"{accuracy:.1%}" for accuracy in trained.accuracies), flush=True)
    return saecli.find_models(*saecli.export(folder)), saecli.load_images(data)


def main():
    keep_freed_memory()
    source, pood, folder, *steps = sys.argv[1:]
    models, test = sequence(source, Path(folder))
    saecli.register_attack("pgd", PGD)
    public = saecli.load_images(pood, "train")
    for eps in (16, 8):
        for method in ("sae-plus", "pgd"):
            given = {"method": method, "eps": eps, "clip": "none", "steps": next(iter(steps), None)}
            results = [
                saecli.evaluate(
                    models,
                    test,
                    saecli.attack(
                        models[0],
                        public,
                        saecli.AttackSettings(target=target, **given),
                        out=Path(folder, "perturbations"),
                    ),
                )
                for target in TARGETS
            ]
            own = [result.strength.asr for result in results]
            print(
                f"ε {eps}, {method}: on f_1's own classes {fmean(own):.1%} "
                f"({', '.join(f'{rate:.0%}' for rate in own)}), "
                f"SASR {fmean(result.sasr for result in results):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
