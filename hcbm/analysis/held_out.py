"""What a sweep's scores owe to the luck of the test images. None of this loads torch."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import safetensors.numpy

from hcbm.analysis.intervals import Estimate, average
from hcbm.analysis.scores import Array, balanced_accuracy, class_auc, rmse, screening, share
from hcbm.support.files import home

# For each metric, the column with the test set's size, and the part of that size which counts.
SIZES = {
    "accuracy": ("test_size", 1),
    "balanced_accuracy": ("even_test_size", 1),
    "auc": ("even_test_size", 0.6),  # about Hanley and McNeil's variance, at its greatest
    "rmse": ("test_size", 1),
}


class Term(NamedTuple):
    estimate: Estimate
    source: str


def sizes_of(targets: Array, groups: Array) -> dict[str, int]:
    """How many independent images a test set is worth, if those of a group all fare alike."""
    whole = share(groups >= 0, True, groups).grain
    classes = np.unique(targets) if targets.dtype.kind == "i" else ()
    each = [share(groups >= 0, targets == number, groups).grain for number in classes] or [whole]
    return {"test_size": round(1 / whole), "even_test_size": round(len(each) ** 2 / sum(each))}


def image_term(sides: Sequence[pd.DataFrame], metric: str) -> Term | None:
    """For the mean of some runs, or for that minus the mean of others. None if it is unknown."""
    if metric not in (*SIZES, "sensitivity", "specificity"):
        return None
    for source, find in (("test images", _from_store), ("test size", _from_size)):
        found = [each for runs in sides if (each := find(runs, metric)) is not None]
        if len(found) < len(sides):
            continue
        if len(found) == 1:
            return Term(found[0], source)
        first, second = found
        if find is _from_size or len(first.pulls) != len(second.pulls):
            # With no pairs, each side has its own luck.
            first = replace(first, pulls=np.pad(first.pulls, (0, len(found[1].pulls))))
            second = replace(second, pulls=np.pad(second.pulls, (len(found[0].pulls), 0)))
        return Term(first - second, source)
    return None


def _from_store(runs: pd.DataFrame, metric: str) -> Estimate | None:
    estimates = []
    for key, score in runs.reindex(columns=["key", metric]).to_numpy():
        try:
            estimates.append(_of_run(home() / "runs" / str(key), metric))
        except (OSError, KeyError, safetensors.SafetensorError):  # elsewhere, old or damaged
            return None
        if not math.isclose(estimates[-1].value, score, rel_tol=1e-4, abs_tol=1e-4):
            return None  # the column holds something else, such as a score on other images
    return average(estimates) if len({len(each.pulls) for each in estimates}) == 1 else None


def _of_run(folder: Path, metric: str) -> Estimate:
    stored = safetensors.numpy.load_file(folder / "predictions.safetensors")
    outputs, labels, groups = stored["target"], stored["labels"], stored["groups"]
    if metric in SIZES:
        return measure(metric, outputs, labels, groups)
    record = json.loads((folder / "run.json").read_bytes())
    sought = record["schema"]["class_names"].index(*record["recipe"]["sensitivity"])
    return screening(outputs.argmax(axis=1) == sought, labels == sought, groups)[metric]


def measure(metric: str, outputs: Array, labels: Array, groups: Array) -> Estimate:
    if metric == "rmse":
        return rmse(outputs - labels, groups)
    if metric == "auc":
        return class_auc(outputs, labels, groups)
    if metric == "accuracy":
        return share(outputs.argmax(axis=1) == labels, True, groups)
    return balanced_accuracy(outputs.argmax(axis=1), labels, groups)


def _from_size(runs: pd.DataFrame, metric: str) -> Estimate | None:
    """With the variance of a share of independent images, or of the RMSE of normal errors."""
    if metric not in SIZES:
        return None
    (column, part), score = SIZES[metric], float(runs[metric].mean())
    size = part * runs.reindex(columns=[column])[column].min(skipna=False)
    if not (size >= 2 and score >= 0 and (metric == "rmse" or score <= 1)):
        return None
    variance = score**2 / (2 * size) if metric == "rmse" else score * (1 - score) / size
    pulls = np.full(int(size), math.sqrt(variance / int(size)))
    if metric == "rmse":
        return Estimate(score, pulls, score / size, int(size), "rmse")
    return Estimate(score, pulls, 1 / size, int(size))
