import math

import pytest
from scipy import stats

from hcbm.analysis.intervals import share_interval, t_interval


def test_t_interval_by_hand():
    half = 4.302653 / math.sqrt(3)
    assert t_interval([1, 2, 3]) == pytest.approx((2, 2 - half, 2 + half))
    assert t_interval([5]) == pytest.approx((5, math.nan, math.nan), nan_ok=True)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_share_interval_is_exact(hits):
    expected = stats.binomtest(hits, 20).proportion_ci()
    assert share_interval(hits, 20) == pytest.approx((hits / 20, *expected))
