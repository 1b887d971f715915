"""From a recorded table to one number a seed, and from those to an effect."""

from functools import partial
from typing import Any

import pandas as pd

from hcbm.analysis.intervals import t_interval
from hcbm.analysis.verdicts import Effect
from hcbm.report.style import HYBRIDS

NO_WORSE, NOT_MUCH = 1.0, 2.0  # points that count as no loss, and as little change


def select(table: pd.DataFrame, **where: Any) -> pd.DataFrame:
    """The rows with these values, or with one of each tuple."""
    for name, value in where.items():
        table = table[table[name].isin(value if isinstance(value, tuple) else [value])]
    return table


def by_seed(
    table: pd.DataFrame, column: str = "accuracy", scale: float = 100, **where: Any
) -> "pd.Series[float]":
    """Each seed's mean over some rows. A seed that lacks any of them is left out whole."""
    values = select(table, **where).groupby("seed")[column]
    return scale * values.mean()[values.count() == values.count().max()]


def lead(table: pd.DataFrame, rival: str, **where: Any) -> "pd.Series[float]":
    """The three hybrids' mean accuracy less a rival's, paired by seed."""
    return by_seed(table, model=HYBRIDS, **where) - by_seed(table, model=rival, **where)


def extreme(kind: str, series: "list[pd.Series[float]]") -> "pd.Series[float]":
    """At each seed, the ``min`` or the ``max`` of several."""
    return pd.concat(series, axis=1).dropna().agg(kind, axis=1)


def effect(title: str, values: "pd.Series[float]", **region: float) -> Effect:
    known = values.dropna().tolist()
    seeds = f"{len(known)} seed" + "s" * (len(known) != 1)
    return Effect(title, partial(t_interval, known), seeds, **region)
