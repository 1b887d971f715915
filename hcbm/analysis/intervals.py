"""Means over seeds, with Student's t intervals."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

from hcbm.support.checks import listed, one_of
from hcbm.training.recipe import Recipe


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


def summarise(
    table: pd.DataFrame, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The mean and 95% interval over seeds of a sweep's metric, by default accuracy or RMSE.

    There is a row for each model, recipe and size, or for each value of the columns in ``by``.
    Diverged runs are left out, with a warning, and counted in the column ``diverged``.
    """
    metric = _metric(table, metric)
    usual = [column for column in ("model", "recipe", "size") if column in table]
    keys = _columns(table, by or usual)
    table = _each_run_once(table, keys)
    rows = []
    for values, group in table.assign(diverged=_diverged(table)).groupby(keys, sort=False):
        scores = group.loc[~group["diverged"], metric].dropna()
        rows.append((*values, *t_interval(scores), len(scores), group["diverged"].sum()))
    return pd.DataFrame(rows, columns=[*keys, *Interval._fields, "runs", "diverged"])


def paired_difference(
    table: pd.DataFrame, first: Recipe | str, second: Recipe | str, metric: str | None = None
) -> pd.DataFrame:
    """At each size, the mean and 95% interval of ``first`` minus ``second``, paired by seed.

    Each is a recipe, or a name from the table's ``model`` or ``recipe`` column. Runs with one seed
    share their training images, so pairing removes the luck of the draw.
    """
    metric = _metric(table, metric)
    pairs = _runs_of(table, first).merge(_runs_of(table, second), on=["size", "seed"])
    if pairs.empty:
        raise ValueError(f"{first} and {second} have no size and seed in common.")
    pairs["difference"] = pairs[f"{metric}_x"] - pairs[f"{metric}_y"]
    if "status" in table:
        pairs["status"] = pairs["status_x"].where(
            pairs["status_x"] != "complete", pairs["status_y"]
        )
    return summarise(pairs, "difference", by=["size"])


def best_on_validation(
    table: pd.DataFrame, by: str | Sequence[str] = ("model", "size")
) -> pd.DataFrame:
    """A sweep's rows for the recipe with the highest mean validation accuracy, in each group.

    The columns in ``by`` make the groups. A recipe with fewer finished seeds than another is passed
    over, and a tie goes to the first.
    """
    if "val_accuracy" not in table:
        raise ValueError("The table has no val_accuracy column. It needs a sweep over classes.")
    keys = _columns(table, by)
    runs = table.drop_duplicates([*keys, "recipe", "seed"], ignore_index=True)
    if "key" in table and len(_each_run_once(table, [*keys, "recipe", "seed"])) > len(runs):
        raise ValueError("A recipe has several runs with one seed. Add what differs to by.")
    scores = runs.groupby([*keys, "recipe"], sort=False)["val_accuracy"].agg(["count", "mean"])
    ranked = scores.round(9).sort_values(["count", "mean"], ascending=False).reset_index()
    best = runs.merge(ranked.drop_duplicates(keys)[[*keys, "recipe"]])
    return runs[keys].drop_duplicates().merge(best)  # in the table's order


def _columns(table: pd.DataFrame, by: str | Sequence[str]) -> list[str]:
    return [one_of("Each of by", name, list(table.columns)) for name in listed("by", by)]


def _metric(table: pd.DataFrame, metric: str | None) -> str:
    usual = "rmse" if "rmse" in table else "accuracy"
    return one_of("metric", metric or usual, list(table.columns))


def _each_run_once(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Sweeps that overlap list some runs twice, which would narrow the intervals."""
    return table.drop_duplicates([*keys, "key"]) if "key" in table else table


def _diverged(table: pd.DataFrame) -> "pd.Series[bool]":
    diverged = table.get("status", pd.Series("", table.index)) == "diverged"
    if diverged.any():
        message = f"{diverged.sum()} of {len(table)} rows diverged, and are left out of the means."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return diverged


def _runs_of(table: pd.DataFrame, given: Recipe | str) -> pd.DataFrame:
    name, recipes = getattr(given, "__name__", str(given)), table.get("recipe", table["model"])
    one_of("The model", name, list(dict.fromkeys([*table["model"], *recipes])))
    # A sweep may give the name of one model's defaults to another recipe.
    named = table["model"] == name
    settled = not isinstance(given, Recipe) and recipes[named].nunique() == 1
    runs = table[named if settled or not (recipes == name).any() else recipes == name]
    runs = _each_run_once(runs, [])
    if runs.duplicated(["size", "seed"]).any():
        options = ", ".join(runs.get("recipe", runs["model"]).unique())
        raise ValueError(f"{name} has several runs at one size and seed. Name one of: {options}.")
    return runs
