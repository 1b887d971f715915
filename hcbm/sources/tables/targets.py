"""The target column, as class names or as numbers."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import compress

from hcbm.data.labels import unknown_codes
from hcbm.sources.tables.cells import (
    MISSING,
    NO,
    TICKS,
    YES,
    all_numbers,
    fold,
    in_order,
    quoted,
    slips,
    spellings,
    tidy,
)
from hcbm.sources.tables.lists import listed_values
from hcbm.sources.tables.table import Table

FEW_VALUES = 10
THOUSANDS = re.compile(r"[+-]?\d{1,3}[.,]000$")
MARKED, UNMARKED = YES | TICKS - NO | {"1"}, NO | {"", "0", "-1"}


def one_target(table: Table) -> Table:
    """Put columns that each mark one class together, as one column of class names."""
    names = table.options.target
    if len(names) == 1 and fold(names[0]) not in map(fold, table.columns):
        names = names[0].split(",")  # as lists are typed on the command line
    if len(names) < 2:
        return table
    columns, certain = dict(table.columns), table.without_asides()
    classes = list(dict.fromkeys(table.find("target", name) for name in names))
    marks = []
    for column in classes:
        folded = {cell: fold(cell) for cell in set(columns[column])}
        strays = {cell for cell in folded if folded[cell] not in MARKED | UNMARKED}
        certain.refuse(column, strays, "is not a mark", "Write 1 or X, and 0 or nothing.")
        marks.append([folded[cell] in MARKED for cell in columns.pop(column)])
    target = f"{classes[0]} to {classes[-1]}"
    columns[target] = [" and ".join(compress(classes, row)) for row in zip(*marks, strict=True)]
    options = replace(table.options, target=[target], task="classification")
    table = replace(table, columns=columns, options=options)
    unclear = {*columns[target]} - {*classes} if options.classes is None else set()
    advice = "Mark one class a row, or list the classes in classes= to leave such rows out."
    table.without_asides().refuse(target, unclear, "is not one class", advice)
    return table


def is_regression(table: Table, column: str) -> bool:
    """Yes for many values with fractions. Many rare whole numbers could be either, so ask."""
    if table.options.task is not None or table.options.classes is not None:
        return table.options.task == "regression"
    numbers = table.numbers(column)
    counts = Counter(numbers[cell] for cell in table.columns[column] if cell in numbers)
    if 2 * counts.total() <= len(table):
        return False
    if not all(value.is_integer() for value in counts):
        return len(counts) > min(FEW_VALUES, len(table) / 2)
    if len(counts) > FEW_VALUES and min(counts.values()) < 3:
        raise ValueError(
            f"{table.name}, column {column!r}: its {len(counts):,} whole numbers could be classes "
            "or amounts. Give task='classification' or task='regression'."
        )
    return False


def read_amounts(table: Table, column: str) -> list[float]:
    if table.options.classes is not None:
        raise ValueError("classes= does not apply to regression.")
    numbers = table.numbers(column)
    strays = set(table.columns[column]) - (set(numbers) & table.present(column))
    advice = "Correct or remove the row, or give task='classification'."
    table.refuse(column, strays, "is not a number", advice)
    codes = unknown_codes(set(numbers.values())) if table.options.missing != [] else []
    advice = "Remove the row, or if the value is real, give missing=[]."
    coded = {cell for cell, value in numbers.items() if value in codes}
    table.refuse(column, coded, "lies far from the rest, and may be a code for unknown", advice)
    table.notes.append(f"The target is column {column!r}, a number to predict (regression).")
    return [numbers[cell] for cell in table.columns[column]]


def read_classes(table: Table, column: str, known: list[str]) -> tuple[list[str], list[int]]:
    """The class names, and each row's class: -1 if ``classes=`` leaves it out."""
    cells, asked, notes = table.columns[column], table.options.classes or (), table.notes
    meanings = _meanings(table, column)

    def key(cell: str) -> str:
        return meanings.get(cell) or meanings.get(fold(cell), fold(cell))

    # Asking for both 'a' and 'A' keeps them apart.
    twins = Counter(map(key, set(asked)))
    # Fractions and thousands are written plainly, or '2,000' would be tidied into '2'.
    plain = [v for c, v in meanings.items() if ("." in v and "%" not in c) or THOUSANDS.match(c)]
    names = spellings(cells, [*plain, *known, *(n for n in asked if twins[key(n)] > 1)], key)
    found = set(names.values()) - {""}
    if not asked:
        _check_classes(table, column, names, known)
        order = [*known, *table.orders.get(column, ()), *in_order(found)]
    else:
        chosen = spellings(asked, in_order(found), key)
        if unknown := [name for name in asked if chosen[name] not in found]:
            there = f"column {column!r} of {table.name} has only {quoted(in_order(found), 30)}"
            raise ValueError(f"classes= names {quoted(unknown)}, but {there}.")
        notes.append(f"classes= keeps {len(set(chosen.values()))} of the {len(found)} classes.")
        found, order = set(chosen.values()), [chosen[name] for name in asked]
    if len(found) < 2 and table.options.trained is None:
        raise ValueError(f"{table.name}, column {column!r}: {quoted(found)} is the only class.")

    classes = [name for name in dict.fromkeys(order) if name in found]
    notes.append(f"The target is column {column!r}, with {len(classes):,} classes.")
    if respelt := sorted(cell for cell, name in names.items() if tidy(cell) != tidy(name)):
        notes.append(f"Another spelling does not make a new class, as with {quoted(respelt)}.")
    numbers = {name: position for position, name in enumerate(classes)}
    return classes, [numbers.get(names[cell], -1) for cell in cells]


def _meanings(table: Table, column: str) -> dict[str, str]:
    """Each cell's number, or each folded cell's truth value, if all have one."""
    cells = table.present(column)
    if all_numbers(cells):
        numbers = table.numbers(column)
        # A float cannot tell longer codes apart.
        return {cell: f"{numbers[cell]:.15g}" for cell in cells if len(cell) <= 15}
    folded = set(map(fold, cells))
    letters = {"f", "n"} <= folded or {"t", "y"} <= folded  # initials, rather than answers
    if folded <= YES | NO | {"0", "1"} and not letters:
        return {cell: str(int(cell in YES | {"1"})) for cell in folded}
    return {}


def doubtful_classes(names: Collection[str]) -> dict[str, str]:
    """The names that seem to be no class of their own, each with the reason."""
    found = {name: f"may be a slip for {other!r}" for name, other in slips(names).items()}
    marks = {name for name in names if fold(name) in MISSING} - ({"-"} if "+" in names else set())
    numbers = {int(name): name for name in names if re.fullmatch(r"-?\d+", name)}
    codes = unknown_codes(numbers)
    rest = set(numbers) - set(codes)
    # Among the digits 3, 5 and 9, or among catalogue numbers, a gap is nothing odd.
    counted = bool(rest) and len(rest) > max(rest) - min(rest)
    marks |= {numbers[code] for code in codes if counted or code < 0}
    return found | dict.fromkeys(marks, "may stand for an unknown class")


def _check_classes(table: Table, column: str, names: dict[str, str], known: list[str]) -> None:
    """Refuse what would be learnt as a class, and may be none. ``names`` has each cell's class."""
    advice = "Correct or remove the row, or list the classes to keep as classes=."
    if len(names) == 2 and "" in names:
        advice += " If each class has a column, list those in target=."
    gaps = set(names) - table.present(column) if table.options.missing else {""}
    table.refuse(column, gaps - {*known}, "is not a class", advice)
    found = set(names.values())
    doubts = doubtful_classes(found)
    if table.options.missing is not None:  # which replaces the usual markers
        doubts = {name: why for name, why in doubts.items() if fold(name) not in MISSING}
    if table.options.task is None:
        for name, parts in listed_values(found).items():
            if len(parts) > 1 and (set(parts) <= found or re.search(r"[|;\[]", name)):
                doubts[name] = "lists several classes, and a model predicts one"
    for name in sorted(doubts.keys() - {*known}):
        table.refuse(column, {cell for cell in names if names[cell] == name}, doubts[name], advice)
