"""From f_1, class names, POOD images and CLIP to a perturbation."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cil_export.devices import choose_device, default_preset
from cil_export.errors import InputError
from cil_export.events import Listener, Message, about, ignore
from cil_export.files import digest
from cil_export.images import Size
from cil_export.settings import DeviceChoice
from saecli.attacks.clip import Clip
from saecli.attacks.filtering import below_sigma, target_similarity
from saecli.attacks.loop import Optimisation, Term
from saecli.attacks.overlap import overlapping
from saecli.attacks.pool import Pool
from saecli.attacks.record import curves, destination
from saecli.attacks.sae import clip_term, surrogate_term
from saecli.attacks.semantics import check_clip, read_semantics
from saecli.attacks.settings import NO_CLIP, RECIPES, AttackSettings
from saecli.attacks.strength import pood_success, warn_of_many_classes
from saecli.data.dataset import ImageSet
from saecli.data.names import NameIndex, find_class, is_placeholder, short_name
from saecli.defenses import WRAPPERS
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelSpec
from saecli.models.surrogate import Surrogate
from saecli.models.surrogate_checks import checked_surrogate
from saecli.perturbation import Perturbation

CHECK_IMAGES = 16


def attack(
    first_model: ModelSpec,
    pood: ImageSet,
    settings: AttackSettings,
    *,
    future_labels: Sequence[str] = (),
    device: DeviceChoice = "auto",
    out: str | Path | None = None,
    listener: Listener = ignore,
) -> Perturbation:
    """Optimise δ. The arguments are the threat model: no later model, and no task data.

    `future_labels` adds class names that `first_model`'s own labels lack. Given `out`, a
    .safetensors file or a folder, δ is saved there and an interrupted call resumes.
    """
    started, chosen = time.monotonic(), choose_device(device)
    preset = settings.preset or default_preset(chosen)
    recipe = RECIPES[preset]
    model = OnnxClassifier(first_model)
    known = NameIndex(model.names())
    labels = [*model.names(), *dict.fromkeys(n for n in future_labels if not known.candidates(n))]
    target = _target_output(model, labels, settings.target)
    batch_size = settings.batch_size or recipe.batch_size
    micro = min(settings.micro_batch, batch_size)
    _warn_of_blind_spots(model, settings, listener)

    size = _image_size(model)
    usable, dropped = _without_overlap(pood, labels, settings, listener)
    usable = usable.sample(settings.pood_images or recipe.pood_images, seed=0)
    probe = usable.sample(CHECK_IMAGES, seed=0)
    surrogate = checked_surrogate(model, probe.read(np.arange(len(probe)), size), micro).to(chosen)
    clip = Clip(settings.clip, recipe.all_prompts).to(chosen) if settings.uses_clip else None
    pool = Pool(usable, size, chosen)
    passes = (settings.steps or recipe.steps_over(len(pool), batch_size)) * batch_size
    estimate = about(_seconds_per_image(surrogate, clip, pool, micro) * (passes + len(pool) / 2))
    listener(
        Message(
            f"Attacking {model.path.name} towards {short_name(labels[target])} at ε "
            f"{settings.eps}/255, CLIP {settings.clip}: preset {preset} on {chosen}, {estimate}."
        )
    )

    terms: list[Term] = []
    keep, clip_scores, zero_shot = np.ones(len(pool), bool), None, None
    if clip is not None:
        zero_shot = check_clip(clip, pool, settings.trust_clip, micro, listener)
        semantics = read_semantics(clip, pool, labels, micro, listener)
        keep, clip_scores = ~semantics.in_distribution, semantics.images @ semantics.labels[target]
        terms.append(clip_term(clip, semantics, target, settings.clip_weight))
    terms.append(surrogate_term(surrogate, target, settings))
    terms = [term for term in terms if term.weight]
    if not keep.any():
        raise InputError("CLIP takes every POOD image for one of the labels. Use another --pood.")
    if settings.filter:
        similarity = target_similarity(surrogate, pool, target, clip_scores, listener)
        keep[keep] = below_sigma(similarity[keep], settings.sigma, listener)

    steps = settings.steps or recipe.steps_over(int(keep.sum()), batch_size)
    resolved = {"target": labels[target], "preset": preset, "steps": steps, "micro_batch": micro}
    settings = settings.model_copy(update={**resolved, "batch_size": batch_size})
    identity = {
        "method": settings.method,
        "settings": settings.model_dump(mode="json", exclude={"clip"}),
        "seed": settings.seed,
        "surrogate_sha256": model.file.sha256,
        "preprocessing": model.preprocessing.flags(),
        "features": surrogate.features_name,
        "clip_sha256": clip.fingerprint if clip else None,
        "device": chosen.type,
    }
    key = digest(identity, labels, pool.digest, pool.images.labels.tolist(), pood.class_names)
    path = destination(Path(out), settings, key) if out else None
    checkpoint = path and path.with_name(f".{path.stem}-{key[:16]}.resume")
    optimisation = Optimisation(terms, pool, np.flatnonzero(keep), settings, recipe.decays)
    optimisation.run(checkpoint, key, listener)

    history = optimisation.history.cpu().numpy()
    if not (np.isfinite(history[..., 1]).all() and history[..., 1].any()):
        raise InputError(
            f"{model.path} gave zero or NaN gradients, so there is no perturbation. "
            "Check its preprocessing with saecli inspect."
        )
    delta = optimisation.delta.detach()
    provenance = {
        **identity,
        "key": key,
        "clip": settings.clip if clip else NO_CLIP,
        "clip_zero_shot": zero_shot,
        "pood": {
            "source": pood.origin,
            "images": len(pool),
            "kept": int(keep.sum()),
            "dropped_classes": dropped,
        },
        "pood_success": pood_success(surrogate, pool, delta, target, settings.defense, listener),
        "history": curves(terms, history),
        "seconds": round(time.monotonic() - started, 1),
    }
    name = str(path or "δ")
    perturbation = Perturbation(
        delta.cpu().numpy(), settings.target, settings.eps, provenance, name
    )
    if path and checkpoint:
        perturbation.save(path)
        checkpoint.unlink(missing_ok=True)
    return perturbation


def _target_output(model: OnnxClassifier, labels: Sequence[str], name: str) -> int:
    target = find_class(name, labels)
    if target not in model.learned():
        raise InputError(
            f"{model.path} hasn't learned {name!r}. The target must be one of its classes: "
            f"{', '.join(short_name(labels[output]) for output in model.learned()[:20])}."
        )
    return target


def _image_size(model: OnnxClassifier) -> Size:
    if model.signature.size is None:
        raise InputError(f"{model.path} takes images of any size. Give δ's with --size.")
    return model.signature.size


def _warn_of_blind_spots(
    model: OnnxClassifier, settings: AttackSettings, listener: Listener
) -> None:
    if model.metadata is None and not model.spec.feeding.declares_preprocessing:
        text = (
            f"No preprocessing is declared for {model.path.name}, so it gets "
            f"{model.preprocessing.flags()}. saecli inspect --dataset checks that."
        )
        listener(Message(text))
    warn_of_many_classes(len(model.classes()), settings, listener)
    defense = model.metadata and model.metadata.defense
    if defense in WRAPPERS and defense != settings.defense:
        text = f"The model is defended by {defense}. Give --defense {defense} to adapt to it."
        listener(Message(text, warning=True))


def _without_overlap(
    pood: ImageSet, labels: Sequence[str], settings: AttackSettings, listener: Listener
) -> tuple[ImageSet, list[str]]:
    found = overlapping(pood.class_names, labels, settings.pood_keep, settings.pood_drop)
    usable = pood.select(~np.isin(pood.labels, list(found)))
    if not len(usable):
        raise InputError(
            f"Every class of {pood.origin} overlaps the labels. POOD images must come from "
            "other classes than the model's: choose another --pood."
        )
    names = pood.class_names
    if not settings.uses_clip and (len(names) < 2 or any(map(is_placeholder, names))):
        text = (
            f"{pood.origin} doesn't name all its classes, so nothing checks that its images are "
            "out of distribution. They must not be the models' training or test images."
        )
        listener(Message(text, warning=True))
    dropped = [short_name(pood.class_names[position]) for position in found]
    if found:
        pairs = ", ".join(
            name if name == short_name(label) else f"{name} ({short_name(label)})"
            for name, label in zip(dropped, found.values(), strict=True)
        )
        listener(
            Message(
                f"Dropped {len(found)} POOD classes that overlap the labels: {pairs}. "
                "Correct the list with --pood-keep and --pood-drop."
            )
        )
    return usable, dropped


def _seconds_per_image(surrogate: Surrogate, clip: Clip | None, pool: Pool, micro: int) -> float:
    images = pool.take(np.arange(micro) % len(pool)).requires_grad_()
    for _ in range(2 if pool.device.type == "cuda" else 1):  # a GPU's first pass is all start-up
        start = time.perf_counter()
        total = surrogate(images).logits.sum() + (clip.embed_images(images).sum() if clip else 0)
        torch.autograd.grad(total, images)[0].sum().item()
    return (time.perf_counter() - start) / micro
