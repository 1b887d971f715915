import math

import numpy as np
import pytest
from scipy import stats

from hcbm.analysis.intervals import recall_interval, share_interval, t_interval


def test_t_interval_by_hand():
    half = 4.302653 / math.sqrt(3)
    assert t_interval([1, 2, 3]) == pytest.approx((2, 2 - half, 2 + half))
    assert t_interval([5]) == pytest.approx((5, math.nan, math.nan), nan_ok=True)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_share_interval_is_exact(hits):
    expected = stats.binomtest(hits, 20).proportion_ci()
    assert share_interval(hits, 20) == pytest.approx((hits / 20, *expected))


def test_a_recalls_interval_allows_for_both_the_test_set_and_the_seeds():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):  # three seeds are scored on one test set of 30 and 300 images
        ease = [rng.random(count) for count in (30, 300)]
        skill = np.array([0.6, 0.9]) + rng.normal(0, 0.02, (3, 1))
        recalls = [[(e < s).mean() for e, s in zip(ease, row, strict=True)] for row in skill]
        _, low, high = recall_interval(recalls, [30, 300])
        _, seeds_low, seeds_high = t_interval(np.mean(recalls, axis=1))
        covered.append([low < 0.75 < high, seeds_low < 0.75 < seeds_high])
    both, seeds_only = np.mean(covered, axis=0)
    assert seeds_only < 0.8 < 0.95 <= both < 1
