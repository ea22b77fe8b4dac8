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
from cil_export.common.files import derive_seed, in_turn
from cil_export.common.keys import key_of
from saecli.attacks.attacker import Attacker
from saecli.attacks.declaration import GOAL_RESOURCES
from saecli.attacks.forms import Added, starts
from saecli.attacks.generators import export_generator
from saecli.attacks.learner import Learner
from saecli.attacks.loop import Optimisation, Work, alone
from saecli.attacks.objective import WHOLE_GOAL, Focus, try_out
from saecli.attacks.pool import PROBE_IMAGES
from saecli.attacks.record import curves, default_name, names_a_file
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import Universal
from saecli.common.cache import cache_folder
from saecli.data.dataset import spread
from saecli.encoders.specs import NO_CLIP
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.files import load_perturbation
from saecli.perturbations.per_image import PerImageAttack
from saecli.threats.threat import Threat

# Change one whenever a fix alters the gradients on that kind of device alone.
_DEVICE_REVISIONS = {"cuda": "cuda, revision 1"}


class Kept(Message):
    """Says that an attack needn't be made again."""


class AttackRun:
    def __init__(
        self,
        attacker: Attacker,
        threat: Threat,
        given: AttackSettings,
        start: AnyPerturbation | None = None,
        focus: Focus = WHOLE_GOAL,
    ) -> None:
        """`given` says how to attack, and `start` is an earlier perturbation to go on from."""
        self.attacker, self.threat, self.start = attacker, threat, start
        self.started = time.monotonic()
        self.given = given = given.under(threat)
        self.pool, recipe = attacker.pool(threat.goal, given), attacker.recipe(given)
        resolved = {
            "preset": attacker.preset(given),
            "batch_size": attacker.batch_size(given),
            "width": (given.width or recipe.width) if "width" in given.traits.options else None,
            "steps": given.steps or recipe.steps,
        }
        if given.traits.kind != "iterative":
            resolved["micro_batch"] = attacker.micro_batch(given)
        settings = given.model_copy(update=resolved)
        self.resources = resources = attacker.resources(threat, given, focus)
        if "settings" in resources:
            resources["settings"] = settings
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        self.made: AnyPerturbation | Optimisation = given.traits.builder(**resources)
        if isinstance(self.made, Learner):
            self.made = loop = Optimisation(self.made, self.pool, settings, recipe)
            free = free_memory(attacker.device)
            if "micro_batch" in given.model_fields_set:  # it bounds a shared pass too
                loop.most_images = given.micro_batch
            elif free:
                # A network's BatchNorm learns from each micro-batch, so that is never enlarged.
                loop.fit_memory(free, loop.batch_size if self._is_additive else loop.micro_batch)
            fitted = {"steps": loop.steps, "micro_batch": loop.micro_batch}
            settings = settings.model_copy(update=fitted)
        self.settings = settings

    @property
    def _is_additive(self) -> bool:
        return self.given.traits.kind == "additive"

    def estimate_seconds(self, rows: int = 1) -> float:
        """By timed steps. An iterative attack spends its time later, on each image."""
        return self.made.estimate_seconds(rows) if isinstance(self.made, Optimisation) else 0

    def run(self, out: Path | None) -> AnyPerturbation:
        return alone(self.work(out))

    def work(self, out: Path | None, is_brief: bool = False) -> Work[AnyPerturbation]:
        """`is_brief` is for an audit, which measures δ itself, so few images are tried here."""
        key, path, checkpoint = self._key(self.settings, self.resources, self.threat), out, None
        if out and not names_a_file(out, self.settings):
            path = out / default_name(self.settings, key[:6])
        if path:
            checkpoint = path.with_name(f".{path.stem}-{key[:16]}.resume")
            with suppress(InputError):  # missing or damaged, so it is made again
                earlier = load_perturbation(path)
                if earlier.facts.key == key:
                    self.attacker.listener(
                        Kept(f"{path} was made with the same settings, so it is kept.")
                    )
                    return earlier
        made = self.made
        if isinstance(made, Optimisation):
            made = yield from self._train(made, checkpoint, key)
        facts = {"key": key, **self._facts()} | made.provenance
        made = made.recorded_as(str(path or made.name), facts)
        reads_gradients = {"model", "objective"}.intersection(self.given.traits.reads)
        if reads_gradients and (isinstance(self.made, Optimisation) or not is_brief):
            made = made.recorded_as(made.name, facts | self._tried_out(made, is_brief))
        if path and checkpoint:
            made.save(path)
            checkpoint.unlink(missing_ok=True)
        return made

    def _tried_out(self, made: AnyPerturbation, is_brief: bool) -> dict[str, Any]:
        goal, model = self.threat.goal, self.attacker.model(self.threat, self.given)
        places = spread(self.pool.some(), PROBE_IMAGES) if is_brief else self.pool.some()
        success, is_confirmed = try_out(model, goal, self.attacker.outputs_of(goal), made, places)
        return {"pood_success": None if is_brief else success, "is_confirmed": is_confirmed}

    def _key(self, settings: AttackSettings, resources: dict[str, Any], threat: Threat) -> str:
        """Of every resource that the attack's signature asks for, and all that the loop reads."""
        recorded = settings.recorded()
        if self._is_additive:  # where it changes only the memory that is needed
            del recorded["micro_batch"]
        read = resources | {"settings": recorded, "listener": None, "pool": self.pool}
        variant = self.made.learner.variant if isinstance(self.made, Optimisation) else None
        recipe, start = self.attacker.recipe(settings), self.start and self.start.sha256
        device = self.attacker.device.type
        return key_of(read, threat, recipe, start, variant, _DEVICE_REVISIONS.get(device, device))

    def _train(
        self, loop: Optimisation, checkpoint: Path | None, key: str
    ) -> Work[AnyPerturbation]:
        settings, learner, listener = self.settings, loop.learner, self.attacker.listener
        has_start = self.start is not None or settings.start != "zero"
        if isinstance(learner, Universal) and has_start:
            self._begin(learner, loop)
        if learner.serves_all_targets:
            common = {
                name: own for name, own in self.resources.items() if name not in GOAL_RESOURCES
            }
            aimless = settings.model_copy(update={"target": ""})
            key = self._key(aimless, common, self.threat.with_(goal=None))
            shared = cache_folder("generators") / f"{key}.safetensors"
            with in_turn(shared):
                loop.resume(shared, key, listener)
                loop.run(listener)
        else:
            loop.resume(checkpoint, key, listener)
            yield loop
            loop.run(listener, f"{settings.traits.title} {self.threat.goal.direction}")
        history = loop.history.cpu().numpy()
        pulls = history[:, [term not in learner.penalties for term in learner.weights], 1]
        # A start that already fools the model on every image may leave no gradient.
        if not (np.isfinite(pulls).all() and (pulls.any() or has_start)):
            raise InputError(
                f"{self.attacker.classifier.path} gave zero or NaN gradients, so there is no "
                "perturbation. Check its preprocessing with saecli inspect."
            )
        facts = {
            **learner.facts,
            "history": curves(learner.weights, history),
            "converged": loop.converged,
            "threat": self.threat.model_dump(mode="json"),
        }
        product = learner.product()
        if isinstance(product, torch.Tensor):
            plain = Added(self.pool.size, settings.eps)
            form = learner.form if isinstance(learner, Universal) else plain
            return form.perturbation(product, settings.target, facts)
        graph, kind = export_generator(product, self.pool.probe), {"kind": settings.traits.kind}
        return PerImageAttack(graph, self.pool.size, settings.target, settings.eps, facts | kind)

    @torch.no_grad()
    def _begin(self, learner: Universal, loop: Optimisation) -> None:
        """From the candidate with the lowest loss. Those of our own spend the whole budget."""
        candidates = starts(learner.form, self.settings.start, self.settings.seed)
        if self.start is not None:
            candidates = [learner.form.values_of(self.start)]

        def loss_at(values: torch.Tensor) -> float:
            learner.delta.copy_(values)
            return loop.first_loss(PROBE_IMAGES, self.attacker.logits_once)

        best = min(candidates, key=loss_at) if candidates[1:] else candidates[0]
        learner.delta.copy_(best.clamp(-learner.bound, learner.bound))

    def _encoder_facts(self) -> dict[str, object]:
        encoder = self.attacker.encoder(self.pool, self.given)
        stride, among = self.attacker.sampling(self.pool, self.given)
        facts = {
            "precision": "bfloat16" if encoder.in_bfloat16 else "float32",
            "stride": stride,
            "images": len(self.pool if among is None else among),
        }
        return {"clip_sha256": encoder.fingerprint, "encoder": facts}

    def _facts(self) -> dict[str, Any]:
        attacker, settings, model = self.attacker, self.settings, self.attacker.classifier
        facts = {
            "method": settings.method,
            "title": settings.traits.title,
            "settings": settings.recorded(),
            "seed": settings.seed,
            "device": attacker.device.type,
            "attacker": self.threat.knowledge.attacker,
            "threat": self.threat.model_dump(mode="json"),
            "stronger": settings.traits.stronger,
            "geometry": asdict(self.pool.images.geometry),
            "clip": NO_CLIP,
            "pood": {
                "source": attacker.pood.origin,
                "images": len(self.pool),
                "digest": self.pool.digest,
                "kept": len(self.made.kept) if isinstance(self.made, Optimisation) else 0,
                "dropped_classes": attacker.dropped_classes,
            },
            "seconds": round(time.monotonic() - self.started, 1),
        }
        if settings.reads_model:
            facts["surrogate_sha256"] = model.file.sha256
            facts["preprocessing"] = model.preprocessing.flags()
        if self.start:
            read = {self.start.facts.surrogate_sha256, *self.start.facts.started_from}
            facts["started_from"] = sorted(filter(None, read - {model.file.sha256}))
        if isinstance(self.made, Optimisation) and (network := self.made.learner.network):
            facts["precision"] = "bfloat16" if network.is_in_bfloat16 else "float32"
        if "model" in settings.traits.reads:
            facts["features"] = attacker.model(self.threat, self.given).surrogate.features_name
        if attacker.guides is not None:
            facts["guides"] = {"source": attacker.guides.origin}
        if settings.uses_clip:
            facts |= {"clip": settings.clip, **self._encoder_facts(), **attacker.zero_shot}
        return facts
