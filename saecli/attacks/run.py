"""One attack towards one target: what identifies it, making it, and what is recorded with it."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cil_export.common.devices import free_memory
from cil_export.common.errors import InputError
from cil_export.common.events import Message, about
from cil_export.common.files import derive_seed, digest, in_turn
from saecli.attacks.attacker import Attacker
from saecli.attacks.generators import export_generator
from saecli.attacks.loop import Learner, Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.record import curves, default_name, names_a_file
from saecli.attacks.settings import AttackSettings
from saecli.attacks.strength import pood_success
from saecli.common.cache import cache_folder
from saecli.encoders.specs import NO_CLIP
from saecli.perturbations.files import load_perturbation
from saecli.perturbations.per_image import AnyPerturbation, PerImageAttack
from saecli.perturbations.universal import Perturbation


class AttackRun:
    def __init__(
        self, attacker: Attacker, given: AttackSettings, target: int, stops_early: bool = False
    ) -> None:
        """With `stops_early`, the steps are a ceiling."""
        self.attacker, self.target, self.started = attacker, target, time.monotonic()
        self.given, self.stops_early = given, stops_early
        self.pool, recipe, traits = attacker.pool(given), attacker.recipe(given), given.traits
        resolved = {
            "target": attacker.labels[target],
            "preset": attacker.preset(given),
            "batch_size": attacker.batch_size(given),
            "micro_batch": attacker.micro_batch(given),
            "width": (given.width or recipe.width) if "width" in traits.options else None,
            "steps": given.steps or recipe.steps,
        }
        settings, resources = given.model_copy(update=resolved), attacker.resources(given, target)
        resources |= {"settings": settings} if "settings" in traits.reads else {}
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        self.made: AnyPerturbation | Optimisation = traits.builder(**resources)
        if isinstance(self.made, Learner):
            self.made = loop = Optimisation(self.made, self.pool, settings, recipe)
            loop.stops_early = stops_early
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

    def run(self, out: Path | None) -> AnyPerturbation:
        identity = self._identity(self.settings)
        key, path, checkpoint = self._place(identity, out)
        if path and (earlier := _made_before(path, key)):
            self.attacker.listener(Message(f"{path} is this very attack, so it is kept."))
            return earlier
        found = self.made
        if isinstance(found, Optimisation):
            found = self._train(found, checkpoint, key)
        facts = {**identity, "key": key, **self._facts(found)}
        found = replace(found, name=str(path or "δ"), provenance=facts | found.provenance)
        if path and checkpoint:
            found.save(path)
            checkpoint.unlink(missing_ok=True)
        return found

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
            self.target if for_target else None,
            attacker.labels if settings.uses_clip else None,
            attacker.guides and attacker.guides.class_names,
            asdict(attacker.recipe(settings)),
            self._variant(),
            *self._images(),
        )

    def _variant(self) -> dict[str, object]:
        """What else shapes the result, where it isn't the plain case."""
        attacker, made = self.attacker, self.made
        found: dict[str, object] = {
            "stops_early": self.stops_early,
            "attacker": attacker.threat_model != "inherited" and attacker.threat_model,
        }
        if isinstance(made, Optimisation):
            found["learner"] = made.learner.variant
        if self.settings.uses_clip:
            found["encoder"] = self._encoder_facts()
        return {name: value for name, value in found.items() if value}

    def _first_release_key(self, identity: dict[str, Any]) -> str | None:
        """So that what it made, or began, is still found wherever we would make the same."""
        if self._variant():
            return None
        settings = {k: v for k, v in identity["settings"].items() if k != "revision"}
        return digest(identity | {"settings": settings}, self.attacker.labels, *self._images())

    def _train(self, loop: Optimisation, checkpoint: Path | None, key: str) -> AnyPerturbation:
        settings, learner, listener = self.settings, loop.learner, self.attacker.listener
        if not self._is_additive:
            estimate = about(loop.estimate_seconds())
            listener(Message(f"Training for {loop.steps:,} steps: {estimate}."))
        if learner.serves_all_targets:
            key = self._key(self._identity(settings.model_copy(update={"target": ""})), False)
            shared = cache_folder("generators") / f"{key}.safetensors"
            with in_turn(shared):
                loop.run(shared, key, listener)
        else:
            loop.run(checkpoint, key, listener)

        history = loop.history.cpu().numpy()
        pulls = history[:, [term not in learner.penalties for term in learner.weights], 1]
        if not (np.isfinite(pulls).all() and pulls.any()):
            raise InputError(
                f"{self.attacker.classifier.path} gave zero or NaN gradients, so there is no "
                "perturbation. Check its preprocessing with saecli inspect."
            )
        facts = {
            "history": curves(learner.weights, history),
            "settings": settings.recorded() | {"steps": loop.steps},
            "converged": loop.converged,
        }
        if isinstance(product := learner.product(), torch.Tensor):
            return Perturbation(product.cpu().numpy(), settings.target, settings.eps, facts)
        graph, kind = export_generator(product, self.pool.probe), {"kind": settings.traits.kind}
        return PerImageAttack(graph, self.pool.size, settings.target, settings.eps, facts | kind)

    def _encoder_facts(self) -> dict[str, object]:
        encoder, (stride, among) = (
            self.attacker.encoder(self.given),
            self.attacker.sampling(self.given),
        )
        return {
            "precision": "bfloat16" if encoder.in_bfloat16 else "float32",
            "stride": stride,
            "images": len(self.pool if among is None else among),
        }

    def _facts(self, found: AnyPerturbation) -> dict[str, Any]:
        attacker, settings, made = self.attacker, self.settings, self.made
        success = None
        if settings.reads_model:
            model = attacker.model(self.given)
            success = pood_success(model, found, settings, self.target)
        of_encoder: dict[str, object] = {"clip": NO_CLIP, "clip_zero_shot": None}
        if settings.uses_clip:
            of_encoder = {"clip": settings.clip, "encoder": self._encoder_facts()}
            of_encoder |= attacker.zero_shot
        return {
            "title": settings.traits.title,
            "attacker": attacker.threat_model,
            "stronger": settings.traits.stronger,
            "geometry": asdict(self.pool.images.geometry),
            **of_encoder,
            "pood": {
                "source": attacker.pood.origin,
                "images": len(self.pool),
                "kept": len(made.kept) if isinstance(made, Optimisation) else 0,
                "dropped_classes": attacker.dropped_classes,
            },
            "pood_success": success,
            "seconds": round(time.monotonic() - self.started, 1),
        }


def _made_before(path: Path, key: str) -> AnyPerturbation | None:
    with suppress(InputError):  # missing or damaged, so it is made again
        if (earlier := load_perturbation(path)).facts.key == key:
            return earlier
    return None
