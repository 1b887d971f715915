"""Scores of answers against labels, each with what its interval needs. None of this loads torch.

Every argument has a row an image. ``groups`` numbers each image's patient, from 0.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from hcbm.analysis.intervals import Estimate, average

Array = NDArray[Any]


def share(hits: Array, among: Array | bool, groups: Array) -> Estimate:
    """The share of hits among some of the images: an accuracy, a recall or a precision."""
    counted = np.broadcast_to(among, hits.shape)
    sizes = np.bincount(groups, counted)
    value, pulls = _ratio(np.bincount(groups, hits * counted), sizes, sizes.sum())
    return Estimate(value, pulls, _grain(sizes), int(counted.sum()))


def balanced_accuracy(answers: Array, targets: Array, groups: Array) -> Estimate:
    """The mean recall of the classes that have images."""
    right = answers == targets
    return _over_classes([share(right, targets == each, groups) for each in np.unique(targets)])


def screening(flagged: Array, positive: Array, groups: Array) -> dict[str, Estimate]:
    return {
        "sensitivity": share(flagged, positive, groups),
        "specificity": share(~flagged, ~positive, groups),
    }


def auc(
    scores: Array, positive: Array, groups: Array, strata: Array | int = 0, among: Any = True
) -> Estimate:
    """The chance that a positive image scores above a negative one in its own stratum."""
    among, strata = np.broadcast_to(among, scores.shape), np.broadcast_to(strata, scores.shape)
    start = strata.astype(np.int64) * len(scores)  # so that one sort serves every stratum
    places = start + np.unique(scores, return_inverse=True)[1]
    wins, pairs = np.zeros((2, len(scores)))
    for side in (True, False):
        own, rivals = among & (positive == side), np.sort(places[among & (positive != side)])
        first, last = rivals.searchsorted(start[own]), rivals.searchsorted(start[own] + len(scores))
        below = (rivals.searchsorted(places[own]) + rivals.searchsorted(places[own], "right")) / 2
        wins[own], pairs[own] = below - first if side else last - below, last - first
    value, pulls = _ratio(np.bincount(groups, wins), np.bincount(groups, pairs), pairs.sum() / 2)
    grain = max(_grain(np.bincount(groups, pairs * (positive == side))) for side in (True, False))
    # A new image that is badly placed still beats about half of the other side.
    return Estimate(value, pulls, grain / 2, int((pairs > 0).sum()))


def class_auc(logits: Array, targets: Array, groups: Array, folds: Array | int = 0) -> Estimate:
    """Each class against the rest, averaged. Only images of one fold are compared."""
    logs = log_softmax(logits.astype(float), axis=1)
    areas = [auc(logs[:, each], targets == each, groups, folds) for each in np.unique(targets)]
    known = [area for area in areas if area.count] or areas
    if len(known) == 2:  # they are one curve
        return average(known)
    return replace(_over_classes(known), count=len(targets))


def rmse(errors: Array, groups: Array) -> Estimate:
    """The root of the mean squared error. Errors that are NaN do not count."""
    known = ~np.isnan(errors)
    squares = np.bincount(groups, np.where(known, errors, 0) ** 2)
    sizes = np.bincount(groups, known)
    mean, pulls = _ratio(squares, sizes, sizes.sum())
    pulls = pulls / (2 * math.sqrt(mean) or 1)
    return Estimate(math.sqrt(mean), pulls, pulls.max(), int(known.sum()), "rmse")


def _ratio(hits: Array, sizes: Array, total: float) -> tuple[float, Array]:
    """The ratio of two sums over groups, and by how much it falls without each group."""
    with np.errstate(all="ignore"):
        value = hits.sum() / sizes.sum()
        return float(value), (hits - value * sizes) / (total - sizes).clip(min=0)


def _grain(sizes: Array) -> float:
    """The share of all the images that the usual image's group holds."""
    return float(np.square(sizes).sum() / sizes.sum() ** 2) if sizes.any() else math.nan


def _over_classes(estimates: Sequence[Estimate]) -> Estimate:
    # A class that only one group has shows no spread, and its grain stands for it.
    estimates = [replace(e, pulls=np.nan_to_num(e.pulls, posinf=0, neginf=0)) for e in estimates]
    grain = max(each.grain for each in estimates) / len(estimates)
    return replace(average(estimates), grain=grain, count=sum(each.count for each in estimates))
