"""Real training runs, shrunk to a second each."""

from pathlib import Path

import torch

from cil_export.batches import Batches
from cil_export.checkpoints import Checkpoints
from cil_export.common.events import ignore
from cil_export.settings import TrainSettings
from cil_export.training import train_sequence
from tests.support import toy

SMALL = {
    "preset": "quick",
    "backbone": "resnet8",
    "image_size": toy.SIDE,
    "tasks": 3,
    "memory_size": 24,
    "epochs": 2,
    "class_order": toy.NAMES,
}


def train(folder, *, listener=ignore, first_tasks=None, stop_after=None, device="cpu", **settings):
    train_sequence(
        toy.images(12),
        toy.images(4, seed=1),
        Path(folder),
        TrainSettings(**SMALL | settings),
        device=device,
        listener=listener,
        first_tasks=first_tasks,
        stop_after=stop_after,
    )
    return Checkpoints(Path(folder))


def batches(images=None, device="cpu"):
    return Batches(images or toy.images(12), toy.NAMES, toy.SIDE, torch.device(device))


def same(first, second):
    """Whether two modules hold the very same weights and buffers."""
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
