"""What hardening's training reaches without attacks, and what an ordinary update leaves of it.

python -m benchmarks.retraining control ORIGINAL DATASET POOD --labels FILE --rounds 1
python -m benchmarks.retraining update MODEL DATASET --labels FILE --targets table,train --eps 8
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from saecli.evaluation.lineup import Lineup

import saecli
from benchmarks.plain import Release, reporting, universal_pgd
from cil_export.common.allocator import keep_freed_memory
from cil_export.common.events import ignore
from saecli.models.surrogate import Surrogate
from saecli.models.weights import trainable_weights
from saecli.threats.threat import Threat
from saecli.workflows.audit.ensemble import PLAIN_STEPS
from saecli.workflows.retrain.accuracy import compare_accuracy
from saecli.workflows.retrain.material import gather
from saecli.workflows.retrain.settings import effort_for
from saecli.workflows.retrain.training import Training

NEW_CLASSES, MEMORY, UPDATE_STEPS, BATCH, RATE = 10, 2000, 800, 32, 0.004


def control(spec, train, test, given):
    size, settings = Release(spec).size, saecli.EvaluationSettings()
    lineup, effort = (
        Lineup([spec], test, size, settings, False, "cpu", ignore),
        effort_for("quick", False),
    )
    material = gather(train, saecli.load_images(given.pood, "train"), lineup, effort.images)
    threat, attack = Threat.of_paper("none", 0), saecli.AttackSettings()
    training = Training(lineup, material, threat, (), effort, attack, torch.device("cpu"), ignore)
    with tempfile.TemporaryDirectory() as work:
        for number in range(given.rounds):
            pair = [
                spec,
                replace(spec, path=training.round(number, effort.round_steps, Path(work))),
            ]
            accuracy = compare_accuracy(Lineup(pair, test, size, settings, False, "cpu", ignore))
            print("Accuracy: {:.1%} before, {:.1%} after".format(*accuracy.overall), flush=True)


class Updated(torch.nn.Module):
    """A release with outputs for more classes. Each weight moves in units of its own size."""

    def __init__(self, release, classes, example):
        super().__init__()
        self.stored = {n: torch.tensor(w) for n, w in trainable_weights(release.real).items()}
        self.changes = torch.nn.ParameterList(map(torch.zeros_like, self.stored.values()))
        self.surrogate = Surrogate(release.real, release.size, BATCH, self.stored)
        self.classes, width = classes, self.surrogate.features(example).shape[1]
        self.head = torch.nn.Linear(width, len(classes) - len(release.classes))

    def forward(self, images):
        parts = zip(self.stored.items(), self.changes, strict=True)
        self.surrogate.weights = {n: w + w.square().mean().sqrt() * c for (n, w), c in parts}
        answer = self.surrogate(images)
        return torch.cat([answer.logits, self.head(answer.features)], 1)

    @torch.no_grad()
    def answers(self, images):
        return torch.cat([self(part.clamp(0, 1)).argmax(1) for part in images.split(BATCH)])


def labelled(release, images, classes):
    """The images of those classes, and their places among them."""
    images = images.select(np.isin(np.array(images.class_names)[images.labels], classes))
    places = [classes.index(images.class_names[label]) for label in images.labels]
    return release.read(images), torch.tensor(places)


def update(spec, train, test, given):
    """Replay: the next classes' images, and a memory of the old ones, in balanced batches."""
    torch.manual_seed(0)
    release = Release(spec)
    old = len(release.classes)
    classes = Path(given.labels).read_text().split()[: old + NEW_CLASSES]
    images, labels = labelled(release, train, classes)
    members = [
        (labels == place).nonzero()[: MEMORY // old if place < old else None, 0]
        for place in range(len(classes))
    ]
    model = Updated(release, classes, images[:1])
    optimiser = torch.optim.Adam(model.parameters(), RATE)
    for step in range(UPDATE_STEPS):
        wanted = torch.randint(len(classes), (BATCH,))
        picks = [members[place][torch.randint(len(members[place]), ())] for place in wanted]
        top, left = torch.randint(9, (2,))
        padded = F.pad(images[torch.stack(picks)], (4, 4, 4, 4), mode="reflect")
        batch = padded[..., top : top + release.size[0], left : left + release.size[1]]
        optimiser.param_groups[0]["lr"] = RATE * min(1, 2 - 2 * step / UPDATE_STEPS)
        optimiser.zero_grad()
        F.cross_entropy(model(batch.flip(3) if step % 2 else batch), wanted).backward()
        optimiser.step()
    model.requires_grad_(False)
    clean, truth = labelled(release, test, classes)
    print(
        f"Accuracy on {len(classes)} classes: {(model.answers(clean) == truth).float().mean():.1%}"
    )
    for target in given.targets.split(","):
        place, others = classes.index(target), release.read(test.sample(1000, 0), without=target)
        with reporting(target) as rates:
            delta = universal_pgd(model, images[labels != place], target, given.eps, PLAIN_STEPS)
            rates.append(float((model.answers(others + delta) == place).float().mean()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {"control": control, "update": update}
    parser.add_argument("job", choices=jobs)
    for name in ("model", "dataset", "--labels", "--targets"):
        parser.add_argument(name)
    parser.add_argument("pood", nargs="?")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--eps", type=int, default=8)
    given = parser.parse_args()
    keep_freed_memory()
    (spec,) = saecli.find_models(given.model, labels=given.labels)
    splits = (saecli.load_images(given.dataset, split) for split in ("train", "test"))
    jobs[given.job](spec, *splits, given)


if __name__ == "__main__":
    main()
