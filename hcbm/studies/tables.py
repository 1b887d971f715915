"""Recorded tables: ``NAME.csv`` has the rows, and ``NAME.json`` the format and the data."""

import json
import subprocess
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hcbm.support.files import check_format, write_json
from hcbm.support.machine import hardware, pick_device
from hcbm.support.sources import book_root
from hcbm.support.text import write_csv
from hcbm.support.version import __version__

FORMAT = 1


@dataclass(frozen=True)
class Results:
    runs: pd.DataFrame
    data: dict[str, Any]
    origin: str  # for captions: a profile, or a sentence


@dataclass(frozen=True)
class Step:
    """Rows that are computed and saved together. ``where`` gives their values in some columns.

    ``parts`` are the same rows in smaller steps, where they can be had one by one.
    """

    where: Mapping[str, Collection[Any]]
    compute: Callable[[], pd.DataFrame]
    parts: Sequence["Step"] = ()

    def labelled(self, **columns: Any) -> "Step":
        where = {**self.where, **{name: [value] for name, value in columns.items()}}
        parts = [part.labelled(**columns) for part in self.parts]
        return Step(where, lambda: _in_front(self.compute(), columns), parts)

    def rows_in(self, table: pd.DataFrame) -> "pd.Series[bool]":
        found = table.reindex(columns=list(self.where))
        return found.isin({name: list(values) for name, values in self.where.items()}).all(axis=1)

    def lacking_from(self, table: pd.DataFrame) -> list["Step"]:
        if not self.rows_in(table).any():
            return [self]
        return [part for part in self.parts if not part.rows_in(table).any()]


def stale_rows(results: Results, steps: Sequence[Step], fingerprint: str | None) -> int:
    """How many rows are from other data, or belong to none of the steps."""
    if results.data.get("fingerprint") != fingerprint:
        return len(results.runs)
    return int(
        (~pd.concat([step.rows_in(results.runs) for step in steps], axis=1).any(axis=1)).sum()
    )


def default_folder() -> Path:
    return book_root() / "book" / "results"


def recorded(name: str, folder: Path | None = None) -> Results:
    folder = folder or default_folder()
    about = json.loads((folder / f"{name}.json").read_bytes())
    check_format(f"{name}.csv", about["format"], FORMAT)
    runs = pd.read_csv(folder / f"{name}.csv", dtype={"size": str, "key": str, "commit": str})
    if "size" in runs:
        runs["size"] = [int(size) if size.isdecimal() else size for size in runs["size"]]
    return Results(runs, about["data"], origin(name))


def origin(*names: str) -> str:
    """For the caption of something that draws on these tables."""
    files = " and ".join(f"`{name}.csv`" for name in names)
    return f"A recorded result, from {files} in `book/results/`."


def needed(name: str, folder: Path | None) -> pd.DataFrame:
    """The rows of a search, for a table that uses its winners."""
    if not ((folder or default_folder()) / f"{name}.csv").exists():
        raise ValueError(f"This table uses the winners of {name}, which {folder} lacks.")
    return recorded(name, folder).runs


def record(name: str, steps: Iterable[Step], about: dict[str, Any], folder: Path) -> Path:
    """Write a table, computing only the steps that it lacks and saving after each."""
    path, steps = folder / f"{name}.csv", list(steps)
    table = pd.DataFrame()
    if path.exists():
        before = recorded(name, folder)
        table = before.runs
        if stale := stale_rows(before, steps, about.get("fingerprint")):
            raise ValueError(f"{path} has {stale} rows from other data or settings; move it away.")
    write_json(folder / f"{name}.json", {"format": FORMAT, "data": about})
    made = {"hardware": hardware(pick_device(None)), "commit": _commit()}
    for step in steps:
        for missing in step.lacking_from(table):
            rows = missing.compute()
            rows = rows.assign(**{name: v for name, v in made.items() if name not in rows})
            table = pd.concat([table, rows], ignore_index=True) if len(table) else rows
            write_csv(table.round(6), path)
    return path


def _in_front(rows: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    return rows.assign(**columns)[list(dict.fromkeys([*columns, *rows.columns]))]


def _commit() -> str:
    """The checkout's commit, or the version of an installed package."""
    if not (book_root() / ".git").exists():
        return __version__
    command = ["git", "-C", str(book_root()), "rev-parse", "--short=10", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
