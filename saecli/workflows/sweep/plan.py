"""From a grid to its cells, each with a key that changes whenever its result could."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from cil_export.checkpoints import Checkpoints
from cil_export.common.errors import InputError
from cil_export.common.events import Listener
from cil_export.common.files import file_digest
from cil_export.common.keys import key_of
from cil_export.common.settings import Preset
from cil_export.defenses import CHANGES_TRAINING
from cil_export.export import model_path
from cil_export.plan import Plan
from cil_export.planning import make_plan
from cil_export.settings import TrainSettings
from saecli.attacks.settings import DEFAULT_POOD, AttackSettings
from saecli.attacks.targets import expand_targets, learned_classes
from saecli.common.names import find_class, short_name
from saecli.common.outputs import file_name
from saecli.data.loading import default_pood, load_images
from saecli.evaluation.settings import EvaluationSettings
from saecli.models.defenses import WRAPPERS
from saecli.models.onnx_file import OnnxFile
from saecli.models.owner_config import config_digests
from saecli.models.sequence import find_models
from saecli.models.spec import ModelSpec
from saecli.workflows.run_folder import RunFolder
from saecli.workflows.sweep.grid import Grid, MethodEntry, Split
from saecli.workflows.training import export, with_resolved_order

MAX_CELLS = 100_000


class Place(NamedTuple):
    """A cell's label on each axis."""

    dataset: str
    method: str
    split: str
    train_seed: int
    defense: str
    attack: str
    target: str
    eps: int
    seed: int
    memory_size: int | None = None  # None unless the grid has that axis


@dataclass(frozen=True)
class Data:
    source: str = field(compare=False)  # the same images may lie elsewhere
    fingerprint: str = ""
    class_names: tuple[str, ...] = ()
    images: int = 0  # for training
    problem: str | None = None


@dataclass(frozen=True)
class ModelSequence:
    """A sequence of models. Without `run`, it exists already."""

    data: Data
    key: str = ""
    models: tuple[ModelSpec, ...] = ()
    first_classes: tuple[str, ...] = ()
    train: TrainSettings | None = None
    run: Path | None = None
    plan: Plan | None = None
    problem: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.train.options_in_force() if self.train else {}

    @property
    def is_ready(self) -> bool:
        return bool(self.models) and all(model.path.exists() for model in self.models)


@dataclass(frozen=True)
class Cell:
    place: Place
    victim: ModelSequence
    pood: Data
    attack: AttackSettings
    attack_key: str  # of all that the perturbation depends on, but f_1
    evaluation: EvaluationSettings
    result: Path
    problem: str | None

    @property
    def samples(self) -> Path:
        return self.result.with_suffix(".png")

    def __str__(self) -> str:
        place = self.place
        owner = [place.dataset, place.method]
        if place.split != Split().label:
            owner.append(place.split)
        if place.memory_size:
            owner.append(f"memory {place.memory_size}")
        if place.train_seed != 1:
            owner.append(f"training seed {place.train_seed}")
        if place.defense != "none":
            owner.append(place.defense)
        aim = f"{place.attack} towards {place.target} at ε {place.eps}, seed {place.seed}"
        return f"{', '.join(owner)}: {aim}"


class Planner:
    def __init__(self, grid: Grid, folder: Path, preset: Preset, listener: Listener) -> None:
        self.grid, self.folder, self.preset, self.listener = grid, folder, preset, listener
        self.data = cache(self._data)
        self.encoder_key = cache(_encoder_key)
        self.training_images = cache(lambda source: load_images(source, "train", hold_out=True))
        self.stored = _stored_sequences(folder / "sequences")

    def cells(self) -> list[Cell]:
        grid = self.grid
        cells: list[Cell] = []
        owners = grid.datasets, grid.methods, grid.splits, grid.train_seeds, grid.defenses
        others = grid.memory_sizes, grid.attacks, grid.eps, grid.seeds
        _require_few(prod(map(len, owners + others)))
        for dataset, method, split, train_seed, defense, memory in product(
            *owners, grid.memory_sizes
        ):
            data = self.data(dataset.source)
            pood = dataset.pood or grid.pood or default_pood(dataset.source) or DEFAULT_POOD
            victim = self._victim(data, method, split, defense, seed=train_seed, memory_size=memory)
            attacker = grid.attacks, self._targets(victim), grid.eps, grid.seeds
            _require_few(len(cells) + prod(map(len, attacker)))
            for attack, (target, problem), eps, seed in product(*attacker):
                wrapper = defense if defense in WRAPPERS else None
                axes = {"target": target, "eps": eps, "seed": seed, "preset": self.preset}
                settings = grid.attack_settings(
                    attack, **axes, defense=wrapper if grid.adapt and wrapper else "none"
                )
                labels = dataset.label, method.label, split.label, train_seed, defense, attack.label
                place = Place(*labels, short_name(target), eps, seed, memory)
                cells.append(self._cell(place, victim, self.data(pood), settings, problem))
        return cells

    def _cell(
        self,
        place: Place,
        victim: ModelSequence,
        pood: Data,
        attack: AttackSettings,
        problem: str | None,
    ) -> Cell:
        # Never left to the models' metadata, or a cell's label could hide a defense.
        wrapper = place.defense if place.defense in WRAPPERS else "none"
        evaluation = EvaluationSettings(**self.grid.evaluate | {"defense": wrapper})
        clip = self.encoder_key(attack.clip) if attack.uses_clip else None
        preset = attack.preset or self.preset
        recipes = [attack.traits.recipe(preset, on_photos) for on_photos in (False, True)]
        attack_key = key_of(attack.recorded(), recipes, clip, pood)
        measured = evaluation.model_dump(exclude={"batch_size", "cache"})
        key = key_of(victim.key, len(victim.models), attack_key, measured)
        name = file_name(f"{place.method}-{attack.method}-{place.target}-eps{place.eps}")
        if pood.fingerprint == victim.data.fingerprint:
            problem = f"{pood.source} is what the models learn. Give other images as pood."
        problem = victim.problem or pood.problem or problem
        result = self.folder / "results" / f"{name}-{key[:16]}.json"
        return Cell(place, victim, pood, attack, attack_key, evaluation, result, problem)

    def _data(self, source: str) -> Data:
        try:
            train = load_images(source, "train", listener=self.listener)
            fingerprint = key_of(train.fingerprint, load_images(source).fingerprint)
            return Data(source, fingerprint, train.class_names, len(train))
        except InputError as error:
            return Data(source, problem=str(error))

    def _victim(
        self, data: Data, method: MethodEntry, split: Split, defense: str, **axes: Any
    ) -> ModelSequence:
        try:
            if data.problem:
                raise InputError(data.problem)
            if method.models:
                return self._existing(data, method.models, method.labels)
            # Other defenses only wrap the models, which are then the undefended ones.
            trained_in = defense if defense in CHANGES_TRAINING else None
            axes |= {"defense": trained_in, "preset": self.preset}
            return self._to_train(data, self.grid.train_settings(method, split, **axes))
        except InputError as error:
            return ModelSequence(data, problem=str(error))

    def _existing(self, data: Data, path: str, labels: str | None) -> ModelSequence:
        run = RunFolder(Path(path))
        if Checkpoints(run.checkpoints).finished():
            path = str(export(path, listener=self.listener)[0].parent)
        models = tuple(
            find_models(path, labels=labels, class_names=data.class_names)[: self.grid.stop_after]
        )
        contents = [
            (OnnxFile.read(spec.path).sha256, spec.declared(), *config_digests(spec.path))
            for spec in models
        ]
        key = key_of(data, contents)
        return ModelSequence(data, key, models, learned_classes(models[0]))

    def _to_train(self, data: Data, settings: TrainSettings) -> ModelSequence:
        settings = with_resolved_order(settings, data.class_names)
        plan = make_plan(settings, self.training_images(data.source), self.preset)
        name = f"{_sequence_name(plan)}-{data.fingerprint[:8]}"  # the test images count too
        run = RunFolder(self.stored.get(plan, self.folder / "sequences" / name))
        tasks = range(len(plan.task_sizes[: self.grid.stop_after]))
        models = tuple(ModelSpec(model_path(run.models, task)) for task in tasks)
        first_classes = plan.class_names[: plan.task_sizes[0]]
        return ModelSequence(data, name, models, first_classes, settings, run.path, plan)

    def _targets(self, victim: ModelSequence) -> list[tuple[str, str | None]]:
        """Each with the reason, if any, why it can't be attacked."""
        typed, first = self.grid.targets, victim.first_classes
        if isinstance(typed, int):
            _require_few(typed)
            missing = f"The first task has only {len(first)} classes. Ask for fewer targets."
            numbered = [(f"class {n + 1}", missing) for n in range(len(first), typed)]
            return [*((name, None) for name in first[:typed]), *numbered]
        targets: dict[str, str | None] = {}
        for name in expand_targets(typed, first) or typed:
            try:
                targets[first[find_class(name, first, "the first task's classes")]] = None
            except InputError as error:
                targets[name] = str(error)
        return list(targets.items())


def _sequence_name(plan: Plan) -> str:
    return f"{plan.method}-{key_of(plan.model_dump(exclude_defaults=True))[:16]}"


def _stored_sequences(folder: Path) -> dict[Plan, Path]:
    """Those that aren't named as we would name them, such as an earlier release's."""
    found = {}
    for run in sorted(folder.glob("*"), key=os.path.getmtime):
        with suppress(InputError):
            plan = Checkpoints(RunFolder(run).checkpoints).plan()
            if not run.name.startswith(_sequence_name(plan)):
                found[plan] = run
    return found


def _encoder_key(spec: str) -> str:
    """Local weights go by their content."""
    kind, _, place = spec.partition(":")
    files = sorted(Path(place).iterdir()) if place and Path(place).is_dir() else [Path(place)]
    hashes = [file_digest(file) for file in files if file.is_file()]
    return key_of(kind, hashes) if hashes else spec


def _require_few(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"The grid has more than {MAX_CELLS:,} cells, the limit. Split it.")
