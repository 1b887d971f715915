"""Which of the remaining columns are concepts, and of what kind."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from hcbm.data.dataset import Concept
from hcbm.data.labels import unknown_codes
from hcbm.sources.tables.cells import (
    ANSWERS,
    MISSING,
    NO,
    YES,
    all_numbers,
    fold,
    in_order,
    quoted,
    slips,
    spellings,
    words,
)
from hcbm.sources.tables.files import MAX_CELLS
from hcbm.sources.tables.forms import is_form_state, is_ticked, with_ticks, without_unfinished
from hcbm.sources.tables.lists import is_record, listed_values
from hcbm.sources.tables.options import TARGET_NAMES
from hcbm.sources.tables.roles import NUMBERED, Roles, holds_files
from hcbm.sources.tables.table import Table

MAX_CONCEPTS = 5_000
MAX_LEVELS = 50  # text with more is taken for names
MAX_GRADES = 10  # whole numbers with more are continuous
LONGEST_LEVEL = 60
SUBJECT = "patient|subject|participant|case|image|file"
NOT_CONCEPTS = {
    "is an index": r"(unnamed|level) 0|unnamed \d+|index|idx|row( n\w*)?|no|nr|",
    "is an identifier": rf"(.* )?(id|uid|uuid)|({SUBJECT})({NUMBERED}| ?name)",
    "is free text": r"(.* )?(notes?|comments?|remarks?|description|caption|url)",
    "describes a split": r"split|fold|is (train|test|val)\w*( image)?",
}
NEVER_ASKED = re.compile(r"unnamed|(?i:notes?|comments?|remarks?)$")
NUMBER_LIKE = re.compile(r"[-+−]?[.,]?\d[\d.,eE+\-%'’\s]*")
DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))([ T].*)?")


@dataclass(frozen=True)
class Reading:
    """How one column is read. With several concepts, a value lists those that are present."""

    concepts: list[Concept]
    values: Mapping[str, float | list[int]]  # of each cell that is not missing
    meaning: str = ""


class Column(NamedTuple):
    concepts: list[Concept]
    labels: torch.Tensor  # rows x concepts
    notes: list[str]


def sort_columns(table: Table, roles: Roles, known: Collection[str]) -> dict[str, str | None]:
    """For each column without a role, why it is no concept; None if it is one."""
    asked, ignored = table.named("concepts") + table.named("kinds"), table.named("ignore")
    if both := sorted({*ignored} & {*asked}):
        raise ValueError(f"{quoted(both)} is given as a concept, and in ignore= too.")
    reasons: dict[str, str | None] = dict.fromkeys([*table.named("concepts"), *table.columns])
    for column in reasons.keys() - {*roles, *asked}:
        if column in ignored or table.options.concepts is not None:
            reasons[column] = "is left out, as asked"
        elif column not in known:
            reasons[column] = _why_not(table, column, roles.target)
    return {column: reason for column, reason in reasons.items() if column not in roles}


def read_concepts(
    table: Table, columns: Sequence[str], known: Mapping[str, Concept]
) -> dict[str, Column]:
    """Each column's concepts and labels. ``known`` has those that an export described."""
    kinds = {table.find("kinds", name): kind for name, kind in table.options.kinds.items()}
    boxes = [c for c in columns if c not in known and kinds.get(c) in (None, "binary")]
    table = without_unfinished(with_ticks(table, boxes, [*kinds]), columns)
    readings = {}
    for column in columns:
        if column in known and column not in kinds:
            kind = "continuous" if known[column].numeric else "binary"
            readings[column] = Reading([known[column]], _read(table, column, kind).values)
        else:
            readings[column] = _read(table, column, kinds.get(column) or _order(table, column))

    concepts = [concept for reading in readings.values() for concept in reading.concepts]
    if len(concepts) > MAX_CONCEPTS or len(concepts) * len(table) > MAX_CELLS:
        limits = f"{MAX_CONCEPTS:,} concepts and {MAX_CELLS:,} concept labels"
        raise ValueError(f"{table.name} is past the limits of {limits}. Choose some in concepts=.")
    if len({concept.name for concept in concepts}) < len(concepts):
        raise ValueError(f"Two columns of {table.name} give concepts of one name; rename one.")
    found = {}
    for column, reading in readings.items():
        notes = [f"Column {column!r} {reading.meaning}."] if reading.meaning else []
        if markers := sorted(set(table.columns[column]) - {"", *reading.values}):
            notes.append(f"In column {column!r}, {quoted(markers)} counts as missing.")
        found[column] = Column(reading.concepts, _labels(table.columns[column], reading), notes)
    return found


def _order(table: Table, column: str) -> list[str] | None:
    """An ordered Categorical's levels, unless they say more as numbers or as yes and no."""
    levels = [level for level in table.orders.get(column, ()) if not table.is_missing(level)]
    return levels if len(levels) > 2 and not all_numbers(levels) else None


def _labels(cells: Sequence[str], reading: Reading) -> torch.Tensor:
    positions, distinct = pd.factorize(np.array(cells, object))
    labels = np.zeros((len(distinct), len(reading.concepts)), np.float32)
    for row, cell in zip(labels, distinct, strict=True):
        if isinstance(value := reading.values.get(cell, np.nan), list):
            row[value] = 1
        else:
            row[:] = value
    return torch.from_numpy(labels[positions])


def _why_not(table: Table, column: str, target: str) -> str | None:
    """Why a column is no concept, if it is not."""
    cells = table.present(column)
    filled = [cell for cell in table.columns[column] if cell in cells]
    levels = set(map(fold, cells))
    if not cells:
        return "is empty"
    if holds_files(table, column):
        return "holds file names"
    if _copies(table, column, target):
        return "repeats the target"
    if is_form_state(table, column):
        return "says whether a form is complete"
    yes_or_no = levels <= ANSWERS or is_ticked(table, column)
    for reason, names in NOT_CONCEPTS.items():
        # A yes/no column called 'no' or 'has notes' is a concept all the same.
        exempt = yes_or_no and "split" not in reason and not NEVER_ASKED.match(column)
        if re.fullmatch(names, words(column)) and not exempt:
            return reason
    if all(DATE.fullmatch(cell) for cell in cells):
        return "holds dates"
    if yes_or_no or column in table.orders:
        return None
    if 2 * table.count(column, {*filter(NUMBER_LIKE.fullmatch, cells)}) > len(filled):
        return "counts the rows" if _counts_rows(filled, levels) else None
    if len(levels) == 1:
        return f"has only the value {quoted([min(cells)])}"
    levels = set(map(fold, chain(*listed_values(cells).values()))) or levels
    mostly_unique = len(levels) > min(len(filled) - 1, max(MAX_GRADES, len(filled) / 2))
    if mostly_unique or len(levels) > MAX_LEVELS or max(map(len, levels)) > LONGEST_LEVEL:
        return f"looks like identifiers or free text, with {len(levels):,} different values"
    return None


def _counts_rows(filled: list[str], levels: set[str]) -> bool:
    if len(levels) <= MAX_GRADES or not all(level.isdecimal() for level in levels):
        return False
    numbers = np.array([float(fold(cell)) for cell in filled])
    restarts = sum(np.diff(numbers) != 1)  # each of a folder's tables may start its count again
    return restarts < 3 or len(levels) == len(filled) == np.ptp(numbers) + 1


def _copies(table: Table, column: str, target: str) -> bool:
    """Whether a column is the target under other names."""
    pairs = table.pairs(column, target)
    if any(len(set(values)) < len(pairs) for values in zip(*pairs, strict=True)):
        return False
    if all(cell == label for cell, label in pairs):
        return True
    # Any telling yes/no concept pairs off with two classes, and any measurement with an amount.
    named_so = {*TARGET_NAMES, words(target)} & set(words(column).split())
    measured = not all(value.is_integer() for value in table.numbers(column).values())
    return bool(named_so) or (2 < len(pairs) <= len(table) / 2 and not measured)


def _read(table: Table, column: str, kind: str | Sequence[object] | None) -> Reading:
    cells = table.present(column)
    if kind is not None and not isinstance(kind, str):
        return _ranked(table, column, cells, [str(level) for level in kind])
    if kind in (None, "multiple") and (lists := listed_values(cells, kind == "multiple")):
        vectors = {c for c, v in lists.items() if len(set(v)) < len(v) and all_numbers(v)}
        advice = "Vectors must be equally long. Give each place a column, or list it in ignore=."
        table.refuse(column, vectors, "is a vector, and not a list of what is present", advice)
        return _levels(table, column, lists, "multiple")
    if kind == "categorical":
        return _levels(table, column, {cell: [cell] for cell in cells}, kind)
    advice = "Make columns of it with pandas.json_normalize, or list it in ignore=."
    table.refuse(column, {*filter(is_record, cells)}, "is JSON that cannot be made columns", advice)
    numbers = {cell: value for cell, value in table.numbers(column).items() if cell in cells}
    truths = {cell: float(fold(cell) in YES) for cell in cells if fold(cell) in YES | NO}
    truths |= {cell: float(value > 0) for cell, value in numbers.items() if value in (-1, 0, 1)}
    advice = f"Correct it, list it in missing=, or give kinds={{{column!r}: 'categorical'}}."
    if kind is None and len(truths) == len(cells) and {-1, 0} <= set(numbers.values()):
        unclear = {cell for cell, value in numbers.items() if value == -1}
        table.refuse(column, unclear, "beside 0 may mean no, unknown or a grade", advice)
    if kind in (None, "binary") and len(truths) == len(cells):
        return Reading([Concept(column)], truths)
    if kind is None and len(numbers) == len(cells) and set(numbers.values()) == {1, 2}:
        # Questionnaires disagree on which is yes, so the concept's name keeps the code.
        return _levels(table, column, {cell: [f"{n:g}"] for cell, n in numbers.items()}, kind)

    def mostly(values: Mapping[str, float]) -> bool:
        most = 2 * table.count(column, values) > table.count(column, cells)
        return most and len(set(values.values())) > 1

    numeric = len(numbers) == len(cells) or mostly(numbers)
    if kind in ("ordinal", "continuous") or (kind is None and numeric):
        if kind == "ordinal":
            advice = f"List the levels in order, as in kinds={{{column!r}: ['low', 'high']}}."
        table.refuse(column, cells - set(numbers), "is not a number", advice)
        distinct = set(numbers.values())
        _refuse_codes(table, column, numbers, kind)
        graded = len(distinct) <= MAX_GRADES and all(value.is_integer() for value in distinct)
        ordinal = graded if kind is None else kind == "ordinal"
        concept = Concept(column, "ordinal" if ordinal else "continuous")
        return Reading([concept], numbers, f"is read as {concept.kind} numbers")
    # A word beside only one answer is likelier a slip than a level, unless that is F as in F and M.
    answers = numbers | {cell: value for cell, value in truths.items() if len(cell) > 1}
    strays = cells - set(numbers) - set(truths)
    if kind is None and len(set(answers.values())) == len(set(map(fold, strays))) == 1:
        table.refuse(column, strays, "is neither yes, no nor a number", advice)
    if mostly(truths) or (kind == "binary" and len(set(map(fold, cells))) != 2):
        table.refuse(column, cells - set(truths), "is neither yes nor no", advice)
    return _levels(table, column, {cell: [cell] for cell in cells}, kind)


def _refuse_codes(table: Table, column: str, numbers: dict[str, float], kind: str | None) -> None:
    if codes := unknown_codes(set(numbers.values()), kind):
        # missing= replaces the usual markers, so the advice keeps those that are in use.
        used = (set(cells) - table.present(name) - {""} for name, cells in table.columns.items())
        missing = [*codes, *sorted(set().union(*used))]
        scale = set(numbers.values()) - set(codes)
        problem = f"beside values from {min(scale):g} to {max(scale):g} may be a code for unknown"
        advice = f"If it is, give missing={missing}; if not, kinds={{{column!r}: 'continuous'}}."
        table.refuse(column, {c for c, n in numbers.items() if n in codes}, problem, advice)


def _levels(table: Table, column: str, lists: Mapping[str, list[str]], kind: str | None) -> Reading:
    """A concept for each level. ``lists`` has the levels that each cell names."""
    names = spellings(item for cell in table.columns[column] for item in lists.get(cell, ()))
    levels = in_order(names.values())
    if column not in table.named("kinds"):
        odd = dict.fromkeys(slips(levels), "differs from another value only in its punctuation")
        if table.options.missing:
            odd |= {name: "is not listed in missing=" for name in levels if fold(name) in MISSING}
        for level, problem in odd.items():
            cells = {cell for cell, items in lists.items() if level in map(names.get, items)}
            advice = "Correct it, list it in missing=, or keep it by giving the kind in kinds=."
            table.refuse(column, cells, problem, advice)
    positions = {level: position for position, level in enumerate(levels)}
    values = {cell: [positions[names[item]] for item in items] for cell, items in lists.items()}
    if len(levels) < 2:
        return Reading([Concept(": ".join([column, *levels]))], values)
    if len(levels) == 2 and kind in (None, "binary"):
        concept = Concept(f"{column}: {levels[1]}", levels=tuple(levels))
        meaning = f"is 1 for {levels[1]!r} and 0 for {levels[0]!r}"
        return Reading([concept], {cell: value for cell, (value,) in values.items()}, meaning)
    own: Any = "binary" if kind == "multiple" else "categorical"
    concepts = [Concept(f"{column}: {level}", own, column) for level in levels]
    listing = "lists several values in a cell, and " if kind == "multiple" else ""
    return Reading(concepts, values, f"{listing}gives a concept for each of {quoted(levels)}")


def _ranked(table: Table, column: str, cells: set[str], levels: list[str]) -> Reading:
    ranks = {fold(level): rank for rank, level in enumerate(levels)}
    if len(ranks) < max(2, len(levels)):
        raise ValueError(f"kinds[{column!r}] must list two or more levels, each once.")
    strays = {cell for cell in cells if fold(cell) not in ranks}
    table.refuse(column, strays, "is not a listed level", f"kinds= lists {quoted(levels, 30)}.")
    # A listed level is never missing, even if it is called 'NA'.
    values = {cell: ranks[fold(cell)] for cell in set(table.columns[column]) if fold(cell) in ranks}
    concept = Concept(column, "ordinal", levels=tuple(levels))
    return Reading([concept], values, f"counts {quoted(levels)} as 0, 1, ...")
