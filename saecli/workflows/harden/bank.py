"""The perturbations that hardening trains on."""

import math
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from saecli.attacks.targets import learned_classes
from saecli.encoders.specs import NO_CLIP
from saecli.perturbations.universal import Perturbation
from saecli.workflows.audit.campaign import Variant
from saecli.workflows.harden.job import Job


def make_bank(job: Job) -> Iterator[Perturbation]:
    """Half is made against f_1, and half against the release before the newest."""
    attackers = [job.first, *map(job.attacker, job.models[1:-1][-1:])]
    attackers = [own for own in attackers if own.size == job.first.size]
    share = math.ceil(job.effort.bank / len(attackers))
    variants = []
    for attacker in attackers:
        attacker.scored = job.scored
        names = [
            own for own in learned_classes(attacker.classifier.spec) if own not in job.withheld
        ]
        order = np.random.RandomState(job.attack.seed).permutation(len(names))
        for number, place in enumerate(islice(cycle(order), share)):
            variant = Variant(attacker, job.attack).with_(
                steps=job.effort.bank_steps,
                seed=(job.attack.seed + 1 + number) % 2**32,
                augment=number % 3 > 0,
                colour_weight=float(number % 2),
            )
            # A costly encoder would take most of the time, so it makes only some.
            plain = variant.with_(clip=NO_CLIP, clip_size=None)
            variants.append((plain if number % 4 else variant, names[place]))
    for variant, target in variants[: job.effort.bank]:
        found = variant.make(target, job.work / "bank")
        assert isinstance(found, Perturbation)
        job.banked.add(target)
        yield found
