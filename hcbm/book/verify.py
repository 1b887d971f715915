"""Compute a sample of a table's rows again, in an empty store, and compare."""

import math
import os
import random
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd

from hcbm.book.record import Step, smallest
from hcbm.support.checks import number, whole
from hcbm.support.machine import hardware, pick_device
from hcbm.support.text import typed

TOLERANCE = 0.03
SCORES = (
    "accuracy", "concept_accuracy", "error", "concept_rmse", "value",
    "sis", "ctl", "icl", "r2", "share", "own_change",
)  # fmt: skip


def verify(
    table: pd.DataFrame,
    steps: Sequence[Step],
    count: int = 3,
    seed: int = 0,
    where: Mapping[str, str] | None = None,
    tolerance: float = TOLERANCE,
    generated: bool = False,
) -> pd.DataFrame:
    """A row for each that is redone. It ``agrees`` if it is the same run and scores as it did.

    Another processor draws a few ``generated`` pixels differently, so there the key may differ.
    ``count`` is of runs; in a table of measures, of the smallest groups that can be redone.
    """
    count, tolerance = whole("--rows", count), number("--tolerance", tolerance, 0)
    wanted = pd.Series(True, table.index)
    for column, text in (where or {}).items():
        value = typed(text)  # a name may hold a comma, and the tables keep six decimals
        wanted &= table[column] == (round(value, 6) if isinstance(value, int | float) else text)
    candidates = [part for part in smallest(steps) if part.rows_in(table[wanted]).any()]
    if not candidates:
        raise ValueError(f"No recorded row has {dict(where or {})}.")
    sample = random.Random(seed).sample(candidates, min(count, len(candidates)))
    # An empty store, since otherwise the runs would be read back, and could not differ.
    with TemporaryDirectory(prefix="hcbm-verify-") as home, patch.dict(os.environ, HCBM_HOME=home):
        compared = [_compare(table[step.rows_in(table)], step) for step in sample]
    result = pd.concat(compared, ignore_index=True)
    key_fits = result["same_key"] | (generated & ~result["same_hardware"])
    return result.assign(agrees=key_fits & (result["gap"] <= tolerance))


def _compare(before: pd.DataFrame, step: Step) -> pd.DataFrame:
    """Each row, with whichever of its scores moved most."""
    before = before.reset_index(drop=True)
    after = step.compute().round(6).reset_index(drop=True)
    if len(after) != len(before):
        raise RuntimeError(f"{step.where} gave {len(after)} rows, and {len(before)} are recorded.")
    old, new = _scores(before), _scores(after)
    gaps = (new - old).abs().fillna(math.inf).mask(old.isna() & new.isna(), 0)
    telling = {"model", *step.where} - {"recipe", "definition"}
    names = [name for name in before if name in telling]
    rows = [
        {
            "row": ", ".join(f"{name}={before[name][row]}" for name in names),
            "score": score,
            "recorded": old[score][row],
            "again": new[score][row],
            "gap": gaps[score][row],
        }
        for row, score in enumerate(gaps.mask(old.isna() & new.isna(), -1).idxmax(axis=1))
    ]
    pruned = before["key"].isna() | after["key"].isna()  # such a trial has no key
    return pd.DataFrame(rows).assign(
        same_key=pruned | (before["key"] == after["key"]),
        same_hardware=before["hardware"] == after.get("hardware", hardware(pick_device(None))),
    )


def _scores(rows: pd.DataFrame) -> pd.DataFrame:
    scores = rows.reindex(columns=["val_loss"] if "trial" in rows else list(SCORES)).astype(float)
    if "attacked" in rows:
        scores["success"] = rows["success"] / rows["attacked"]
    return scores
