"""The three kinds of work in a sweep."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from cil_export.common.events import Listener
from cil_export.common.files import write_atomically
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attack import attack
from saecli.attacks.targets import later_labels
from saecli.data.dataset import ImageSet
from saecli.data.loading import load_images
from saecli.models.onnx_file import OnnxFile
from saecli.perturbations.files import load_perturbation
from saecli.workflows.apply import to_png
from saecli.workflows.evaluate import evaluate
from saecli.workflows.run_folder import Remembered, RunFolder, images_to_test
from saecli.workflows.sweep.plan import Cell, ModelSequence
from saecli.workflows.training import export, train_cil


@dataclass(frozen=True)
class TrainJob:
    kind = "train"
    victim: ModelSequence

    @property
    def output(self) -> Path:
        return self.victim.models[-1].path

    def run(self, device: DeviceChoice, listener: Listener) -> None:
        victim = self.victim
        assert victim.run
        train_cil(
            victim.data.source,
            victim.train,
            run=victim.run,
            stop_after=len(victim.models),
            device=device,
            listener=listener,
        )
        export(victim.run, listener=listener)


@dataclass(frozen=True)
class AttackJob:
    kind = "attack"
    cell: Cell  # any of those that share the perturbation
    output: Path

    def run(self, device: DeviceChoice, listener: Listener) -> None:
        models = self.cell.victim.models
        attack(
            models[0],
            _pood(self.cell.pood.source, self.cell.pood.fingerprint),
            self.cell.attack,
            future_labels=later_labels(models),
            device=device,
            out=self.output,
            listener=listener,
        )


@dataclass(frozen=True)
class EvaluateJob:
    kind = "evaluate"
    cell: Cell
    perturbation: Path

    @property
    def output(self) -> Path:
        return self.cell.result

    def run(self, device: DeviceChoice, listener: Listener) -> None:
        cell, perturbation = self.cell, load_perturbation(self.perturbation)
        models = cell.victim.models
        if perturbation.facts.surrogate_sha256:
            # It may be another sequence's f_1, which differs from this one only in its metadata.
            stamp = {"surrogate_sha256": OnnxFile.read(models[0].path).sha256}
            perturbation = perturbation.recorded_as(
                perturbation.name, perturbation.provenance | stamp
            )
        run = RunFolder(cell.victim.run) if cell.victim.run else RunFolder.holding(models[0].path)
        known = run.remembered() if run else Remembered()
        images = images_to_test(cell.victim.data.source, known, listener)
        result = evaluate(
            models, images, perturbation, cell.evaluation, device=device, listener=listener
        )
        assert result.pictures
        pairs = [np.vstack([s.clean, s.perturbed]) for s in result.pictures.samples]
        write_atomically(cell.samples, to_png(np.hstack(pairs)))
        result.model_copy(update={"note": known.note}).save(cell.result)


Job = TrainJob | AttackJob | EvaluateJob


@lru_cache(maxsize=2)
def _pood(source: str, fingerprint: str) -> ImageSet:
    """A worker outlives a sweep, and the images may have moved or changed since."""
    return load_images(source, "train")
