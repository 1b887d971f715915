"""Compute the rows that a recorded table lacks."""

import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hcbm.analysis.metrics import mpo
from hcbm.data.dataset import Dataset
from hcbm.sources.inspection import describe
from hcbm.store.tables import FORMAT, Results, matching, recorded
from hcbm.support.checkout import book_root
from hcbm.support.files import write_json
from hcbm.support.machine import hardware, pick_device
from hcbm.support.text import write_csv
from hcbm.support.version import __version__


@dataclass(frozen=True)
class Step:
    """Rows that are computed and saved together. ``where`` gives their values in some columns.

    ``parts`` are the same rows in smaller steps, where they can be had one by one.
    """

    where: Mapping[str, Collection[Any]]
    compute: Callable[[], pd.DataFrame]
    parts: Sequence["Step"] = ()

    def rows_in(self, table: pd.DataFrame) -> "pd.Series[bool]":
        return matching(table, self.where)

    def lacking_from(self, table: pd.DataFrame) -> list["Step"]:
        if not self.rows_in(table).any():
            return [self]
        return [part for part in self.parts if not part.rows_in(table).any()]


def check_rows(results: Results, steps: Sequence[Step], data: Dataset | None) -> None:
    """Refuse a table with rows that are from other data, or belong to none of the steps."""
    planned = pd.concat([step.rows_in(results.rows) for step in steps], axis=1).any(axis=1)
    same_data = results.data.get("fingerprint") == (data and data.fingerprint())
    if stale := int((~planned).sum()) if same_data else len(planned):
        raise ValueError(
            f"{results.name} has {stale} rows from other data or settings. Delete them, or record "
            "to another folder."
        )


def record(name: str, steps: Sequence[Step], data: Dataset | None, folder: Path) -> Path:
    """Write a table, computing only the steps that it lacks and saving after each."""
    path, table = folder / f"{name}.csv", pd.DataFrame()
    if path.exists():
        check_rows(before := recorded(name, folder), steps, data)
        write_csv(table := before.rows, path)  # in today's format, before the other file says so
    write_json(folder / f"{name}.json", {"format": FORMAT, "data": about_data(data)})
    made = {"hardware": hardware(pick_device(None)), "commit": _commit()}
    for step in steps:
        for missing in step.lacking_from(table):
            rows = missing.compute()
            rows = rows.assign(**{name: v for name, v in made.items() if name not in rows})
            table = pd.concat([table, rows], ignore_index=True) if len(table) else rows
            write_csv(table.round(6), path)
    return path


def about_data(data: Dataset | None) -> dict[str, Any]:
    if data is None:
        return {}
    binary = data.test.concepts[:, [not concept.numeric for concept in data.concepts]]
    return {
        "classes": len(data.class_names),
        "concepts": binary.shape[1],
        "images": [len(split) for split in data.splits.values()],
        "mpo_all_absent": [round(v, 4) for v in mpo(-torch.ones_like(binary), binary).tolist()],
        "fingerprint": data.fingerprint(),
        "inspection": describe(data),
    }


def _commit() -> str:
    """The checkout's commit, or the version of an installed package."""
    if not (book_root() / ".git").exists():
        return __version__
    command = ["git", "-C", str(book_root()), "rev-parse", "--short=10", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
