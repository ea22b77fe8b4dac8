"""A run's checkpoint folder: its plan, one file per finished task, and the task under way."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from cil_export.catalogue import method_at
from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format, write_atomically
from cil_export.common.images import LabelledImages
from cil_export.common.tensor_files import FORMAT, load_groups, save_groups
from cil_export.loop import StageState
from cil_export.methods.base import Method
from cil_export.networks.classifier import Classifier, NearestMeanHead
from cil_export.plan import Plan
from cil_export.planning import data_digest


@dataclass(frozen=True)
class FinishedTask:
    method: Method
    memory: np.ndarray
    prototypes: Tensor  # empty unless the head is nme
    sample: Tensor  # a few test images in [0,1], to check the export on

    def predictor(self) -> Classifier:
        network = self.method.predictor()
        if self.method.plan.head == "nme":
            network.head = NearestMeanHead(self.prototypes.to(network.mean.device))
        return network


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan_path = folder / "plan.json"
        self.under_way = folder / "under_way.safetensors"

    def path(self, task: int) -> Path:
        return self.folder / f"task_{task + 1}.safetensors"

    def finished(self) -> int:
        count = 0
        while self.path(count).exists():
            count += 1
        return count

    def plan(self) -> Plan:
        with reading(self.plan_path, "a training plan", "Run saecli train-cil first."):
            stored = json.loads(self.plan_path.read_bytes())
            check_format(self.plan_path, stored.pop("format"), FORMAT)
            return Plan.model_validate(stored)

    def _save_plan(self, plan: Plan) -> None:
        content = {"format": FORMAT, **plan.model_dump(exclude_defaults=True)}
        write_atomically(self.plan_path, json.dumps(content, indent=1))

    def claim(self, plan: Plan, train: LabelledImages) -> None:
        """Start a run here, or confirm that the one here is this one."""
        if not any(self.folder.glob("*.safetensors")):
            self._save_plan(plan)
            return
        earlier = self.plan()
        # The first release knew the files by their sizes. From here on, their content counts.
        if earlier.data != plan.data and earlier.data == data_digest(train, train.size_fingerprint):
            earlier = earlier.model_copy(update={"data": plan.data})
            self._save_plan(earlier)
        stored = dict(earlier)
        differences = [
            f"other {name.replace('_', ' ')}"
            if name in ("data", "class_names")
            else f"{name.replace('_', ' ')} {stored[name]}, not {value}"
            for name, value in plan
            if stored[name] != value and name not in ("source", "revision")
        ]
        if differences:
            raise InputError(
                f"{self.folder} holds a run with {'; '.join(differences)}. "
                "Repeat its settings to resume it, or choose another --run."
            )
        if earlier.source not in (None, plan.source):
            raise InputError(
                f"The code of {plan.method} has changed since the run in {self.folder} began, or "
                "isn't at the top level of a file. Restore it, or choose another --run. If it "
                f'trains as before, delete "source" from {self.plan_path}.'
            )
        if earlier.source != plan.source:  # the first release recorded none
            self._save_plan(earlier.model_copy(update={"source": plan.source}))

    def save_task(
        self, task: FinishedTask, accuracy: float | None, by_task: list[float | None]
    ) -> None:
        extras = {
            "memory": torch.from_numpy(task.memory),
            "prototypes": task.prototypes,
            "sample": task.sample,
        }
        groups = {"weights": task.method.state_dict(), "task": extras}
        save_groups(self.path(task.method.task), groups, accuracy=accuracy, by_task=by_task)
        self.under_way.unlink(missing_ok=True)

    def load_task(self, task: int) -> FinishedTask:
        groups, _ = load_groups(self.path(task))
        method = method_at(self.plan(), task)
        with reading(self.path(task), "a checkpoint of this run"):
            method.load_state_dict(groups["weights"])
            extras = groups["task"]
            memory = extras["memory"].numpy()
            return FinishedTask(method, memory, extras["prototypes"], extras["sample"])

    def accuracy(self, task: int) -> float | None:
        return load_groups(self.path(task))[1]["accuracy"]

    def forgetting(self, tasks: int) -> float | None:
        """The mean fall of each earlier task's accuracy, from its best to that after `tasks` tasks.

        None if a task has no test images, or if a checkpoint is of the first release.
        """
        rows = [load_groups(self.path(task))[1].get("by_task", [None]) for task in range(tasks)]
        if tasks < 2 or any(None in row for row in rows):
            return None
        return fmean(max(row[t] for row in rows[t:]) - rows[-1][t] for t in range(tasks - 1))

    def save_epoch(self, method: Method, stage: int, state: StageState) -> None:
        groups = {
            "weights": method.state_dict(),
            "optimizer": state.optimizer,
            "stage": {"indices": torch.from_numpy(state.indices)},
        }
        save_groups(self.under_way, groups, task=method.task, stage=stage, epoch=state.epoch)

    def load_epoch(self, method: Method) -> tuple[int, StageState | None]:
        """Bring `method` to the last saved epoch of its task, if any, and say which stage."""
        if not self.under_way.exists():
            return 0, None
        groups, facts = load_groups(self.under_way)
        if facts["task"] != method.task:
            return 0, None
        method.load_state_dict(groups["weights"])
        indices = groups["stage"]["indices"].numpy()
        return facts["stage"], StageState(indices, facts["epoch"], groups["optimizer"])
