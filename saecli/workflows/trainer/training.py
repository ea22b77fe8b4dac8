"""The one trainer, for hardening and for adding classes. It works in rounds."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.common.devices import free_memory
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, about
from cil_export.common.files import derive_seed, write_atomically
from cil_export.common.keys import key_of
from saecli.attacks.attacker import attacked_size
from saecli.attacks.declaration import Recipe
from saecli.attacks.forms import form_of
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import by_class, spread
from saecli.evaluation.matching import Outputs
from saecli.models.classifier import OnnxClassifier
from saecli.models.differentiable import Differentiable
from saecli.models.growing import last_layer
from saecli.models.pipeline import Pipeline, typical_sizes
from saecli.models.surrogate import Surrogate
from saecli.models.surrogate_checks import checked_surrogate
from saecli.models.weights import other_outputs, trainable_weights, with_new_weights
from saecli.threats.channel import Channel
from saecli.threats.threat import Threat
from saecli.workflows.trainer.data import TrainingData
from saecli.workflows.trainer.effort import Effort
from saecli.workflows.trainer.learner import UNLABELLED_SHARE, Retraining
from saecli.workflows.trainer.opponents import Opponent
from saecli.workflows.trainer.student import Student

# Raise this whenever a change to the code alters what training learns.
_RECIPE = 12
LEVEL_QUANTILE = 0.8
IMPRINTED_IMAGES = 32  # of each class
IMPRINTED_LENGTH = 0.5  # of an old class's weights


class Trainer:
    def __init__(
        self,
        model: OnnxClassifier,
        data: TrainingData,
        threat: Threat | None,
        protected: tuple[str, ...],
        new_classes: int,
        effort: Effort,
        seed: int,
        device: torch.device,
        listener: Listener,
    ) -> None:
        """`model` already has outputs for the `new_classes`, at the end."""
        self.model, self.effort, self.seed, self.listener = model, effort, seed, listener
        outputs, size = Outputs.of(model), attacked_size(model)
        self.pool = Pool(data.labelled, size, device)
        unlabelled = Pool(data.unlabelled, size, device)
        truth = outputs.truth(data.labelled)
        channel = threat.channel if threat else Channel()
        photo_size = typical_sizes(data.labelled, size)[0] if channel.steps else None
        pipeline = Pipeline(model, size, channel, photo_size)
        self.key = key_of(
            [_RECIPE, pipeline.key, threat, protected, new_classes, effort, seed, device.type],
            [self.pool.digest, unlabelled.digest, truth],
        )
        opponent = None
        if threat:
            opponent = Opponent(
                form_of(threat.constraint, size), not threat.constraint.is_universal
            )
        torch.manual_seed(seed)
        self.learner = Retraining(
            _student(pipeline, self.pool, truth, new_classes),
            opponent,
            self.pool,
            unlabelled,
            np.searchsorted(outputs.learned, truth),
            np.isin(truth, outputs.outputs_of(protected)),
            len(outputs.learned) - new_classes,
            listener,
        )

    def estimate_seconds(self, steps: int) -> float:
        return self._loop(0, steps).estimate_seconds()

    def round(self, number: int, steps: int, work: Path) -> Path:
        """Goes on from the round before, and gives the model's file. The first is number 0."""
        if self.learner.opponent:
            self.learner.opponent.begin_round(number, steps)
        loop, checkpoint = self._loop(number, steps), work / f"round-{number + 1}.safetensors"
        self.key = key_of(self.key, number, steps)
        loop.resume(checkpoint, self.key, self.listener)
        if loop.done < steps:
            text = (
                f"Round {number + 1}: training for {steps - loop.done:,} "
                f"steps on {len(self.pool):,} images, {about(loop.estimate_seconds())}."
            )
            self.listener(Message(text))
        loop.run(self.listener)
        weights = self._levelled()
        tuned = {name: tensor.detach().cpu().numpy() for name, tensor in weights.items()}
        path = checkpoint.with_suffix(".onnx")
        write_atomically(path, with_new_weights(self.model, tuned).SerializeToString())
        return path

    @torch.no_grad()
    def _levelled(self) -> dict[str, Tensor]:
        """The weights, with the wrong classes' scores back at the level that the original gave.

        A softmax leaves that level free. If it drifted below zero, the scores would come to look
        like a multi-label head's, and the audit of a new export would have to ask which they are.
        """
        student, weights = self.learner.student, self.learner.student.weights()
        try:
            bias = last_layer(self.model).bias
        except InputError:
            return weights
        head = self.model.head
        if bias is None or head.problem_type != "single-label" or head.squashed_by:
            return weights
        places = self.pool.some()
        images, truth = self.pool.take(places), self.learner.truth[torch.from_numpy(places)]
        old, new = student.original(images).logits, student(images).logits
        is_wrong = torch.arange(new.shape[1], device=new.device) != truth[:, None]
        shift = old[is_wrong].quantile(LEVEL_QUANTILE) - new[is_wrong].quantile(LEVEL_QUANTILE)
        shifted = weights | {bias: weights[bias] + shift}
        moves = student.answer(images, shifted).logits - new
        is_even = (moves - shift).abs().max() <= 0.01 * (1 + shift.abs())  # no scale follows it
        return shifted if is_even else weights

    def _loop(self, number: int, steps: int) -> Optimisation:
        seed = derive_seed(self.seed, "round", number) % 2**32
        labelled = round((1 - UNLABELLED_SHARE) * self.effort.batch_size)
        recipe = Recipe(labelled, self.effort.rate_in(number), steps, decays=True)
        loop = Optimisation(self.learner, self.pool, AttackSettings(seed=seed), recipe)
        free = free_memory(self.pool.device)
        if free:
            loop.fit_memory(free, loop.batch_size)
        return loop


def _student(pipeline: Pipeline, pool: Pool, truth: np.ndarray, new_classes: int) -> Student:
    model = pipeline.model
    weights = {name: torch.tensor(values) for name, values in trainable_weights(model).items()}
    surrogate = checked_surrogate(model, pool.probe, len(pool.probe), weights, pool.device)
    surrogate.weights = weights = dict(surrogate.weights)
    if new_classes:
        _imprint(surrogate, weights, pool, truth, new_classes)
    surrogate.read_layers(*other_outputs(model).values())
    probe = pool.take(spread(np.arange(len(pool)), len(pool.probe)))
    return Student(Differentiable(pipeline, surrogate, model.learned().tolist()), weights, probe)


def _imprint(
    surrogate: Surrogate, weights: dict[str, Tensor], pool: Pool, truth: np.ndarray, count: int
) -> None:
    """Turns each new class's weights, in place, towards what sets its features apart."""
    layer = last_layer(surrogate.model)
    rows = weights[layer.weight].movedim(layer.class_axis, 0)
    surrogate.read_layers(layer.features)

    def features(images: Tensor) -> Tensor:
        (found,) = surrogate(images).layers
        found = found.movedim(1, -1) if rows.ndim > 2 else found  # a convolution's channels
        return found.reshape(len(images), -1, rows.shape[1]).mean(1)

    samples = [spread(members, IMPRINTED_IMAGES) for members in by_class(truth)]
    means = torch.stack([pool.map(features, 16, "", among=own).mean(0) for own in samples])
    centre, proxies = means.mean(0), len(rows) // len(surrogate.model.classes())
    turns = F.normalize(means[-count:] - centre).repeat_interleave(proxies, 0).to(pool.device)
    old, new = rows.split([len(rows) - len(turns), len(turns)])
    turns *= IMPRINTED_LENGTH * old.flatten(1).norm(dim=1).mean()
    turns *= old.reshape(len(old), rows.shape[1], -1).any(2).any(0)  # pruned features stay unused
    new += turns.view(*turns.shape, *[1] * (rows.ndim - 2))
    if layer.bias:
        weights[layer.bias].view(-1)[len(old) :] -= turns @ centre.to(pool.device)
