"""Cells that list several values, such as ``Rust|Scab``."""

import re
from collections.abc import Collection

from hcbm.sources.tables.cells import ANSWERS, all_numbers, fold

SURE = (r"\|", ";")
LIKELY = ("&", ",", "/", r"\+", "[，、；]")  # noqa: RUF001
DOUBTFUL = (r"\sand\s", r"\s-\s", r"[:#~\\]", r"\s*\n", r"\s")
BRACKETED = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


def listed_values(cells: Collection[str], asked: bool = False) -> dict[str, list[str]]:
    """Each cell's values, or nothing if the column seems to hold one value a cell."""
    if all(cell[:1] + cell[-1:] == "[]" for cell in cells):
        lists = {cell: ["".join(item) for item in BRACKETED.findall(cell[1:-1])] for cell in cells}
        bands = (len(v) == 1 or (len(v) == 2 and all_numbers(v)) for v in lists.values())
        return {} if all(bands) and not asked else lists  # as in [0, 10] and [10-20]
    marks = [mark for mark in (*SURE, *LIKELY) if _divides(mark, cells)]
    marks = marks or [mark for mark in DOUBTFUL if _divides(mark, cells)][:1]
    if asked and not marks:
        marks = [mark for mark in (*SURE, *LIKELY) if re.search(mark, "".join(cells))] or [r"\s"]
    # In 'rough - lobed&frayed', the start belongs to the whole list and not to its first value.
    parts = {part for cell in cells for part in _split("|".join(marks), cell)} if marks else set()
    if any(part.partition(" - ")[2] in parts for part in parts):
        marks.append(" - ")
    return {cell: _split("|".join(marks), cell) for cell in cells} if marks else {}


def _split(mark: str, cell: str) -> list[str]:
    return [part.strip() for part in re.split(mark, cell) if part.strip()]


def _divides(mark: str, cells: Collection[str]) -> bool:
    """Whether a mark joins values that are also found alone, or in many combinations."""
    lists = {tuple(map(fold, _split(mark, cell))) for cell in cells}
    joined = [set(values) for values in lists if len(values) > 1]
    alone = {values[0] for values in lists if len(values) == 1}
    parts = set().union(*joined)
    if parts <= ANSWERS:  # a slip, as in yes/no
        return False
    if all_numbers(parts):  # 0,5 and 3+4 are one value each
        return mark in (*SURE, "&") and len(joined) > 1
    variety = len(lists) / len(parts | alone) if len(set(map(len, lists))) > 1 else 0
    if mark in DOUBTFUL:  # 'light blue' is one value, even beside 'blue'
        return variety > 3 or 2 * sum(values <= alone for values in joined) > len(joined)
    lengths = {len(values) for values in lists} - {1}
    overlap = len(lengths) > 1 and sum(map(len, joined)) > len(parts)
    return mark in SURE or variety > 1 or overlap or bool(parts & alone)
