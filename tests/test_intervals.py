import numpy as np
import pytest
from scipy.stats import binomtest

from saecli.common.intervals import mean_rate_interval, paired_difference, wilson


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (0, 50), (3, 10), (50, 50), (9512, 9900)])
def test_wilson_is_scipys(hits, count):
    assert wilson(hits, count) == pytest.approx(
        binomtest(hits, count).proportion_ci(method="wilson")
    )


def test_the_sasr_interval_counts_images_not_models():
    hits = np.arange(200)[None] < 60
    one = mean_rate_interval(hits, np.ones_like(hits))
    copies = np.repeat(hits, 10, 0)
    assert mean_rate_interval(copies, np.ones_like(copies)) == pytest.approx(one)
    assert one == pytest.approx(wilson(60, 200), abs=0.001)


def test_the_sasr_interval_stays_open_at_zero_hits():
    low, high = mean_rate_interval(np.zeros((10, 100), bool), np.ones((10, 100), bool))
    assert low == 0 and high >= wilson(0, 100)[1]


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
