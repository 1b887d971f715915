"""The target column, as class names or as numbers."""

import re
from collections import Counter
from dataclasses import replace
from itertools import compress

from hcbm.sources.tables.cells import NO, YES, all_numbers, fold, in_order, quoted, spellings, tidy
from hcbm.sources.tables.table import Table

FEW_VALUES = 10
THOUSANDS = re.compile(r"[+-]?\d{1,3}[.,]000$")
MARKED, UNMARKED = YES | {"1", "x", "×", "✓", "✔"}, NO | {"", "0", "-1"}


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
    strays = set(table.columns[column]) - set(numbers)
    advice = "Correct or remove the row, or give task='classification'."
    table.refuse(column, strays, "is not a number", advice)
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
        _check_unlabelled(table, column, known)
    else:
        chosen = spellings(asked, in_order(found), key)
        if unknown := [name for name in asked if chosen[name] not in found]:
            there = f"column {column!r} of {table.name} has only {quoted(in_order(found), 30)}"
            raise ValueError(f"classes= names {quoted(unknown)}, but {there}.")
        notes.append(f"classes= keeps {len(set(chosen.values()))} of the {len(found)} classes.")
        found = set(chosen.values())
    if len(found) < 2:
        raise ValueError(f"{table.name}, column {column!r}: {quoted(found)} is the only class.")

    classes = [name for name in known if name in found] + in_order(found - set(known))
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


def _check_unlabelled(table: Table, column: str, known: list[str]) -> None:
    """'NA' among words may be a class. Among numbers it is a gap."""
    cells, missing = set(table.columns[column]), table.options.missing
    doubtful = cells - table.present(column) - {"", *known}
    numbered = all(fold(cell).lstrip("-").isdecimal() for cell in cells - doubtful - {""})
    gaps = {""} | (doubtful if numbered or missing is not None else set())
    advice = "Fill it in, remove the row, or list the classes to keep as classes=."
    if len(cells) == 2:
        advice += " If each class has a column, list those in target=."
    table.refuse(column, gaps & cells, "is not a class", advice)
    if doubtful:
        table.notes.append(f"{quoted(sorted(doubtful))} is a class, unless classes= omits it.")
