"""Training in rounds, each against a larger budget than the one before."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cil_export.common.events import Listener, Message, about
from cil_export.common.files import derive_seed, digest, write_atomically
from saecli.attacks.declaration import Recipe
from saecli.attacks.forms import Added, Form, form_of
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.common.budget import LEVELS
from saecli.evaluation.lineup import Lineup
from saecli.models.adaptation import Passage
from saecli.models.upload import typical_size
from saecli.models.weights import trainable_weights, with_new_weights
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.threat import Threat
from saecli.workflows.retrain.learner import Hardening
from saecli.workflows.retrain.material import Material
from saecli.workflows.retrain.opponents import Banked, Climbing
from saecli.workflows.retrain.settings import Effort

# Raise this whenever a change to the code alters what hardening learns.
_RECIPE = 6
RAMP_SHARE = 0.25  # of the first round, over which the budget grows
# A fresh attack with many steps is stronger than a live one, so training takes a larger budget.
EXTRA_LEVELS = 5
UNLABELLED_SHARE = 0.25  # of a batch; twice that if labelled images are scarce


class Training:
    def __init__(
        self,
        lineup: Lineup,
        material: Material,
        threat: Threat,
        protected: tuple[str, ...],
        effort: Effort,
        attack: AttackSettings,
        device: torch.device,
        listener: Listener,
        bank: Sequence[AnyPerturbation] = (),
    ) -> None:
        """Without a `bank` of δs, it trains against climbing ones."""
        self.model, outputs, size = lineup.open(-1), lineup.outputs[-1], lineup.shown_size(-1)
        self.effort, self.listener, self.form = effort, listener, form_of(threat.constraint, size)
        self.pool, unlabelled = (
            Pool(images, size, device) for images in (material.labelled, material.unlabelled)
        )
        truth, weights = outputs.truth(material.labelled), trainable_weights(self.model)
        passage = Passage(threat.channel, outputs.geometry, typical_size(lineup.sample))
        guarded = outputs.outputs_of(protected)
        opponent = Banked(bank, self.form) if bank else Climbing(self.form)
        self.learner = Hardening(
            self.model, weights, passage, self.pool, truth, guarded, unlabelled, self.form, opponent
        )
        share = UNLABELLED_SHARE * (1 + material.is_scarce)
        self.batch_size = round((1 - share) * effort.batch_size)
        self.learner.unlabelled_share = share / (1 - share)
        self.learner.keep = material.balanced(protected)
        self.learner.is_per_image = not threat.constraint.is_learned
        # An attack on each image is nearly as strong in training as in the audit. And a memory
        # of old classes wins too little accuracy back to pay for the whole margin.
        is_halved = self.learner.is_per_image or material.is_memory
        self.extra_share = 0 if bank else 0.5 if is_halved else 1
        self.settings = AttackSettings(**attack.model_dump(include={"seed", "micro_batch"}))
        self.key = digest(
            _RECIPE,
            self.model.file.sha256,
            self.model.io.model_dump(),
            repr(self.model.head),
            [self.pool.digest, unlabelled.digest, truth.tolist(), guarded],
            threat.model_dump(include={"constraint", "channel"}),
            [effort, attack.seed],
            [perturbation.sha256 for perturbation in bank],
        )

    def round(self, number: int, steps: int, work: Path) -> Path:
        """Goes on from the round before, and gives the model's file."""
        learner = self.learner
        learner.form = self._form(number)
        learner.ramp_steps = learner.ramp_steps if number else math.ceil(RAMP_SHARE * steps)
        seed = derive_seed(self.settings.seed, "round", number) % 2**32
        recipe = Recipe(self.batch_size, self.effort.rate, steps, decays=True)
        loop = Optimisation(
            learner, self.pool, self.settings.model_copy(update={"seed": seed}), recipe
        )
        self.key, checkpoint = digest(self.key, steps), work / f"round-{number + 1}.safetensors"
        loop.resume(checkpoint, self.key, self.listener)
        if left := steps - loop.done:
            self.listener(
                Message(
                    f"Round {number + 1}: training {self.model.path.name} for {left:,} steps on "
                    f"{len(self.pool):,} images, {about(loop.estimate_seconds())}."
                )
            )
        loop.run(checkpoint, self.key, self.listener)
        tuned = {name: tensor.detach().cpu().numpy() for name, tensor in learner.tuned().items()}
        path = work / f"round-{number + 1}.onnx"
        write_atomically(path, with_new_weights(self.model, tuned).SerializeToString())
        return path

    def _form(self, number: int) -> Form:
        if not isinstance(form := self.form, Added):
            return form
        extra = round(min(form.eps, EXTRA_LEVELS) * (number + 1) * self.extra_share)
        return replace(form, eps=min(LEVELS, form.eps + extra))
