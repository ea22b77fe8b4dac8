"""Which targets are likeliest to fail, by successive halving over short attacks."""

import time
from collections.abc import Sequence

import numpy as np

from saecli.evaluation.bench import Bench
from saecli.perturbations.per_image import AnyPerturbation
from saecli.workflows.audit.campaign import Campaign

ROUND_STEPS = (12, 40)
SCREENING_IMAGES = 64
SURVIVING_SHARE = 1 / 3


def by_noise(bench: Bench, targets: Sequence[str], eps: int) -> list[str]:
    """Free, since the answers are there already: noise drifts to the classes that are easiest."""
    outputs, answers = bench.lineup.outputs[-1], np.concatenate(bench.clean_and_noisy(-1, eps))
    counts = np.bincount(answers, minlength=len(outputs.classes) + 1)
    return sorted(targets, key=lambda target: -counts[outputs.output_of(target)])


def by_short_attacks(
    campaign: Campaign, targets: list[str], eps: int, seconds: float, rounds: int
) -> tuple[list[str], AnyPerturbation | None]:
    """Likeliest first, and the first one's δ. Each round has its share of `seconds`."""
    lineup, gate, main = campaign.looks[0].lineup, campaign.gate, campaign.variants[0]
    judged = gate.judged(campaign.numbers)
    numbers, count, best = (
        sorted({judged[0], judged[len(judged) // 2], judged[-1]}),
        len(targets),
        None,
    )
    with Bench(lineup, SCREENING_IMAGES) as bench:
        for steps in ROUND_STEPS[:rounds]:
            variant = main.with_(eps=eps, steps=min(steps, main.steps))
            if count < 2 or 2 * variant.seconds > seconds / rounds:
                break
            end, scores, made = time.monotonic() + seconds / rounds, {}, {}
            for target in targets[:count]:
                if time.monotonic() < end:
                    made[target] = variant.make(target, campaign.folder.path / "screening")
                    scores[target] = bench.measure(made[target], numbers).sasr
            targets = [*sorted(scores, key=lambda own: -scores[own]), *targets[len(scores) :]]
            count, best = round(len(scores) * SURVIVING_SHARE), made[targets[0]]
    return targets, best
