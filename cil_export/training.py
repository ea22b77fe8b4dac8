"""Training a sequence, task by task, from wherever it last stopped."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cil_export.batches import Batches
from cil_export.catalogue import METHODS, method_at
from cil_export.checkpoints import Checkpoints, FinishedTask
from cil_export.common.devices import choose_device, default_preset, mixed_precision
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress, about, ignore
from cil_export.common.files import derive_seed, exclusive, in_turn
from cil_export.common.images import LabelledImages
from cil_export.common.settings import DeviceChoice
from cil_export.common.tensor_files import load_groups, save_groups
from cil_export.defenses import PGD_STEPS
from cil_export.first_task import shared_path
from cil_export.loop import StageState, train_stage
from cil_export.memory import class_prototypes, update_memory
from cil_export.methods.base import Method, TaskData
from cil_export.networks.backbones import Backbone
from cil_export.networks.classifier import Classifier
from cil_export.plan import Plan
from cil_export.planning import make_plan
from cil_export.schedules import schedule_for
from cil_export.settings import TrainSettings

SAMPLE_IMAGES = 16
# An update also runs a teacher or a frozen backbone forwards.
_UPDATE_COST = 1.25
# A task without training is taken to pass its images forwards once.
_FORWARD_COST = 1 / 3
# A PGD step computes no weight gradients.
_PGD_STEP_COST = 0.55


@dataclass(frozen=True)
class Training:
    plan: Plan
    accuracies: tuple[float | None, ...]  # after each finished task; None without test images

    @property
    def average_accuracy(self) -> float | None:
        known = [accuracy for accuracy in self.accuracies if accuracy is not None]
        return sum(known) / len(known) if known else None


def train_sequence(
    train: LabelledImages,
    test: LabelledImages,
    folder: Path,
    settings: TrainSettings,
    *,
    device: DeviceChoice = "auto",
    stop_after: int | None = None,
    first_tasks: Path | None = None,
    on_start: Callable[[Plan], None] = lambda plan: None,
    listener: Listener = ignore,
) -> Training:
    """`first_tasks` is a folder through which runs share their first task."""
    chosen = choose_device(device, listener)
    plan = make_plan(settings, train, default_preset(chosen))
    checkpoints = Checkpoints(folder)
    with exclusive(folder):
        checkpoints.claim(plan, train)
        on_start(plan)
        last = min(len(plan.task_sizes), stop_after or len(plan.task_sizes))
        tasks = range(checkpoints.finished(), last)
        if tasks:
            data = [Batches(s, plan.class_names, plan.image_size, chosen) for s in (train, test)]
            _Trainer(plan, data[0], data[1], checkpoints, first_tasks, listener).run(tasks)
        return Training(plan, tuple(map(checkpoints.accuracy, range(checkpoints.finished()))))


@dataclass
class _Trainer:
    plan: Plan
    train: Batches
    test: Batches
    checkpoints: Checkpoints
    first_tasks: Path | None
    listener: Listener

    def run(self, tasks: range) -> None:
        plan, device = self.plan, self.train.device
        self.work = {task: task_work(plan, self.train, task) for task in tasks}
        typical = method_at(plan, (tasks.start + tasks.stop) // 2)  # some methods grow
        estimate = about(sum(self.work.values()) * seconds_per_image(typical, device))
        self.listener(
            Message(
                f"Training {plan.method} on {plan.backbone}, tasks {tasks.start + 1} to "
                f"{tasks.stop} of {len(plan.task_sizes)}: preset {plan.preset} on {device}, "
                f"{estimate}."
            )
        )
        for task in tasks:
            finished = self.learn(*self.begin(task))
            classes = plan.classes_after(task)
            accuracy, by_task = score(finished.predictor(), self.test, plan.task_sizes[: task + 1])
            self.checkpoints.save_task(finished, accuracy, by_task)
            shown = "no test images" if accuracy is None else f"accuracy {accuracy:.1%}"
            self.listener(Message(f"Task {task + 1}: {shown} over {classes} classes."))

    def begin(self, task: int) -> tuple[Method, np.ndarray]:
        """Always from the file, so that a resumed run and an unbroken one are the same run."""
        previous = self.checkpoints.load_task(task - 1) if task else None
        torch.manual_seed(derive_seed(self.plan.seed, task))
        if previous is None:
            method, memory = method_at(self.plan, 0), np.empty(0, np.int64)
            for backbone in method.network.backbones:
                if isinstance(backbone, Backbone):
                    backbone.load_pretrained()
        else:
            method, memory = previous.method, previous.memory
            method.next_task()
        method.to(self.train.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return method, memory

    def learn(self, method: Method, memory: np.ndarray) -> FinishedTask:
        new = range(method.old_classes, method.classes)
        indices = np.concatenate([self.train.of_classes(new.start, new.stop), memory])
        data = TaskData(self.train, memory, indices)
        if method.trains(self.plan, method.task):
            fit = self.fit if method.task else self.fit_first
            fit(method, data)
        if method.task:
            method.finish_update()

        prototypes = torch.empty(0)
        if method.keeps_memory:
            per_class = self.plan.memory_size // method.classes
            memory = update_memory(memory, method.network, self.train, new, per_class)
        # The same state whether the stages were run, resumed or reused.
        torch.manual_seed(derive_seed(self.plan.seed, method.task, "finish"))
        method.eval().finish_task(replace(data, memory=memory))
        if self.plan.head == "nme":
            prototypes = class_prototypes(method.network, self.train, memory)
        sample = np.linspace(0, len(self.test.labels) - 1, SAMPLE_IMAGES).astype(int)
        return FinishedTask(method, memory, prototypes, next(self.test.in_order(sample)))

    def fit_first(self, method: Method, data: TaskData) -> None:
        shared = self.first_tasks and shared_path(self.first_tasks, method, self.train.device)
        if shared is None:
            self.fit(method, data)
            return
        with in_turn(shared):
            with suppress(InputError):  # missing or damaged, so it is trained again
                method.load_state_dict(load_groups(shared)[0]["weights"])
                self.listener(Message("Task 1 is the same as an earlier run's, so it is reused."))
                return
            self.fit(method, data)
            with suppress(InputError):  # a read-only cache costs time, not the run
                save_groups(shared, {"weights": method.state_dict()})

    def fit(self, method: Method, data: TaskData) -> None:
        stages = method.stages(data)
        epochs = [schedule_for(self.plan, stage.name).epochs for stage in stages]
        earlier = sum(work for task, work in self.work.items() if task < method.task)
        number, state = self.checkpoints.load_epoch(method)
        if state is not None:
            self.listener(Message(f"Resuming task {method.task + 1} after epoch {state.epoch}."))

        def show(epochs_done: float) -> None:
            share = (sum(epochs[:number]) + epochs_done) / sum(epochs)
            done = earlier + share * self.work[method.task]
            detail = f"task {method.task + 1}, epoch {epochs_done:.1f} of {epochs[number]}"
            self.listener(Progress("Training", done, sum(self.work.values()), detail))

        for stage in stages[number:]:
            start = state or StageState(stage.choose_images())
            for reached in train_stage(method, stage, self.train, start, show):
                self.checkpoints.save_epoch(method, number, reached)
            number, state = number + 1, None


@torch.no_grad()
def predict(network: Classifier, data: Batches, indices: np.ndarray) -> np.ndarray:
    answers = [network(images).logits.argmax(1) for images in data.in_order(indices)]
    return torch.cat(answers).cpu().numpy()


def score(
    network: Classifier, data: Batches, sizes: Sequence[int]
) -> tuple[float | None, list[float | None]]:
    """Top-1 accuracy over the classes of tasks of these sizes, and over each task's."""
    indices = data.of_classes(0, sum(sizes))
    if not len(indices):
        return None, [None] * len(sizes)
    correct = predict(network, data, indices) == data.labels[indices]
    tasks = np.repeat(range(len(sizes)), sizes)[data.labels[indices]]
    parts = [correct[tasks == task] for task in range(len(sizes))]
    return float(correct.mean()), [float(part.mean()) if len(part) else None for part in parts]


def task_work(plan: Plan, data: Batches, task: int) -> float:
    """In units of one image passed forwards and backwards."""
    old = plan.classes_after(task - 1)
    images = len(data.of_classes(old, plan.classes_after(task)))
    if METHODS[plan.method].keeps_memory:
        images += min(plan.memory_size, len(data.of_classes(0, old)))
    if not METHODS[plan.method].trains(plan, task):
        return images * _FORWARD_COST
    work = float(images * schedule_for(plan, "update" if task else "first").epochs)
    if task and METHODS[plan.method].has_student:
        work += images * schedule_for(plan, "compress").epochs
    if plan.defense == "adversarial":
        work *= 1 + PGD_STEPS * _PGD_STEP_COST
    return work * (_UPDATE_COST if task else 1)


def seconds_per_image(method: Method, device: torch.device) -> float:
    """Timed on a throwaway method's network, after one pass to warm up."""
    plan, network = method.plan, method.network.to(device)
    count = 128 if device.type == "cuda" else max(2, 32 * 32**2 // plan.image_size**2)
    images = torch.rand(count, plan.image_size, plan.image_size, 3, device=device)
    for _ in range(2):
        start = time.perf_counter()
        with mixed_precision(device, is_long=plan.preset == "paper"):
            network(images.permute(0, 3, 1, 2)).logits.sum().backward()
        images.sum().item()  # waits for the device
    return (time.perf_counter() - start) / count
