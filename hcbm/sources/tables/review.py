"""What would spoil a result without any error. Each sentence names the option that mends it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from hcbm.data.dataset import Concept
from hcbm.sources.tables.cells import ANSWERS, YES, fold, quoted, readings, words
from hcbm.sources.tables.files import NOT_UNICODE
from hcbm.sources.tables.lists import listed_values
from hcbm.sources.tables.options import TARGET_NAMES
from hcbm.sources.tables.table import Table

CLASS_WORDS = (*TARGET_NAMES, "diagnosis", "dx", "category", "species")
CODES = {-1, -9, -99, -999, -9999, 9, 77, 88, 98, 99, 255, 888, 999, 9999}


def giveaways(table: Table, target: str, columns: Sequence[str]) -> Iterator[str]:
    """Concepts that restate the class: one alone, or several that each mark one class."""
    marks = {}
    for column in columns:
        present = set(map(fold, table.present(column)))
        pairs = [pair for pair in table.pairs(column, target) if pair[0] in present]
        classes = {label for _, label in pairs}
        finer, coarser = len(present) == len(pairs), len(classes) == len(pairs)
        akin = {*CLASS_WORDS, *words(target).split()} & set(words(column).split())
        alike = (finer and coarser) or (akin and (finer or coarser))
        if alike and 1 < len(present) <= len(table) / 3 and len(classes) > 1:
            yield f"Column {column!r} gives the target away. ignore=[{column!r}] leaves it out."
        if present <= ANSWERS and len({label for cell, label in pairs if cell in YES | {"1"}}) == 1:
            marks[column] = [cell for cell in table.present(column) if fold(cell) in YES | {"1"}]
    rows = pd.DataFrame({column: table.columns[column] for column in [target, *marks]})
    if len(marks) > 1 and rows[target][~rows.isin(marks).any(axis=1)].map(fold).nunique() < 2:
        mend = f"List them in ignore=, or if each is one class, give target={[target, *marks]}"
        yield f"Together, the columns {quoted(marks)} give the target away. {mend}."


def codes(table: Table, target: str, columns: Sequence[str]) -> Iterator[str]:
    """Numbers such as -1 or 999 that lie apart from a scale, and so may stand for 'unknown'."""
    # missing= replaces the usual markers, so the advice keeps those that are in use.
    markers = {cell for c in columns for cell in set(table.columns[c]) - table.present(c) - {""}}
    for column in columns if table.options.classes else [target, *columns]:
        if column in table.named("kinds") or not all(map(readings, cells := table.present(column))):
            continue
        values = {value for cell, value in table.numbers(column).items() if cell in cells}
        low, high = min(values - CODES, default=0), max(values - CODES, default=0)
        odd = sorted(int(c) for c in CODES & values if (c < 10 * low if c < 0 else c >= 1.5 * high))
        if odd and low < high:
            mend = f"give missing={[*odd, *sorted(markers)]}; if not, give its kind in kinds="
            mend = "remove those rows, or give classes=" if column == target else mend
            problem = f"has {odd} beside values from {low:g} to {high:g}"
            yield f"Column {column!r} {problem}. If that is a code for unknown, {mend}."


def names(table: Table, target: str, classes: list[str], concepts: list[Concept]) -> Iterator[str]:
    """Classes that are lists or slips, and names that rest on a guessed encoding."""
    joined = [name for name, parts in listed_values(classes).items() if len(parts) > 1]
    if joined and table.options.classes is None:
        problem = f"{quoted(joined, 3)} list several values, yet each is a class of its own"
        yield f"In column {target!r}, {problem}. classes= says which classes to keep."
    plain = Counter(re.sub(r"[\s_.]", "", unicodedata.normalize("NFKC", c)) for c in classes)
    if twins := [name for name, count in plain.items() if count > 1 and not readings(name)]:
        yield f"Several classes are spelt like {quoted(twins)}. Correct them, or give classes=."
    unsure = [name for name in (*classes, *(c.name for c in concepts)) if not name.isascii()]
    if unsure and any(NOT_UNICODE in note for note in table.notes):
        problem = f"{table.name} {NOT_UNICODE}, which gives names such as {quoted(unsure, 3)}"
        yield f"{problem}. If they look right, give encoding='cp1252'; if not, the true encoding."
