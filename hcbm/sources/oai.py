"""Knee X-rays of the Osteoarthritis Initiative, as Koh et al. (2020) prepare them."""

import csv
from pathlib import Path

import torch

from hcbm.data.dataset import SPLITS, Concept, Dataset, Split
from hcbm.data.images import scan_images
from hcbm.sources.tables.cells import number, quoted

TABLE = "non_image_data.csv"
GRADE = "xrkl"  # Kellgren-Lawrence, 0 to 4
# Osteophytes (os) and sclerosis (sc) of the femur (f) and tibia (t), and joint space narrowing (js)
MEDIAL = ("xrosfm", "xrscfm", "xrjsm", "xrostm", "xrsctm")
LATERAL = ("xrosfl", "xrscfl", "xrjsl", "xrostl", "xrsctl")
FINDINGS = MEDIAL + LATERAL
MISSING = ("", ".", "na", "nan")


def is_oai(path: Path) -> bool:
    """Whether this folder has a split in the OAI layout."""
    return any(any(path.glob(f"{name}/*/{TABLE}")) for name in SPLITS)


def read_oai(path: Path) -> Dataset:
    """Read OAI: a grade from 0 to 3 to regress, and ten ordinal findings as concepts."""
    train, val, test = (_read_split(path.resolve() / name) for name in SPLITS)
    concepts = [Concept(name, "ordinal") for name in FINDINGS]
    notes = [f"The target is max(0, {GRADE} - 1), and concepts are truncated to whole numbers."]
    return Dataset("OAI", train, val, test, [], concepts, notes=notes)


def _read_split(folder: Path) -> Split:
    tables = sorted(folder.glob(f"*/{TABLE}"))
    if len(tables) != 1:
        found = ", ".join(table.parent.name for table in tables) or "none"
        raise ValueError(f"{folder} must hold one sub-folder with {TABLE}; found {found}.")
    (table,) = tables
    origins, values = [], []
    with table.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = csv.DictReader(file)
        if absent := [name for name in (GRADE, *FINDINGS) if name not in (rows.fieldnames or ())]:
            raise ValueError(f"{table} has no column {quoted(absent)}.")
        for row in rows:
            origin = f"{table}, row {rows.line_num}"
            if None in row or None in row.values():
                raise ValueError(f"{origin} does not have as many cells as the header.")
            origins.append(origin)
            values.append([_score(row[column], column, origin) for column in (GRADE, *FINDINGS)])
    if not values:
        raise ValueError(f"{table} has no rows.")
    scores = torch.tensor(values)
    images = [table.with_name(f"image_{row}.npz") for row in range(len(scores))]
    grades = (scores[:, 0] - 1).clamp(min=0)  # grades 0 and 1 both mean no osteoarthritis
    return Split(scan_images(images, origins), grades, scores[:, 1:].trunc())


def _score(cell: str, column: str, origin: str) -> float:
    if column != GRADE and cell.strip().lower() in MISSING:
        return torch.nan
    if (score := number(cell, ".")) is None or not 0 <= score <= 4:
        raise ValueError(f"{origin}, column {column!r}: {cell!r} is not a number from 0 to 4.")
    return score
