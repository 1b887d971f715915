"""The table's own splits, and seeded ones for those that it lacks."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.cluster.hierarchy import DisjointSet

from hcbm.data.dataset import SPLITS
from hcbm.data.images import ImageFiles, refuse
from hcbm.sources.tables import leaks
from hcbm.sources.tables.cells import fold, split_name
from hcbm.sources.tables.roles import Roles
from hcbm.sources.tables.table import Table
from hcbm.support.seeds import stream

HELD_OUT = 0.2  # of the training images, for each split that is missing


def read_splits(table: Table, column: str) -> list[str | None]:
    names = {cell: split_name(cell) for cell in set(table.columns[column])}
    unknown = {cell for cell, name in names.items() if name is None}
    advice = (
        "Use train, val or test. If these are codes, read the table with pandas, translate them as "
        f"in frame[{column!r}].map({{0: 'train', 1: 'val', 2: 'test'}}), and load the DataFrame."
    )
    table.refuse(column, unknown, "is not a split's name", advice)
    return [names[cell] for cell in table.columns[column]]


def read_groups(table: Table, column: str | None, given: Sequence[str]) -> list[str]:
    """Each row's group, or ""."""
    if column is None:
        return [""] * len(table)
    cells, named = table.columns[column], table.present(column)
    # Merged cells, saved as text, name each group once. Where names repeat, a blank is a blank.
    optional = table.options.group is not None and table.count(column, named) > len(named)
    if not {"val", "test"} <= set(given) and not optional:
        advice = f"Fill in every row, or give ignore=[{column!r}]."
        table.refuse(column, set(cells) - named, "names no group to keep together", advice)
    return [fold(cell) if cell in named else "" for cell in cells]


def quantiles(amounts: Sequence[float], groups: Sequence[str]) -> list[int]:
    """Strata for regression: up to five bands of the target, with about ten groups or more each."""
    bands = min(5, max(1, (len(set(groups) - {""}) + groups.count("")) // 10))
    return np.searchsorted(np.quantile(amounts, np.arange(1, bands) / bands), amounts).tolist()


def inseparable(images: Sequence[str], groups: Sequence[str]) -> list[set[int]]:
    """The sets of rows that are linked by a group, or by being the same image."""
    sets = DisjointSet(range(len(images)))
    for keys in (images, groups):
        first: dict[str, int] = {}
        for row, key in enumerate(keys):
            sets.merge(row, first.setdefault(key, row) if key else row)
    return sets.subsets()


def complete(
    given: list[str], strata: list[int], images: Sequence[str], groups: list[str], seed: int
) -> list[str]:
    """Take each missing split out of the training rows, whatever order those are in."""
    splits = list(given)
    linked = inseparable(images, groups)
    for name in ("test", "val"):
        if name not in given:
            units = [unit for rows in linked if (unit := [r for r in rows if splits[r] == "train"])]
            units.sort(key=lambda unit: stream(seed, name, min(images[row] for row in unit)))
            for position in _hold_out([Counter(strata[row] for row in unit) for unit in units]):
                for row in units[position]:
                    splits[row] = name
    return splits


def _hold_out(units: list[Counter[int]]) -> set[int]:
    """Choose units so that each stratum gives up about its share, and never its last row."""
    totals = Counter(stratum for unit in units for stratum in unit.elements())
    held: Counter[int] = Counter()
    chosen = set()
    # A stratum that is too small for its share still gives one unit, in a second pass.
    by_size = sorted(range(len(units)), key=lambda position: units[position].total())
    for turn, position in enumerate([*range(len(units)), *by_size]):
        unit = units[position]
        # The change in squared distance from the wanted counts.
        closer = sum(n * (n + 2 * (held[s] - HELD_OUT * totals[s])) for s, n in unit.items()) < 0
        wanted = closer if turn < len(units) else not all(held[stratum] for stratum in unit)
        if wanted and all(held[stratum] + n < totals[stratum] for stratum, n in unit.items()):
            held.update(unit)
            chosen.add(position)
    return chosen


def assign_splits(
    table: Table,
    roles: Roles,
    given: list[str],
    targets: torch.Tensor,
    images: ImageFiles,
    folder: Path | None,
    files: dict[str, str],
    warnings: list[str],
) -> tuple[list[str], tuple[str, ...] | None]:
    """Each row's split, and its group. A row whose split is not given counts as training."""
    splits = _splits(table, roles, given, targets, images.digests)
    warnings += leaks.leaks(table, roles, images.paths, splits)
    if "test" not in given:
        warnings += leaks.unread_splits(table, roles, folder, files, images.paths)
    return splits, None


def _splits(
    table: Table, roles: Roles, given: list[str], targets: torch.Tensor, digests: Sequence[str]
) -> list[str]:
    """Draw the splits that are not given, and see that the result can be trained on."""
    groups, seed = read_groups(table, roles.group, given), table.options.seed
    amounts = targets.is_floating_point()
    strata = quantiles(targets.tolist(), groups) if amounts else targets.tolist()
    splits = complete(given, strata, digests, groups, seed)
    rows = pd.DataFrame({"target": targets.numpy(), "split": splits, "image": digests})

    trained = amounts | rows["target"].isin(rows["target"][rows["split"] == "train"])
    cells = table.columns[roles.target]
    problems = [
        f"{table.where(row, roles.target)}: the class {cells[row]!r} has no training image."
        for row in rows[~trained].drop_duplicates("target").index
    ]
    refuse(problems, "Correct the label or the split, or choose some with classes=.")
    together = f", keeping each value of {roles.group!r} together" if roles.group else ""
    if empty := [name for name in SPLITS if name not in splits]:
        raise ValueError(
            f"{table.name} has too few different images to fill the {' and '.join(empty)} split"
            f"{together}. Add images, or give each row's split in a column called 'split'."
            + (f" ignore=[{roles.group!r}] lets a group be divided." if roles.group else "")
        )
    for name in (name for name in ("test", "val") if name not in given):
        draw = f"about a fifth of the training images are drawn, stratified, with seed {seed}"
        table.notes.append(f"No {name} split is given, so {draw}{together}.")
    if roles.group is not None:
        blank = f" {groups.count(''):,} rows name no group." if "" in groups else ""
        table.notes.append(f"The groups are in column {roles.group!r}.{blank}")
    # Only noted, since published sets have them.
    for row in rows.index[rows["target"] != rows.groupby("image")["target"].transform("first")][:1]:
        where = table.where(row, roles.target)
        table.notes.append(f"Some identical files differ in their target, first at {where}.")
    return splits
