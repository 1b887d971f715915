import math
from functools import partial

import numpy as np
import pytest
from scipy import stats

from hcbm.analysis.intervals import Interval, share_difference, t_interval
from hcbm.analysis.verdicts import FAILS, HOLDS, OPEN, UNTESTED, Claim, Effect, adjusted_level


def fixed(low, high, **region):
    return Effect("", lambda _: Interval((low + high) / 2, low, high), "", **region)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (-0.5, 0.5, HOLDS),
        (0.5, 1.5, OPEN),
        (-3, 3, OPEN),
        (1.5, 2, FAILS),
        (-3, -2, FAILS),
        (math.nan, math.nan, OPEN),
    ],
)
def test_an_effect_is_settled_only_by_its_whole_interval(low, high, verdict):
    assert fixed(low, high, above=-1, below=1).verdict(0.95) == verdict


def test_a_claim_is_as_good_as_its_worst_effect():
    holds, unsure, fails = (fixed(*ends, above=0) for ends in [(1, 2), (-1, 1), (-2, -1)])
    cases = [[holds, holds], [holds, unsure], [holds, unsure, fails], []]
    assert [Claim("", "", "", c).verdict(0.95) for c in cases] == [HOLDS, OPEN, FAILS, UNTESTED]


@pytest.mark.parametrize("seed", range(10))
def test_the_adjusted_intervals_settle_what_benjamini_and_hochberg_reject(seed):
    rng = np.random.default_rng(seed)
    samples = rng.normal(rng.choice([0, 0.3 * seed], (20, 1)), size=(20, 5))
    effects = [Effect("", partial(t_interval, sample), "", above=0) for sample in samples]
    level = adjusted_level(effects)
    rejected = stats.false_discovery_control(stats.ttest_1samp(samples, 0, axis=1).pvalue) <= 0.05
    assert [effect.verdict(level) != OPEN for effect in effects] == rejected.tolist()


def test_the_interval_of_a_difference_of_shares_covers_it():
    rng = np.random.default_rng(0)
    counts = rng.binomial(32, [0.5, 0.2], (400, 2))
    intervals = np.array([share_difference((a, 32), (b, 32)) for a, b in counts])
    assert 0.95 <= np.mean((intervals[:, 1] < 0.3) & (intervals[:, 2] > 0.3)) < 0.995
