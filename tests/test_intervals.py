import numpy as np
import pytest
from scipy.stats import binom, binomtest

from saecli.common.intervals import (
    Z,
    mean_rate_interval,
    paired_difference,
    rate_interval,
    unpaired_difference,
)


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (0, 50), (3, 10), (50, 50), (9512, 9900)])
def test_a_rates_interval_is_scipys_exact_one(hits, count):
    assert rate_interval(hits, count) == pytest.approx(
        binomtest(hits, count).proportion_ci(), abs=1e-9
    )


@pytest.mark.parametrize("count", [20, 100, 256])
@pytest.mark.parametrize("limit", [0.01, 0.05, 0.3, 0.99])
def test_a_rate_at_the_limit_gets_either_verdict_at_most_one_time_in_forty(count, limit):
    chances, hits = binom.pmf(np.arange(count + 1), count, limit), np.arange(count)[None]
    of_one = [rate_interval(number, count) for number in range(count + 1)]
    of_mean = [mean_rate_interval(hits < number, hits >= 0) for number in range(count + 1)]
    for low, high in np.transpose(of_one), np.transpose(of_mean):
        assert max(chances[low > limit].sum(), chances[high <= limit].sum()) <= 0.025


def test_the_sasr_interval_counts_images_not_models():
    hits = np.arange(200)[None] < 60
    one = mean_rate_interval(hits, np.ones_like(hits))
    copies = np.repeat(hits, 10, 0)
    assert mean_rate_interval(copies, np.ones_like(copies)) == pytest.approx(one)
    assert one == pytest.approx(rate_interval(60, 200), abs=0.001)


def test_the_sasr_interval_stays_open_at_zero_hits():
    low, high = mean_rate_interval(np.zeros((10, 100), bool), np.ones((10, 100), bool))
    assert low == 0 and high >= rate_interval(0, 100)[1]


@pytest.mark.parametrize("rates", [(0.9, 0.6, 0.2), (0.03, 0.01, 0.0)])
def test_intervals_cover_the_truth(rates):
    rng, rates = np.random.RandomState(0), np.array(rates)
    covered = np.zeros(2)
    for _ in range(1000):
        hits = rng.uniform(size=150) < rates[:, None]  # the models fall for the same images
        low, high = mean_rate_interval(hits, np.ones_like(hits))
        covered[0] += low <= rates.mean() <= high
        low, high = paired_difference(hits[0], hits[1])
        covered[1] += low <= rates[0] - rates[1] <= high
    assert covered.min() >= 935


def test_an_unpaired_difference_joins_the_two_exact_intervals():
    first, second = np.arange(70) < 56, np.arange(80) < 48
    one, other = binomtest(56, 70).proportion_ci(), binomtest(48, 80).proportion_ci()
    low = 0.2 - np.hypot(0.8 - one.low, other.high - 0.6)
    high = 0.2 + np.hypot(one.high - 0.8, 0.6 - other.low)
    difference, interval = unpaired_difference(first, second, Z)
    assert (difference, *interval) == pytest.approx((0.2, low, high))
