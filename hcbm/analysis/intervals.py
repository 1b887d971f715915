"""Confidence intervals of means, of shares, and of scores on images that come in groups."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, gammaincinv, stdtrit

TAIL = 0.025
UNSEEN = 0.5  # of a group, which is added at the far end for each limit of an interval


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def t_interval(values: Iterable[float], level: float = 0.95) -> Interval:
    """The mean, and its confidence interval. One value gives no interval."""
    sample = np.fromiter(values, float)
    if len(sample) < 2:
        return Interval(float(sample[0]) if len(sample) else math.nan, math.nan, math.nan)
    error = sample.std(ddof=1) / math.sqrt(len(sample))
    mean, half = float(sample.mean()), float(stdtrit(len(sample) - 1, (1 + level) / 2) * error)
    return Interval(mean, mean - half, mean + half)


def share_interval(hits: float, count: int, level: float = 0.95) -> Interval:
    """A proportion, with Clopper and Pearson's exact interval."""
    tail = (1 - level) / 2
    low = betaincinv(hits, count - hits + 1, tail) if hits else 0
    high = betaincinv(hits + 1, count - hits, 1 - tail) if hits < count else 1
    return Interval(hits / count if count else math.nan, float(low), float(high))


def recall_interval(recalls: ArrayLike, counts: Sequence[int]) -> Interval:
    """The mean of seeds x classes of recalls, allowing for the test images and for the seeds.

    Each class's exact interval and Student's t over the seeds are added in squares.
    """
    table = np.asarray(recalls, float)
    exact = [share_interval(r * n, n) for r, n in zip(table.mean(axis=0), counts, strict=True)]
    mean, low, _ = t_interval(table.mean(axis=1))
    seeds = 0 if math.isnan(low) else mean - low
    below = math.hypot(seeds, *((each.mean - each.low) / len(exact) for each in exact))
    above = math.hypot(seeds, *((each.high - each.mean) / len(exact) for each in exact))
    return Interval(mean, max(mean - below, 0), min(mean + above, 1))


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, with its jackknife: what it would be without each group of images in turn.

    That alone gives no width at 100%, and too little with a rare class. So each limit also allows
    for part of a group that was not seen, as Fay and Feuer's interval for weighted counts does.
    """

    value: float
    pulls: NDArray[np.float64]  # by how much each group raises the score
    grain: float  # about how far one more group could move it
    count: int  # of the images that it rests on
    kind: str = "share"  # between 0 and 1; or "rmse", or "difference"

    def interval(self) -> Interval:
        """Its 95% interval."""
        if math.isnan(self.value) or not np.isfinite(self.pulls).all():  # as with only one group
            whole = (0, 1) if self.kind == "share" and self.count else (math.nan, math.nan)
            return Interval(self.value, *whole)
        variance = float(np.square(self.pulls).sum())
        if self.kind == "share":
            low = _lower_limit(self.value, variance, self.grain)
            return Interval(self.value, low, 1 - _lower_limit(1 - self.value, variance, self.grain))
        if self.kind == "rmse":
            return _root_interval(self.value, variance, self.grain)
        quantile = stdtrit(len(self.pulls) - 1, 1 - TAIL)
        half = float(quantile * math.sqrt(variance + self.grain**2))
        return Interval(self.value, self.value - half, self.value + half)

    def __sub__(self, other: Self) -> Self:
        """The difference in pairs, of two scores on the same images."""
        value, pulls = self.value - other.value, self.pulls - other.pulls
        grain = 0 if self.kind == "rmse" else max(self.grain, other.grain)
        return replace(self, value=value, pulls=pulls, grain=grain, kind="difference")


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of one score over several models, on the same images."""
    value = float(np.mean([each.value for each in estimates]))
    return replace(estimates[0], value=value, pulls=np.mean([e.pulls for e in estimates], axis=0))


def over_seeds(estimates: Sequence[Estimate]) -> Interval:
    """The mean of one score over runs with different seeds, allowing for seeds and images."""
    return widened(average(estimates), t_interval(each.value for each in estimates))


def widened(estimate: Estimate, seeds: Interval) -> Interval:
    """The interval over seeds and that over images, added in squares."""
    images, half = estimate.interval(), np.nan_to_num(seeds.high - seeds.mean)
    low = seeds.mean - math.hypot(half, images.mean - images.low)
    high = seeds.mean + math.hypot(half, images.high - images.mean)
    least = -math.inf if estimate.kind == "difference" else 0
    most = 1 if estimate.kind == "share" else math.inf
    return Interval(seeds.mean, max(low, least), min(high, most))


def _lower_limit(share: float, variance: float, grain: float) -> float:
    """From the beta distribution that the share would have after some more misses."""
    if share <= 0:
        return 0.0
    mean = share / (1 + UNSEEN * grain)
    variance = (variance + UNSEEN * (grain * mean) ** 2) / (1 + UNSEEN * grain) ** 2
    size = max(mean * (1 - mean) / variance - 1, 1)
    return float(betaincinv(mean * size, (1 - mean) * size, TAIL))


def _root_interval(root: float, variance: float, grain: float) -> Interval:
    """From gamma distributions for the mean square. Its upper limit allows for one large error."""
    if variance == 0:
        return Interval(root, root, root)

    def limit(more: float, tail: float) -> float:
        mean, spread = (root + more) ** 2, 4 * root**2 * (variance + more**2)
        return math.sqrt(gammaincinv(mean**2 / spread, tail) * spread / mean)

    return Interval(root, limit(0, TAIL), limit(grain, 1 - TAIL))
