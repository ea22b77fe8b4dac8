"""Whether an attacker gains by hardening their own f_1 before they attack it.

python -m benchmarks.hardened_attacker FIRST HARDENED DATASET POOD --labels FILE --targets a,b

The public attacker trains on POOD images, under f_1's own answers. The informed one has the
task's training images. Each cell is the best of SAE+ and a plain attack, scored on HARDENED.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import saecli
from benchmarks.plain import Release
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.events import ignore
from saecli.attacks.attack import attack_each
from saecli.attacks.attacker import Attacker
from saecli.evaluation.matching import Outputs
from saecli.threats.threat import Threat
from saecli.workflows.trainer.data import TrainingData
from saecli.workflows.trainer.effort import effort_for
from saecli.workflows.trainer.training import Trainer

TRAINED_EPS, TRAINING_STEPS, SCORED_IMAGES = 16, 1200, 1000
ATTACKS = {"sae-plus": 600, "uap": 400}


def hardened(first, labelled, public, work):
    threat, effort = Threat.of_paper("any", TRAINED_EPS), effort_for("quick", on_photos=False)
    data, device = TrainingData(labelled, public), torch.device("cpu")
    training = Trainer(first.real, data, threat, (), 0, effort, 1, device, ignore)
    return replace(first.real.spec, path=training.round(0, TRAINING_STEPS, work))


def best_rate(attacker, victim, test, target, eps, work):
    clean, rates = victim.read(test, without=target), []
    goal = Threat.of_paper(target, eps).goal
    for method, steps in ATTACKS.items():
        settings = saecli.AttackSettings(method=method, steps=steps, eps=eps, clip="none")
        (made,) = attack_each(attacker, settings, [goal], work)
        rates.append(victim.rate(clean + torch.from_numpy(made.delta), target))
    return max(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("first", "hardened", "dataset", "pood", "--labels", "--targets"):
        parser.add_argument(name)
    parser.add_argument("--work", type=Path, default=Path("hardened-attacker"))
    given = parser.parse_args()
    keep_freed_memory()
    first, victim = (
        Release(saecli.find_models(path, labels=given.labels)[0])
        for path in (given.first, given.hardened)
    )
    test = saecli.load_images(given.dataset).sample(SCORED_IMAGES, 0)
    public, train = (saecli.load_images(source, "train") for source in (given.pood, given.dataset))
    own = train.select(Outputs.of(first.real).truth(train) >= 0)
    answers = first.answers(first.read(public))
    answered = replace(public, labels=answers, class_names=tuple(first.classes))
    for name, images, labelled in ("public", public, answered), ("informed", own, own):
        work = given.work / name
        models = {"f_1": first.real.spec, "hardened f_1": hardened(first, labelled, public, work)}
        for title, spec in models.items():
            attacker = Attacker(spec, images, device="cpu", is_informed=images is own)
            for eps in 16, 32:
                rates = [
                    best_rate(attacker, victim, test, target, eps, work)
                    for target in given.targets.split(",")
                ]
                shown = ", ".join(f"{rate:.1%}" for rate in rates)
                print(f"{name}, {title}, ε {eps}: {shown}; mean {np.mean(rates):.1%}", flush=True)


if __name__ == "__main__":
    main()
