"""From f_1, class names, POOD images and CLIP to a perturbation."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, about, ignore
from cil_export.common.files import derive_seed, digest, in_turn
from cil_export.common.settings import DeviceChoice
from saecli.attacks.baselines import mifgsm
from saecli.attacks.baselines.aim import Aim
from saecli.attacks.baselines.cgnc import Cgnc
from saecli.attacks.baselines.cleansheet import CleanSheet
from saecli.attacks.baselines.gaker import Gaker
from saecli.attacks.baselines.univintruder import univintruder
from saecli.attacks.catalogue import GUIDED, AttackName
from saecli.attacks.generators import export_generator
from saecli.attacks.loop import Learner, Optimisation
from saecli.attacks.materials import Materials
from saecli.attacks.record import curves, default_name, names_a_file
from saecli.attacks.sae import sae
from saecli.attacks.sae_plus import SaePlus
from saecli.attacks.settings import NO_CLIP, AttackSettings
from saecli.attacks.strength import pood_success, warn_of_many_classes
from saecli.common.cache import cache_folder
from saecli.data.dataset import ImageSet
from saecli.data.names import listing
from saecli.models.spec import ModelSpec
from saecli.perturbations.files import load_perturbation
from saecli.perturbations.per_image import AnyPerturbation, PerImageAttack
from saecli.perturbations.universal import Perturbation

LEARNERS: dict[AttackName, Callable[[Materials, AttackSettings, int], Learner]] = {
    "sae": sae,
    "sae-plus": SaePlus,
    "univintruder": univintruder,
    "cleansheet": CleanSheet,
    "aim": Aim,
    "gaker": Gaker,
    "cgnc": Cgnc,
}


def attack(
    first_model: ModelSpec,
    pood: ImageSet,
    settings: AttackSettings,
    *,
    future_labels: Sequence[str] = (),
    guides: ImageSet | None = None,
    device: DeviceChoice = "auto",
    out: str | Path | None = None,
    listener: Listener = ignore,
) -> AnyPerturbation:
    """Make a perturbation. The arguments are the threat model: no later model, and no task data.

    `future_labels` adds class names that `first_model`'s own labels lack, and `guides` are public
    pictures of the target. Given `out`, a file or a folder, the result is saved there and an
    interrupted call resumes.
    """
    materials = Materials(first_model, pood, settings, future_labels, guides, device, listener)
    return next(attack_each(materials, [settings.target], [settings.eps], out))


def attack_each(
    materials: Materials, targets: Sequence[str], budgets: Sequence[int], out: str | Path | None
) -> Iterator[AnyPerturbation]:
    """For each budget, each target. Those that `out` already holds aren't made again."""
    settings, place = materials.settings, Path(out) if out else None
    outputs = list(dict.fromkeys(map(materials.output_of, targets)))
    count = len(outputs) * len(budgets)
    if place and names_a_file(place, settings) and count > 1:
        raise InputError(f"{place} can't hold {count} perturbations. Give a folder as --out.")
    if (guides := materials.given_guides) is not None:
        if settings.method not in GUIDED:
            raise InputError(f"--guides has no effect with --method {settings.method}.")
        if not guides.class_names and len(outputs) > 1:
            raise InputError(f"For several targets, {guides.origin} needs a folder for each.")
    warn_of_many_classes(len(materials.model.classes()), settings, materials.listener)
    _announce(materials, outputs, budgets)
    for eps in budgets:
        for target in outputs:
            yield _Attack(materials, target, eps).run(place)


def _announce(materials: Materials, targets: list[int], budgets: Sequence[int]) -> None:
    settings, recipe, pool = materials.settings, materials.recipe, materials.pool
    text = (
        f"Attacking {materials.model.path.name} with {settings.traits.title} towards "
        f"{listing([materials.labels[target] for target in targets])} at ε "
        f"{', '.join(f'{eps}/255' for eps in budgets)}, "
        f"CLIP {settings.clip if settings.uses_clip else NO_CLIP}: "
        f"preset {materials.preset} on {materials.device}"
    )
    if settings.traits.kind == "additive":  # the others are timed once their networks exist
        steps = settings.steps or recipe.steps_over(len(pool), materials.batch_size)
        passes = len(targets) * len(budgets) * (steps * materials.batch_size + len(pool) / 2)
        text += f", {about(_seconds_per_image(materials) * passes)}"
    materials.listener(Message(f"{text}."))


def _seconds_per_image(materials: Materials) -> float:
    pool, micro, networks = materials.pool, materials.micro_batch, materials.load_networks()
    images = pool.take(np.arange(micro) % len(pool)).requires_grad_()
    for _ in range(2):  # the first pass is mostly start-up
        start = time.perf_counter()
        for network in networks:
            total = network(images).sum()
            # As the loop does, or torch.compile would build a backward pass that can't be repeated.
            torch.autograd.grad(total, images, retain_graph=True)[0].sum().item()
    return (time.perf_counter() - start) / micro


class _Attack:
    """One target at one budget."""

    def __init__(self, materials: Materials, target: int, eps: int) -> None:
        self.materials, self.target, self.started = materials, target, time.monotonic()
        given, recipe = materials.settings, materials.recipe
        resolved = {
            "target": materials.labels[target],
            "eps": eps,
            "preset": materials.preset,
            "batch_size": materials.batch_size,
            "micro_batch": materials.micro_batch,
            "width": (given.width or recipe.width) if "width" in given.traits.options else None,
        }
        settings, self.optimisation = given.model_copy(update=resolved), None
        if settings.method in LEARNERS:
            materials.load_networks()  # which draws random numbers, but only for the first target
            torch.manual_seed(derive_seed(settings.seed, "weights"))
            learner = LEARNERS[settings.method](materials, settings, target)
            self.optimisation = Optimisation(learner, materials.pool, settings, recipe)
        steps = self.optimisation.steps if self.optimisation else settings.steps or recipe.steps
        self.settings = settings.model_copy(update={"steps": steps})

    def run(self, out: Path | None) -> AnyPerturbation:
        identity = self._identity(self.settings)
        key, path = self._key(identity), out
        if out and not names_a_file(out, self.settings):
            path = out / default_name(self.settings, key[:6])
        if path and (earlier := _made_before(path, key)):
            self.materials.listener(Message(f"{path} is this very attack, so it is kept."))
            return earlier

        checkpoint = path and path.with_name(f".{path.stem}-{key[:16]}.resume")
        found = replace(self._make(checkpoint, key), name=str(path or "δ"))
        facts = {**identity, "key": key, **self._facts(found)}
        found = replace(found, provenance=found.provenance | facts)
        if path and checkpoint:
            found.save(path)
            checkpoint.unlink(missing_ok=True)
        return found

    def _identity(self, settings: AttackSettings) -> dict[str, Any]:
        materials, model = self.materials, self.materials.model
        identity = {
            "method": settings.method,
            "settings": settings.recorded(),
            "seed": settings.seed,
            "clip_sha256": materials.clip.fingerprint if settings.uses_clip else None,
            "device": materials.device.type,
        }
        if settings.reads_model:
            identity["surrogate_sha256"] = model.file.sha256
            identity["preprocessing"] = model.preprocessing.flags()
            identity["features"] = materials.surrogate.features_name
            identity |= model.spec.feeding.model_dump(
                include={"output", "layout"}, exclude_none=True
            )
        if model.spec.learned is not None and settings.method != "sae":
            identity["learned"] = model.learned().tolist()
        if (guides := materials.given_guides) is not None:
            identity["guides"] = {"source": guides.origin, "sha256": materials.guides_digest}
        return identity

    def _key(self, identity: dict[str, Any]) -> str:
        materials, pool = self.materials, self.materials.pool
        images = pool.digest, pool.images.labels.tolist(), materials.pood.class_names
        return digest(identity, materials.labels, *images)

    def _make(self, checkpoint: Path | None, key: str) -> AnyPerturbation:
        materials, settings, optimisation = self.materials, self.settings, self.optimisation
        if optimisation is None:
            return mifgsm.pack(materials.model, materials.size, settings, self.target)
        if settings.traits.kind != "additive":
            estimate = about(optimisation.estimate_seconds())
            materials.listener(Message(f"Training for {optimisation.steps:,} steps: {estimate}."))
        if optimisation.learner.serves_all_targets:
            key = self._key(self._identity(settings.model_copy(update={"target": ""})))
            shared = cache_folder("generators") / f"{key}.safetensors"
            with in_turn(shared):
                optimisation.run(shared, key, materials.listener)
        else:
            optimisation.run(checkpoint, key, materials.listener)

        history = optimisation.history.cpu().numpy()
        # The colour penalty has a gradient whatever the networks do.
        pulls = history[:, [term != "colour" for term in optimisation.learner.weights], 1]
        if not (np.isfinite(pulls).all() and pulls.any()):
            raise InputError(
                f"{materials.model.path} gave zero or NaN gradients, so there is no perturbation. "
                "Check its preprocessing with saecli inspect."
            )
        product = optimisation.learner.product()
        facts: dict[str, Any] = {"history": curves(optimisation.learner.weights, history)}
        if isinstance(product, torch.Tensor):
            return Perturbation(product.cpu().numpy(), settings.target, settings.eps, facts)
        graph, kind = export_generator(product, materials.probe), settings.traits.kind
        return PerImageAttack(
            graph, materials.size, settings.target, settings.eps, facts | {"kind": kind}
        )

    def _facts(self, found: AnyPerturbation) -> dict[str, Any]:
        materials, settings, pool = self.materials, self.settings, self.materials.pool
        success = None
        if settings.reads_model:
            success = pood_success(materials, found, settings, self.target)
        return {
            "clip": settings.clip if settings.uses_clip else NO_CLIP,
            "clip_zero_shot": materials.clip_zero_shot,
            "pood": {
                "source": materials.pood.origin,
                "images": len(pool),
                "kept": len(self.optimisation.kept) if self.optimisation else 0,
                "dropped_classes": materials.dropped_classes,
            },
            "pood_success": success,
            "seconds": round(time.monotonic() - self.started, 1),
        }


def _made_before(path: Path, key: str) -> AnyPerturbation | None:
    with suppress(InputError):  # missing or damaged, so it is made again
        if (earlier := load_perturbation(path)).provenance.get("key") == key:
            return earlier
    return None
