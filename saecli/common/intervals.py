"""95% intervals. The image is the unit; the attack's own randomness is not in them."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]

Z = NormalDist().inv_cdf(0.975)


def z_for(miss: float) -> float:
    """For an interval that misses the truth this often."""
    return NormalDist().inv_cdf(1 - miss / 2)


def rate_interval(hits: int, count: int, z: float = Z) -> Interval:
    """Clopper and Pearson's. Approximate ones miss far too often when a limit is near 0 or 1."""
    tail = NormalDist().cdf(-z)
    return _lowest_rate(hits, count, tail), 1 - _lowest_rate(count - hits, count, tail)


@lru_cache(maxsize=2**14)
def _lowest_rate(hits: int, count: int, tail: float) -> float:
    """At which this many hits, or more, have the chance `tail`."""
    if not hits:
        return 0.0
    # Beyond ten standard deviations, the terms add nothing.
    more = np.arange(hits, min(count, hits + 10 * math.isqrt(hits) + 30) + 1)
    first = math.lgamma(count + 1) - math.lgamma(hits + 1) - math.lgamma(count - hits + 1)
    ways = first + np.append(0, np.log((count - more[:-1]) / more[1:]).cumsum())
    low, high = 0.0, hits / count
    for _ in range(40):
        rate = (low + high) / 2
        chance = np.exp(ways + more * math.log(rate) + (count - more) * math.log1p(-rate)).sum()
        low, high = (rate, high) if chance < tail else (low, rate)
    return low


def mean_rate_interval(hits: np.ndarray, counted: np.ndarray, z: float = Z) -> Interval:
    """For the mean over models of their hit rates. Both arguments are boolean [models, images].

    Models tend to fall for the same images, so the variance is taken over images. As in Agresti
    and Coull's interval, z²/2 images that fool every model and z²/2 that fool none are added,
    which keeps the variance above zero. The interval is the exact one for as many independent
    images as would have that variance (Korn and Graubard, 1998).
    """
    extra = z**2 / 2
    totals, counts = (hits & counted).sum(1), counted.sum(1)
    sizes = counts + 2 * extra
    rates = (totals + extra) / sizes
    influence = np.zeros(hits.shape[1])
    for row, mask, rate, size in zip(hits, counted, rates, sizes, strict=True):
        influence += mask * (row - rate) / size / len(hits)
    added = np.mean((1 - rates) / sizes) ** 2 + np.mean(rates / sizes) ** 2
    variance, centre = (influence**2).sum() + extra * added, rates.mean()
    effective = max(1, round(centre * (1 - centre) / variance - 2 * extra))
    observed = round(effective * float(np.mean(totals / counts)), 6)
    low = rate_interval(math.floor(observed), effective, z)[0]
    return low, rate_interval(math.ceil(observed), effective, z)[1]


def paired_difference(first: np.ndarray, second: np.ndarray, z: float = Z) -> Interval:
    """For mean(first) − mean(second) on the same images (Bonett and Price's adjusted Wald)."""
    count = len(first) + 2
    gained, lost = ((first & ~second).sum() + 1) / count, ((second & ~first).sum() + 1) / count
    half = z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return max(-1.0, float(gained - lost - half)), min(1.0, float(gained - lost + half))


def unpaired_difference(first: np.ndarray, second: np.ndarray, z: float) -> tuple[float, Interval]:
    """mean(first) − mean(second), with Newcombe's interval from the two rates' own."""
    (low, high), (other_low, other_high) = (
        np.array(rate_interval(int(own.sum()), len(own), z)) - own.mean() for own in (first, second)
    )
    difference = float(first.mean() - second.mean())
    return difference, (
        difference - math.hypot(low, other_high),
        difference + math.hypot(high, other_low),
    )


def paired_loss(before: np.ndarray, after: np.ndarray) -> Interval:
    """As `paired_difference`, which promises too much if hardly any image was gained."""
    low, high = paired_difference(before, after)
    most_lost = rate_interval(int((before & ~after).sum()), len(before))[1]
    return low, max(high, most_lost - float((after & ~before).mean()))


def chance_agreement(truth: np.ndarray, answers: np.ndarray) -> float:
    """The accuracy that these answers would have if they were dealt out at random."""
    classes = max(truth.max(), answers.max()) + 1
    shares = (np.bincount(values, minlength=classes) / len(values) for values in (truth, answers))
    return float(np.dot(*shares))


def near_chance(lowest_accuracy: float, chance: float, classes: int) -> bool:
    """Not clearly twice chance; or, with few classes, 30% of the way from chance to perfect."""
    chance = max(chance, 1 / classes)
    return lowest_accuracy <= chance + min(chance, 0.3 * (1 - chance))


def guessing(truth: np.ndarray, answers: np.ndarray, classes: int) -> bool:
    lowest = rate_interval(int((answers == truth).sum()), len(truth))[0]
    return near_chance(lowest, chance_agreement(truth, answers), classes)
