"""One round of the trainer alone, judged by a plain PGD. Without --eps it trains on clean images.

python -m benchmarks.retraining MODEL DATASET POOD --labels FILE --eps 8 --out hardened.onnx
python -m benchmarks.retraining MODEL DATASET POOD --labels FILE --eps 8 --add 10 --out updated.onnx
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch

import saecli
from benchmarks.plain import Release, reporting, universal_pgd
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.events import ignore
from saecli.evaluation.matching import Outputs
from saecli.models.classifier import OnnxClassifier
from saecli.models.growing import with_more_classes
from saecli.threats.threat import Threat
from saecli.workflows.trainer.data import training_data
from saecli.workflows.trainer.effort import effort_for
from saecli.workflows.trainer.training import Trainer

MEMORY, ATTACK_EPS, ATTACK_IMAGES = 2000, 8, 2000


def grown(model, count, train, work):
    """With more outputs, and the images that a team has: the new classes', and a memory."""
    old, path = model.width, work / "grown.onnx"
    onnx.save(with_more_classes(model, model.names()[old : old + count]), path)
    model = OnnxClassifier(replace(model.spec, path=path))
    truth = Outputs.of(model).truth(train)
    kept = [np.flatnonzero(truth == output)[: MEMORY // old] for output in range(old)]
    return model, train.select(np.sort(np.concatenate([*kept, np.flatnonzero(truth >= old)])))


def retrain(model, train, test, given, work):
    effort = effort_for("quick", on_photos=False)
    data = training_data(
        Outputs.of(model),
        model.signature.size,
        train,
        test,
        saecli.load_images(given.pood, "train"),
        effort.images,
    )
    threat = Threat.of_paper("any", given.eps) if given.eps else None
    start, device = time.process_time(), torch.device("cpu")
    training = Trainer(model, data, threat, (), given.add, effort, given.seed, device, ignore)
    steps = given.steps or (effort.update_steps if given.add else effort.round_steps)
    shutil.copy(training.round(0, steps, work), given.out)
    print(f"{steps} steps in {time.process_time() - start:.0f} CPU s", flush=True)
    return data


def judge(release, train, test, given):
    """It attacks the classes that the model most often gives wrongly, which are the easiest."""
    truth, images = Outputs.of(release.real).truth(test), release.read(test)
    answers, old = release.answers(images), len(release.classes) - given.add
    parts = {"all": truth >= 0, "old": (truth >= 0) & (truth < old), "new": truth >= old}
    for name, is_counted in parts.items():
        if is_counted.any():
            print(f"Accuracy on {name} classes: {(answers == truth)[is_counted].mean():.1%}")
    own, scored = release.read(train.sample(ATTACK_IMAGES, 0)), test.sample(ATTACK_IMAGES, 0)
    for output in np.argsort(-np.bincount(answers[answers != truth]))[: given.targets]:
        target = release.classes[output]
        with reporting(target) as rates:
            delta = universal_pgd(release, own, target, given.eps or ATTACK_EPS, given.attack_steps)
            rates.append(release.rate(release.read(scored, without=target) + delta, target))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "dataset", "pood", "--labels", "--out"):
        parser.add_argument(name)
    numbers = {"eps": 0, "add": 0, "steps": 0, "seed": 0, "targets": 4, "attack-steps": 300}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    keep_freed_memory()
    (spec,) = saecli.find_models(given.model, labels=given.labels)
    train, test = (saecli.load_images(given.dataset, split) for split in ("train", "test"))
    with tempfile.TemporaryDirectory() as folder:
        model = OnnxClassifier(spec)
        if given.add:
            model, train = grown(model, given.add, train, Path(folder))
        data = retrain(model, train, test, given, Path(folder))
    judge(Release(replace(spec, path=Path(given.out))), data.labelled, test, given)


if __name__ == "__main__":
    main()
