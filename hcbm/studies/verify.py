"""Compute a sample of a table's rows again, in an empty store, and compare."""

import os
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd

from hcbm.studies.tables import Step
from hcbm.support.checks import number, one_of, whole

TOLERANCE = 0.03
SCORES = ("success_rate", "accuracy", "error", "r2", "share", "own_change", "val_loss")


def verify(
    table: pd.DataFrame,
    steps: Sequence[Step],
    count: int = 3,
    seed: int = 0,
    where: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
) -> pd.DataFrame:
    """A row for each that is redone. It ``agrees`` if it is the same run and scores as it did.

    ``count`` is of runs; in a table of measures, of the smallest groups that can be redone.
    """
    count, tolerance = whole("--rows", count), number("--tolerance", tolerance, 0)
    wanted = pd.Series(True, table.index)
    for column, value in (where or {}).items():
        wanted &= table[one_of("A column", column, list(table.columns))] == value
    parts = [part for step in steps for part in step.parts or [step]]
    candidates = [part for part in parts if part.rows_in(table[wanted]).any()]
    if not candidates:
        raise ValueError(f"No recorded row has {dict(where or {})}.")
    sample = random.Random(seed).sample(candidates, min(count, len(candidates)))
    with _empty_store():
        compared = [_compare(table[step.rows_in(table)], step) for step in sample]
    result = pd.concat(compared, ignore_index=True)
    gap = (result["again"] - result["recorded"]).abs()
    no_score = result[["recorded", "again"]].isna().all(axis=1)  # as when it diverged both times
    return result.assign(agrees=result["same_run"] & ((gap <= tolerance) | no_score))


def _compare(before: pd.DataFrame, step: Step) -> pd.DataFrame:
    before, after = before.reset_index(drop=True), step.compute().round(6).reset_index(drop=True)
    if len(after) != len(before):
        raise RuntimeError(f"{step.where} gave {len(after)} rows, and {len(before)} are recorded.")
    names = [name for name in before if name in ("model", *step.where) and name != "recipe"]
    labels = before[names].to_dict("records")
    pruned = before["key"].isna() | after["key"].isna()  # such a trial has no key
    return pd.DataFrame(
        {
            "row": [", ".join(f"{k}={v}" for k, v in row.items()) for row in labels],
            "recorded": _score(before),
            "again": _score(after),
            "same_run": pruned | (before["key"] == after["key"]),
        }
    )


def _score(rows: pd.DataFrame) -> "pd.Series[float]":
    """The first of ``SCORES`` that each row has."""
    if "attacked" in rows:
        rows = rows.assign(success_rate=rows["success"] / rows["attacked"])
    return rows.reindex(columns=list(SCORES)).astype(float).bfill(axis=1).iloc[:, 0]


@contextmanager
def _empty_store() -> Iterator[None]:
    """Otherwise the runs would be read back, and could not differ."""
    before = os.environ.get("HCBM_HOME")
    with tempfile.TemporaryDirectory(prefix="hcbm-verify-") as folder:
        os.environ["HCBM_HOME"] = folder
        try:
            yield
        finally:
            if before is None:
                del os.environ["HCBM_HOME"]
            else:
                os.environ["HCBM_HOME"] = before
