"""Confidence intervals of means and of shares."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit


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
