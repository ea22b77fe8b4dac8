"""What the rest of a sweep would take in time and disk, from a few timed steps."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from cil_export.batches import Batches
from cil_export.catalogue import method_at
from cil_export.checkpoints import Checkpoints
from cil_export.common.devices import choose_device
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Progress, ignore
from cil_export.common.options import NO_OPTIONS
from cil_export.common.settings import DeviceChoice
from cil_export.common.tracing import trace
from cil_export.export import FEATURES, LogitsAndFeatures
from cil_export.first_task import shared_path
from cil_export.plan import Plan
from cil_export.training import seconds_per_image, task_work
from saecli.attacks.attacker import Attacker
from saecli.attacks.loop import Optimisation
from saecli.attacks.run import AttackRun
from saecli.attacks.targets import learned_classes
from saecli.data.loading import load_images
from saecli.models.classifier import OnnxClassifier
from saecli.models.costs import seconds_of
from saecli.models.runtime import choose_provider
from saecli.models.spec import ModelIO, ModelSpec
from saecli.threats.goals import Target
from saecli.workflows.run_folder import RunFolder
from saecli.workflows.sweep.plan import Cell, ModelSequence
from saecli.workflows.sweep.sweep import SweepRow

TIMED_POOL, TIMED_CPU_BATCH = 64, 8
INFERENCES_PER_GRADIENT = 3
RESULT_BYTES = 100_000


@dataclass
class Cost:
    jobs: int = 0
    seconds: float = 0
    disk: int = 0

    def add(self, seconds: float, disk: int) -> None:
        self.jobs, self.seconds, self.disk = self.jobs + 1, self.seconds + seconds, self.disk + disk


class _Pace(NamedTuple):
    seconds: float
    disk: int
    serves_all_targets: bool = False


class Estimate:
    """Work that cells share is counted once."""

    def __init__(self, scratch: Path, device: DeviceChoice, listener: Listener) -> None:
        self.scratch, self.choice, self.listener = scratch, device, listener
        self.device = choose_device(device)
        self.costs: dict[str, Cost] = defaultdict(Cost)
        self.obstacles = Counter[str]()  # with the cells that each blocks
        self._counted: set[object] = set()
        self._paces: dict[object, _Pace | InputError] = {}
        self._images, self._first_task = cache(load_images), cache(self._first_task_of)
        self._attacker, self._inference = cache(self._attacker_of), cache(self._inference_of)

    def include(self, rows: Sequence[SweepRow]) -> None:
        self.obstacles.update(row.failure.text for row in rows if row.failure)
        for done, row in enumerate(rows):
            self.listener(Progress("Timing", done, len(rows)))
            try:
                if row.next_job in ("train", "attack"):
                    self._add_attack(row.cell)
                if row.next_job == "train" and self._is_new(row.cell.victim.key):
                    self._add_training(row.cell.victim)
                if row.next_job and self._is_new(row.cell.result):
                    self._add_evaluation(row.cell)
            except InputError as error:
                self.obstacles[str(error)] += 1

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._counted
        self._counted.add(key)
        return is_new

    def _first_task_of(self, victim: ModelSequence) -> object:
        """The same for sequences that begin with the same model."""
        if victim.plan is None:
            return victim.key
        torch.manual_seed(victim.plan.seed)
        return shared_path(Path(), method_at(victim.plan, 0), self.device) or victim.key

    def _add_training(self, victim: ModelSequence) -> None:
        plan = victim.plan
        assert plan and victim.run
        images = self._images(victim.data.source, "train", hold_out=True)
        data = Batches(images, plan.class_names, plan.image_size, self.device)
        tasks = range(Checkpoints(RunFolder(victim.run).checkpoints).finished(), len(victim.models))
        trained = tasks if self._is_new(self._first_task(victim), 0) else set(tasks) - {0}
        work = sum(task_work(plan, data, task) for task in trained)
        typical = method_at(plan, len(victim.models) // 2)
        disk = len(tasks) * (_bytes_of(typical) + _bytes_of(typical.network))
        self.costs["Training"].add(work * seconds_per_image(typical, self.device), disk)

    def _attacker_of(self, shape: Plan | ModelSpec, pood: str) -> Attacker:
        """A network that is yet to be trained is as fast as it will be."""
        if isinstance(shape, Plan):
            path = self.scratch / f"{self._attacker.cache_info().currsize}.onnx"
            sample = torch.rand(2, 3, shape.image_size, shape.image_size)
            network = LogitsAndFeatures(method_at(shape, 0).predictor())
            path.write_bytes(trace(network, sample, ["logits", FEATURES]).SerializeToString())
            shape = ModelSpec(path, shape.class_names, ModelIO(output="logits"))
        return Attacker(shape, self._images(pood, "train"), device=self.choice)

    def _attacker_for(self, cell: Cell) -> Attacker:
        plan = cell.victim.plan
        any_method = {"method": "replay", "options": NO_OPTIONS, "source": None}
        plain = plan and plan.model_copy(update=any_method)
        return self._attacker(plain or cell.victim.models[0], cell.pood.source)

    def _add_attack(self, cell: Cell) -> None:
        attacker, place = self._attacker_for(cell), cell.place
        kind = attacker, place.attack, cell.attack.defense
        if kind not in self._paces:
            try:
                self._paces[kind] = self._time(attacker, cell)
            except InputError as error:
                self._paces[kind] = error
        pace = self._paces[kind]
        if isinstance(pace, InputError):
            raise pace
        model = self._first_task(cell.victim) if cell.attack.reads_model else None
        if self._is_new(model, cell.attack_key):
            aimless = model, kind, place.eps, place.seed
            is_shared = pace.serves_all_targets and not self._is_new(aimless)
            self.costs[place.attack].add(0 if is_shared else pace.seconds, pace.disk)

    def _time(self, attacker: Attacker, cell: Cell) -> _Pace:
        attack, recipe = cell.attack, attacker.recipe(cell.attack)
        batch = attacker.batch_size(attack)
        few = {"pood_images": TIMED_POOL, "filter": False, "trust_clip": True, "steps": 1}
        if self.device.type == "cpu" and attacker.preset(attack) == "paper":
            few["batch_size"] = min(batch, TIMED_CPU_BATCH)
        target = Target(classes=learned_classes(attacker.classifier.spec)[:1])
        run = AttackRun(attacker, attacker.threat(target, attack), attack.model_copy(update=few))
        if not isinstance(run.made, Optimisation):  # its time goes into the evaluation
            return _Pace(0, attacker.classifier.path.stat().st_size)
        images = min(cell.pood.images, attack.pood_images or recipe.pood_images or cell.pood.images)
        steps = attack.steps or recipe.steps_over(images, batch)
        seconds = run.estimate_seconds() * steps * batch / run.made.batch_size
        product = run.made.learner.product()
        disk = product.nbytes if isinstance(product, torch.Tensor) else _bytes_of(product)
        return _Pace(seconds, disk, run.made.learner.serves_all_targets)

    def _inference_of(self, attacker: Attacker) -> float:
        model = OnnxClassifier(attacker.classifier.spec, choose_provider(self.choice, ignore))
        pixels = model.test_cards().repeat(TIMED_POOL // 3, 0)
        return seconds_of(lambda: model.outputs(pixels)) / len(pixels)

    def _add_evaluation(self, cell: Cell) -> None:
        attacker, attack, victim = self._attacker_for(cell), cell.attack, cell.victim
        images = len(self._images(victim.data.source, "test", hold_out=bool(victim.plan)))
        # The clean and the noisy images are shared with the sequence's other cells.
        passes = len(victim.models) * (1 + 2 * self._is_new(victim.key, cell.place.defense))
        if cell.place.defense == "smoothing":
            passes *= cell.evaluation.smoothing_draws
        if attack.traits.kind == "iterative":
            passes += INFERENCES_PER_GRADIENT * (attack.steps or attacker.recipe(attack).steps or 0)
        seconds = min(images, cell.evaluation.limit or math.inf) * self._inference(attacker)
        self.costs["Evaluation"].add(passes * seconds, RESULT_BYTES)


def _bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())
