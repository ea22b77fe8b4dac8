"""Running a grid, from wherever it last stopped."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from cil_export.checkpoints import Checkpoints
from cil_export.common.devices import default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.keys import key_of
from cil_export.common.settings import DeviceChoice
from saecli.attacks.record import default_name
from saecli.attacks.targets import later_labels
from saecli.common.outputs import require_writable
from saecli.evaluation.result import Result, load_result
from saecli.models.classifier import OnnxClassifier
from saecli.models.defenses import WRAPPERS
from saecli.models.graph_digest import graph_digest
from saecli.models.owner_config import config_digests
from saecli.models.runtime import uses_gpu
from saecli.models.spec import ModelSpec
from saecli.perturbations.files import load_perturbation
from saecli.workflows.ray_runner import on_cluster
from saecli.workflows.run_folder import RunFolder
from saecli.workflows.runner import Cluster, Failure, Runner
from saecli.workflows.sweep.grid import Grid, load_grid
from saecli.workflows.sweep.jobs import AttackJob, EvaluateJob, Job, TrainJob
from saecli.workflows.sweep.plan import Cell, ModelSequence, Planner
from saecli.workflows.sweep.settings import DEFAULT_FOLDER


@dataclass(frozen=True)
class SweepRow:
    cell: Cell
    result: Result | None
    failure: Failure | None
    next_job: str = ""  # of a cell that has neither: train, attack or evaluate
    forgetting: float | None = None  # known only of a sequence that a sweep trained


def sweep(
    grid: Grid | str | Path,
    out: str | Path = DEFAULT_FOLDER,
    *,
    dry_run: bool = False,
    cluster: Cluster | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> list[SweepRow]:
    """Every cell of the grid file, in order. A failed one doesn't stop the others."""
    grid, folder = grid if isinstance(grid, Grid) else load_grid(grid), Path(out).resolve()
    require_writable([None if dry_run else folder / "results" / "_"])
    with _runner(cluster, device, folder, listener) as runner:
        preset = grid.preset or default_preset(torch.device(runner.device))
        cells = Planner(grid, folder, preset, listener).cells()
        dispatcher = JobDispatcher(cells, folder, listener)
        finished = sum(isinstance(dispatcher.outcome(cell), Result) for cell in cells)
        text = f"{len(cells):,} cells, {finished:,} finished: preset {preset} on {runner.device}."
        listener(Message(text))
        if not dry_run:
            for problem in dict.fromkeys(cell.problem for cell in cells if cell.problem):
                listener(Message(problem, warning=True))
            dispatcher.run(runner)
    victims = {cell.victim.key: cell.victim for cell in cells}
    forgetting = {key: _forgetting(victim) for key, victim in victims.items()}
    return [dispatcher.row(cell, forgetting[cell.victim.key]) for cell in cells]


def _forgetting(victim: ModelSequence) -> float | None:
    if victim.run:
        with suppress(InputError):  # not trained yet, or only its models were kept
            return Checkpoints(RunFolder(victim.run).checkpoints).forgetting(len(victim.models))
    return None


def _runner(
    cluster: Cluster | None, device: DeviceChoice, folder: Path, listener: Listener
) -> AbstractContextManager[Runner[Job]]:
    if cluster:
        return on_cluster(cluster, device, folder, listener)
    return nullcontext(Runner("cuda" if uses_gpu(device, listener) else "cpu", listener))


class JobDispatcher:
    """Cells that come to the same measurement share one result file, and so one outcome."""

    def __init__(self, cells: list[Cell], folder: Path, listener: Listener) -> None:
        self.cells, self.folder, self.listener = cells, folder, listener
        self.outcomes: dict[Path, Result | Failure] = {}
        self.waiting: dict[Path, list[Cell]] = defaultdict(list)  # by the file that they wait for
        self.failed: dict[Path, Failure] = {}
        self.first_model_keys = cache(_first_model_keys)
        for cell in cells:
            if cell.result.exists() and not cell.problem:
                try:
                    self.outcomes[cell.result] = load_result(cell.result)
                except InputError as error:
                    listener(Message(f"{error} It will be measured again.", warning=True))
        self.ended = sum(self.outcome(cell) is not None for cell in cells)

    def outcome(self, cell: Cell) -> Result | Failure | None:
        return Failure(cell.problem) if cell.problem else self.outcomes.get(cell.result)

    def row(self, cell: Cell, forgetting: float | None) -> SweepRow:
        outcome = self.outcome(cell)
        if outcome is None:
            return SweepRow(cell, None, None, self.next_job(cell).kind)
        if isinstance(outcome, Failure):
            return SweepRow(cell, None, outcome)
        # Training measured it without the wrapper.
        return SweepRow(
            cell, outcome, None, "", None if cell.place.defense in WRAPPERS else forgetting
        )

    def run(self, runner: Runner[Job]) -> None:
        runner.waiting += self._advance([cell for cell in self.cells if not self.outcome(cell)])
        for job, failure in runner.finished():
            cells = self.waiting.pop(job.output)
            is_written = _is_whole if isinstance(job, AttackJob) else Path.exists
            if failure or not is_written(job.output):
                self.failed[job.output] = failure or Failure(f"{job.output} wasn't written.", True)
            elif isinstance(job, EvaluateJob):
                for cell in cells:
                    self._end(cell, load_result(cell.result))
                continue
            # At the front, so that a sequence is measured before the next is trained.
            runner.waiting[:0] = self._advance(cells)

    def _advance(self, cells: list[Cell]) -> list[Job]:
        """The jobs that these cells need next, unless they are under way already."""
        jobs = []
        for cell in cells:
            try:
                job = self.next_job(cell)
            except InputError as error:
                self._end(cell, Failure(str(error)))
                continue
            if job.output in self.failed:
                self._end(cell, self.failed[job.output])
                continue
            if job.output not in self.waiting:
                jobs.append(job)
            self.waiting[job.output].append(cell)
        return jobs

    def next_job(self, cell: Cell) -> Job:
        training = TrainJob(cell.victim)
        if not cell.victim.is_ready or training.output in self.failed:
            return training
        labels, network = self.first_model_keys(cell.victim.models)
        key = key_of(cell.attack_key, labels, network if cell.attack.reads_model else None)
        path = self.folder / "perturbations" / default_name(cell.attack, key[:16])
        return EvaluateJob(cell, path) if _is_whole(path) else AttackJob(cell, path)

    def _end(self, cell: Cell, outcome: Result | Failure) -> None:
        self.outcomes[cell.result] = outcome
        self.ended += 1
        failed = isinstance(outcome, Failure)
        news = outcome.text if isinstance(outcome, Failure) else f"SASR {outcome.sasr:.1%}."
        self.listener(Message(f"[{self.ended}/{len(self.cells)}] {cell}. {news}", warning=failed))


def _is_whole(perturbation: Path) -> bool:
    try:
        load_perturbation(perturbation)
    except InputError:
        return False
    return True


def _first_model_keys(models: tuple[ModelSpec, ...]) -> tuple[str, str]:
    """What an attack takes from f_1: the names and size, and the function that it computes."""
    model = OnnxClassifier(models[0])
    future = sorted({*later_labels(models)} - {*model.names()})
    names = key_of(model.names(), future, model.learned().tolist(), model.signature.size)
    graph = graph_digest(model.file.with_weights())
    return names, key_of(graph, model.spec.declared(), *config_digests(model.path))
