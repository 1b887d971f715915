"""Confidence intervals of means, of shares, and of scores on images that come in groups."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv, stdtrit

TAILS = (0.025, 0.975)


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


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, with its jackknife: what it would be without each group of images in turn.

    That alone gives no width at 100%, and too little with a rare class. So an interval also allows
    for a group or two that were not seen.
    """

    value: float
    pulls: NDArray[np.float64]  # by how much each group raises the score
    grain: float  # about how far one more group could move it
    count: int  # of the images that it rests on
    kind: str = "share"  # between 0 and 1; or "rmse", or "difference"

    @property
    def variance(self) -> float:
        return float(np.square(self.pulls).sum())

    def interval(self) -> Interval:
        """Its 95% interval. One group gives none."""
        if math.isnan(self.value) or not np.isfinite(self.pulls).all() or len(self.pulls) < 2:
            unknown = self.kind != "share" or math.isnan(self.value)
            return Interval(self.value, *((math.nan, math.nan) if unknown else (0, 1)))
        limits = {"share": _of_share, "rmse": _of_root, "difference": _of_difference}[self.kind]
        return Interval(self.value, *map(float, limits(self)))

    def __sub__(self, other: Self) -> Self:
        """The difference in pairs, of two scores on the same images."""
        value, pulls = self.value - other.value, self.pulls - other.pulls
        grain = 0 if self.kind == "rmse" else max(self.grain, other.grain)
        return replace(self, value=value, pulls=pulls, grain=grain, kind="difference")


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of one score over several models, on the same images."""
    value = float(np.mean([each.value for each in estimates]))
    return replace(estimates[0], value=value, pulls=np.mean([e.pulls for e in estimates], axis=0))


def across_folds(estimate: Estimate, chance: float) -> Estimate:
    """A cross-validated score, with twice its variance if it could then be that of a guess.

    Where there is nothing to learn, a pair of images that are alike by luck counts twice: each
    helps the model that is tested on the other.
    """
    doubled = replace(estimate, pulls=math.sqrt(2) * estimate.pulls)
    _, low, high = doubled.interval()
    return doubled if low <= chance <= high else estimate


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


def _of_share(share: Estimate) -> tuple[float, float]:
    """As Jeffreys's: the beta distribution after half a group of hits and half one of misses."""
    mean = (share.value + share.grain / 2) / (1 + share.grain)
    variance = (share.variance + share.grain**2 / 2) / (1 + share.grain) ** 2
    size = max(mean * (1 - mean) / variance - 1, 1)
    low, high = betaincinv(mean * size, (1 - mean) * size, TAILS)
    return min(float(low), share.value), max(float(high), share.value)


def _of_root(root: Estimate) -> tuple[float, float]:
    """From gamma distributions for the mean square. The upper allows for one more large error."""
    if root.variance == 0:
        return root.value, root.value
    more = np.array([0, root.grain])
    mean, variance = (root.value + more) ** 2, 4 * root.value**2 * (root.variance + more**2)
    low, high = np.sqrt(gammaincinv(mean**2 / variance, TAILS) * variance / mean)
    return low, high


def _of_difference(gap: Estimate) -> tuple[float, float]:
    """As Bonett and Price's: with two more groups on which the sides differ.

    They differ by as much as the others do; or, the fewer of those there are, by a whole grain.
    """
    usual = np.sum(gap.pulls**4) / (gap.variance or 1)
    least = gap.grain**2 / (gap.grain + np.abs(gap.pulls).sum() or 1)
    variance = gap.variance + 2 * max(usual, least**2)
    half = float(stdtrit(len(gap.pulls) - 1, TAILS[1])) * math.sqrt(variance)
    return gap.value - half, gap.value + half
