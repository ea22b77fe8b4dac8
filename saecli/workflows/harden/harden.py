"""Fine-tuning the newest release to ignore perturbations that were made against earlier ones."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress, about, ignore
from cil_export.common.files import digest, write_atomically
from cil_export.common.settings import DeviceChoice
from saecli.attacks.declaration import Recipe
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet, image_hashes, interleave
from saecli.data.names import listing
from saecli.encoders.specs import NO_CLIP
from saecli.models.spec import ModelSpec
from saecli.models.weights import with_new_weights
from saecli.workflows.audit.campaign import Variant
from saecli.workflows.audit.clock import Clock
from saecli.workflows.harden.bank import make_bank
from saecli.workflows.harden.job import TRIALS, Job
from saecli.workflows.harden.learner import Hardening
from saecli.workflows.harden.outcome import Hardened
from saecli.workflows.harden.trials import fresh_attacks, judge

SCORED_IMAGES = 2000
# Raise this whenever a change to the code alters what hardening learns.
_RECIPE = 2


def harden(
    models: Sequence[ModelSpec],
    train: ImageSet,
    test: ImageSet,
    pood: ImageSet,
    attack: AttackSettings,
    out: Path,
    *,
    steps: int | None = None,
    limit: int | None = None,
    trust_order: bool = False,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Hardened:
    """The work is kept in a folder beside `out`, so that a repeated call resumes."""
    job = Job(
        models, test, pood, attack, out, limit or SCORED_IMAGES, device, Clock(None, listener)
    )
    job.effort = job.effort._replace(steps=steps or job.effort.steps)
    job.check(trust_order)
    _train(job, train)
    found = judge(job)
    if found.shortcomings and out.exists():  # that may be an earlier, good one
        return found
    write_atomically(out, found.path.read_bytes())
    return replace(found, path=out)


def _train(job: Job, images: ImageSet) -> None:
    effort, last, size = job.effort, job.lineup.outputs[-1], job.first.size
    images = images.select(last.truth(images) >= 0)
    order = interleave(images.labels, 0)
    rarest = order[np.unique(images.labels[order], return_index=True)[1]]  # one of each class
    images = images.select(np.union1d(order[: effort.images], rarest)).fitted_by(last.geometry)
    images = images.select(
        np.array([own not in job.scored for own in image_hashes(images, size)], bool)
    )
    if not len(images):
        raise InputError(f"{images.origin} has no training images beside its test images.")
    if len(absent := np.setdiff1d(last.learned, last.truth(images))):
        raise InputError(
            f"{images.origin} has no training images of "
            f"{listing([last.classes[output] for output in absent])}, and hardening would "
            "make the model forget them. Add some of every class."
        )
    pool, bank = Pool(images, size, job.first.device), np.zeros((effort.bank, 3, *size), "f")
    public = job.first.pool(job.attack)
    learner = Hardening(
        job.newest, job.weights, pool, public, last.truth(images), bank, job.attack.eps
    )
    recipe = Recipe(effort.batch_size, effort.rate, effort.steps, decays=True)
    loop = Optimisation(learner, pool, job.attack, recipe)
    _announce(job, loop, len(images))
    for place, found in enumerate(make_bank(job)):
        bank[place] = found.delta
        learner.bank[place] = learner.bank.new_tensor(found.delta)
        job.listener(Progress("Making the bank", place + 1, effort.bank))
    inputs = (
        job.newest.file.sha256,
        job.newest.io.model_dump(),
        pool.digest,
        public.digest,
        last.truth(images).tolist(),
    )
    key = digest(
        _RECIPE, inputs, hashlib.sha256(bank.data).hexdigest(), effort, job.attack.recorded()
    )
    loop.run(job.work / "training.safetensors", key, job.listener)
    tuned = {name: own.detach().cpu().numpy() for name, own in learner.tuned().items()}
    write_atomically(job.candidate, with_new_weights(job.newest, tuned).SerializeToString())


def _announce(job: Job, loop: Optimisation, images: int) -> None:
    effort, plain = (
        job.effort,
        Variant(job.first, job.attack).with_(clip=NO_CLIP, clip_size=None),
    )
    seconds = plain.with_(steps=effort.bank * effort.bank_steps + 2 * TRIALS * 100).seconds
    seconds += TRIALS * sum(variant.seconds for variant in fresh_attacks(job))
    job.listener(
        Message(
            f"Hardening {job.newest.path.name} on {images:,} images, with a bank of "
            f"{effort.bank} perturbations at ε {job.attack.eps}/255: preset "
            f"{job.first.preset(job.attack)} on {job.first.device}, "
            f"{about(seconds + loop.estimate_seconds())}."
        )
    )
