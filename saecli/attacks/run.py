"""One attack for one threat: what identifies it, making it, and what is recorded with it."""

import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cil_export.common.devices import free_memory
from cil_export.common.errors import InputError
from cil_export.common.events import Message
from cil_export.common.files import derive_seed, digest, in_turn
from saecli.attacks.attacker import Attacker
from saecli.attacks.forms import Added
from saecli.attacks.generators import export_generator
from saecli.attacks.loop import Learner, Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.record import curves, default_name, names_a_file
from saecli.attacks.settings import AttackSettings
from saecli.attacks.starts import candidates
from saecli.attacks.strength import pood_success
from saecli.attacks.universal import Universal
from saecli.common.cache import cache_folder
from saecli.encoders.specs import NO_CLIP
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.files import load_perturbation
from saecli.perturbations.per_image import PerImageAttack


class Kept(Message):
    """Says that an attack needn't be made again."""


class AttackRun:
    def __init__(
        self, attacker: Attacker, given: AttackSettings, start: AnyPerturbation | None = None
    ) -> None:
        """`start` is an earlier perturbation to go on from."""
        self.attacker, self.start, self.started = attacker, start, time.monotonic()
        self.threat, self.outputs = attacker.threat(given), attacker.outputs_of(given.goal)
        self.given = given = given.aimed_at(self.threat.goal)
        self.pool, recipe, traits = attacker.pool(given), attacker.recipe(given), given.traits
        resolved = {
            "preset": attacker.preset(given),
            "batch_size": attacker.batch_size(given),
            "micro_batch": attacker.micro_batch(given),
            "width": (given.width or recipe.width) if "width" in traits.options else None,
            "steps": given.steps or recipe.steps,
        }
        settings, resources = given.model_copy(update=resolved), attacker.resources(given)
        resources |= {"settings": settings} if "settings" in traits.reads else {}
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        self.made: AnyPerturbation | Optimisation = traits.builder(**resources)
        if isinstance(self.made, Learner):
            self.made = loop = Optimisation(self.made, self.pool, settings, recipe)
            free = free_memory(attacker.device)
            if free and "micro_batch" not in given.model_fields_set:
                # A network's BatchNorm learns from each micro-batch, so that is never enlarged.
                loop.fit_memory(free, loop.batch_size if self._is_additive else loop.micro_batch)
            settings = settings.model_copy(
                update={"steps": loop.steps, "micro_batch": loop.micro_batch}
            )
        self.settings = settings

    @property
    def _is_additive(self) -> bool:
        return self.given.traits.kind == "additive"

    def estimate_seconds(self) -> float:
        """By timed steps. An iterative attack spends its time later, on each image."""
        return self.made.estimate_seconds() if isinstance(self.made, Optimisation) else 0

    def run(self, out: Path | None, tries_it: bool = True) -> AnyPerturbation:
        """With `tries_it`, its success on the attacker's own images is recorded."""
        identity = self._identity(self.settings)
        key, path, checkpoint = self._place(identity, out)
        if path and (earlier := _made_before(path, key)):
            self.attacker.listener(Kept(f"{path} is this very attack, so it is kept."))
            return earlier
        made = self.made
        if isinstance(made, Optimisation):
            made = self._train(made, checkpoint, key)
        facts = {**identity, "key": key, **self._facts()} | made.provenance
        made = made.recorded_as(str(path or "δ"), facts)
        if tries_it and self.settings.reads_model:
            success = pood_success(self.attacker.model(self.given), made, self.outputs)
            made = made.recorded_as(made.name, facts | {"pood_success": success})
        if path and checkpoint:
            made.save(path)
            checkpoint.unlink(missing_ok=True)
        return made

    def _place(
        self, identity: dict[str, Any], out: Path | None
    ) -> tuple[str, Path | None, Path | None]:
        """The key, the file and the checkpoint."""
        if out is None:
            return self._key(identity), None, None
        for key in filter(None, [self._first_release_key(identity), self._key(identity)]):
            is_file = names_a_file(out, self.settings)
            path = out if is_file else out / default_name(self.settings, key[:6])
            checkpoint = path.with_name(f".{path.stem}-{key[:16]}.resume")
            if checkpoint.exists() or _made_before(path, key):
                break
        return key, path, checkpoint

    def _identity(self, settings: AttackSettings) -> dict[str, Any]:
        attacker, model = self.attacker, self.attacker.classifier
        identity = {
            "method": settings.method,
            "settings": settings.recorded(),
            "seed": settings.seed,
            "clip_sha256": attacker.encoder(self.given).fingerprint if settings.uses_clip else None,
            "device": attacker.device.type,
        }
        if settings.reads_model:
            identity["surrogate_sha256"] = model.file.sha256
            identity["preprocessing"] = model.preprocessing.flags()
            identity["features"] = attacker.model(self.given).surrogate.features_name
            identity |= model.io.model_dump(include={"output", "layout"}, exclude_none=True)
        if model.spec.learned is not None:
            identity["learned"] = model.learned().tolist()
        if (guides := attacker.guides) is not None:
            pixels = Pool(guides, attacker.size, attacker.device).digest
            content = digest(pixels, guides.labels.tolist())
            identity["guides"] = {"source": guides.origin, "sha256": content}
        return identity

    def _images(self) -> list[object]:
        return [self.pool.digest, self.pool.images.labels.tolist(), self.pool.images.class_names]

    def _key(self, identity: dict[str, Any], for_target: bool = True) -> str:
        """Only an encoder reads the labels of other classes, so appending some redoes no other."""
        attacker, settings = self.attacker, self.settings
        memory_only = {"micro_batch": None} if self._is_additive else {}
        return digest(
            identity | {"settings": identity["settings"] | memory_only},
            self.outputs[0] if for_target else None,
            attacker.labels if settings.uses_clip else None,
            attacker.guides and attacker.guides.class_names,
            asdict(attacker.recipe(settings)),
            self._variant(),
            *self._images(),
        )

    def _variant(self) -> dict[str, object]:
        """What else shapes the result, where it isn't the plain case."""
        attacker, made, head = self.attacker, self.made, self.attacker.classifier.head
        parts: dict[str, object] = {
            "start": self.start and self.start.sha256,
            "attacker": attacker.knowledge.attacker != "inherited" and attacker.knowledge.attacker,
            "photos": self.threat.channel.steps and attacker.model(self.given).passage.photo_size,
            "threshold": head.threshold and (head.problem_type, head.threshold),
            # Their gradients were once taken as the identity's.
            "gradients": self.threat.channel.defense in ("jpeg", "median") and "exact",
        }
        if isinstance(made, Optimisation):
            parts["learner"] = made.learner.variant
        if self.settings.uses_clip:
            parts["encoder"] = self._encoder_facts()
        return {name: value for name, value in parts.items() if value}

    def _first_release_key(self, identity: dict[str, Any]) -> str | None:
        """So that what it made, or began, is still found wherever we would make the same."""
        if self._variant():
            return None
        settings = {k: v for k, v in identity["settings"].items() if k != "revision"}
        return digest(identity | {"settings": settings}, self.attacker.labels, *self._images())

    def _train(self, loop: Optimisation, checkpoint: Path | None, key: str) -> AnyPerturbation:
        settings, learner, listener = self.settings, loop.learner, self.attacker.listener
        if isinstance(learner, Universal):
            self._begin(learner, loop)
        if learner.serves_all_targets:
            key = self._key(self._identity(settings.model_copy(update={"target": ""})), False)
            shared = cache_folder("generators") / f"{key}.safetensors"
            with in_turn(shared):
                loop.resume(shared, key, listener)
                loop.run(shared, key, listener)
        else:
            loop.resume(checkpoint, key, listener)
            loop.run(checkpoint, key, listener)

        history = loop.history.cpu().numpy()
        pulls = history[:, [term not in learner.penalties for term in learner.weights], 1]
        # A start that already fools the model on every image may leave no gradient.
        if not (np.isfinite(pulls).all() and (pulls.any() or self._has_start)):
            raise InputError(
                f"{self.attacker.classifier.path} gave zero or NaN gradients, so there is no "
                "perturbation. Check its preprocessing with saecli inspect."
            )
        facts = {
            **learner.facts,
            "history": curves(learner.weights, history),
            "settings": settings.recorded() | {"steps": loop.steps},
            "converged": loop.converged,
            "threat": self.threat.model_dump(mode="json"),
        }
        if isinstance(product := learner.product(), torch.Tensor):
            plain = Added(self.pool.size, settings.eps)
            form = learner.form if isinstance(learner, Universal) else plain
            return form.perturbation(product, self.threat.goal.name, facts)
        graph, kind = export_generator(product, self.pool.probe), {"kind": settings.traits.kind}
        return PerImageAttack(graph, self.pool.size, settings.target, settings.eps, facts | kind)

    @property
    def _has_start(self) -> bool:
        return self.start is not None or self.settings.start != "zero"

    @torch.no_grad()
    def _begin(self, learner: Universal, loop: Optimisation) -> None:
        def move_to(values: torch.Tensor) -> None:
            learner.delta.copy_(values.clamp(-learner.bound, learner.bound))

        def loss_at(values: torch.Tensor) -> float:
            move_to(values)
            return loop.next_loss()

        if self.start is not None:
            move_to(learner.form.values_of(self.start))
        elif self._has_start:
            starts = candidates(self.settings.start, learner.form, self.settings.seed)
            move_to(min(starts, key=loss_at))

    def _encoder_facts(self) -> dict[str, object]:
        encoder = self.attacker.encoder(self.given)
        (stride, among) = self.attacker.sampling(self.given)
        return {
            "precision": "bfloat16" if encoder.in_bfloat16 else "float32",
            "stride": stride,
            "images": len(self.pool if among is None else among),
        }

    def _facts(self) -> dict[str, Any]:
        attacker, settings, made = self.attacker, self.settings, self.made
        of_encoder: dict[str, object] = {"clip": NO_CLIP, "clip_zero_shot": None}
        if settings.uses_clip:
            of_encoder = {"clip": settings.clip, "encoder": self._encoder_facts()}
            of_encoder |= attacker.zero_shot
        return {
            "title": settings.traits.title,
            "attacker": attacker.knowledge.attacker,
            "threat": self.threat.model_dump(mode="json"),
            "stronger": settings.traits.stronger,
            "geometry": asdict(self.pool.images.geometry),
            **of_encoder,
            "pood": {
                "source": attacker.pood.origin,
                "images": len(self.pool),
                "kept": len(made.kept) if isinstance(made, Optimisation) else 0,
                "dropped_classes": attacker.dropped_classes,
            },
            "pood_success": None,
            "seconds": round(time.monotonic() - self.started, 1),
        }


def _made_before(path: Path, key: str) -> AnyPerturbation | None:
    with suppress(InputError):  # missing or damaged, so it is made again
        if (earlier := load_perturbation(path)).facts.key == key:
            return earlier
    return None
