"""What labelling tools and forms write, rewritten as plain columns of answers."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress

import pandas as pd

from hcbm.sources.tables.cells import ANSWERS, TICKS, YES, as_text, clean, fold, quoted, tidy
from hcbm.sources.tables.lists import parsed
from hcbm.sources.tables.table import Table

VECTOR_ITEM = re.compile(r"(?i)-?\d(\.\d*)?|true|false|nan|none|null")
MOST_GRADES = 10  # a vector with more different values is an embedding or the like
EMPTY_BOX = ("", "-", "–", "—")
# REDCap ends each form with its state: in words, or as 0, 1 and 2 in a raw export.
STATES = {"incomplete", "unverified", "complete"}
RAW_REDCAP = re.compile(r"record_id|redcap_\w+|\w+___\w+")


def with_orders(table: Table, frame: pd.DataFrame) -> Table:
    """Keep the order of a DataFrame's ordered Categoricals, which their text has lost."""
    orders = {
        tidy(clean(as_text(title))): [clean(as_text(level)) for level in cells.cat.categories]
        for title, cells in frame.items()
        if getattr(cells.dtype, "ordered", False)
    }
    return replace(table, orders=orders)


def unpacked(table: Table) -> Table:
    """A column for each key of a column of JSON objects, and for each place in one of vectors."""
    options = table.options
    whole = [*options.ignore, *options.kinds, *options.target, options.image or ""]
    for column in table.columns:
        if fold(column) in map(fold, map(str, whole)):
            continue
        cells = {*table.columns[column]} - {""}
        packed = any(cell[0] in "{[(0123456789-" and len(cell) > 2 for cell in cells)
        if packed and (parts := _keys(table, column) or _places(table, column)):
            break
    else:
        return table
    columns: dict[str, Sequence[str]] = {}
    for name, own in table.columns.items():
        new = {part: [*map(parts[part].get, own, [""] * len(own))] for part in parts}
        columns |= new if name == column else {name: own}
    if options.concepts is not None:
        asked = ([*parts] if fold(name) == fold(column) else [name] for name in options.concepts)
        options = replace(options, concepts=[*chain(*asked)])
    if [*parts] != [column]:
        table.notes.append(f"Column {column!r} is read as the columns {quoted(parts)}.")
    return unpacked(replace(table, columns=columns, options=options))


def _keys(table: Table, column: str) -> dict[str, dict[str, str]]:
    """For each key, its value in each cell."""
    cells = table.present(column)
    if not all(cell.startswith("{") for cell in cells):
        return {}
    records = {cell: parsed(cell) for cell in cells}
    if not all(isinstance(record, dict) for record in records.values()):
        return {}
    if {str(value) for record in records.values() for value in record.values()} == {"True"}:
        # Boxes that are not ticked are left out, so the keys are a list.
        return {column: {cell: json.dumps([*record]) for cell, record in records.items()}}
    parts: dict[str, dict[str, str]] = {}
    taken = set(map(fold, table.columns))
    for cell in dict.fromkeys(table.columns[column]):
        for key, value in records.get(cell, {}).items():
            name = tidy(f"{column} {key}" if fold(str(key)) in taken else str(key))
            parts.setdefault(name, {})[cell] = clean(as_text(value))
    return parts


def _places(table: Table, column: str) -> dict[str, dict[str, str]]:
    """For each place in a vector such as [0, 1, 1], its value in each cell."""
    vectors = {}
    for cell in table.present(column):
        bits = re.fullmatch("[01]{3,}", cell)
        vectors[cell] = [*cell] if bits else re.findall(r"[^\s,;|\[\]()]+", cell)
        if len(vectors[cell]) < 2 or not all(map(VECTOR_ITEM.fullmatch, vectors[cell])):
            return {}
    lengths = set(map(len, vectors.values()))
    values = {fold(item.rstrip(".")) for item in chain(*vectors.values())}
    if len(lengths) != 1 or len(values) > MOST_GRADES:
        return {}
    if lengths == {2}:  # 0,1 is a number, and [2, 5] a band
        by_place = values <= ANSWERS and all(cell[0] == "[" for cell in vectors)
    elif all(map(str.isdecimal, vectors)):  # 101 is a number, unless there is an 011
        by_place = any(cell[0] == "0" for cell in vectors)
    else:  # a list of what is present never repeats a value
        by_place = any(len(set(items)) < len(items) for items in vectors.values())
    return {
        f"{column}[{place}]": {cell: re.sub("^None$", "", v[place]) for cell, v in vectors.items()}
        for place in range(lengths.pop() if by_place else 0)
    }


def is_ticked(table: Table, column: str) -> bool:
    """Whether a column holds one mark, such as X or its own name, or else nothing."""
    marks = set(map(fold, table.present(column)))
    one_mark = len(marks) == 1 and marks <= {*TICKS, fold(column)}
    return one_mark and not set(EMPTY_BOX).isdisjoint(table.columns[column])


def with_ticks(table: Table, columns: Sequence[str], binary: Sequence[str]) -> Table:
    """Write 'no' in the empty boxes of a column that has only ticks, or only yes or 1."""
    marks = {column: set(map(fold, table.present(column))) for column in columns}
    only_yes = {column for column in columns if marks[column] <= YES | {"1"}}
    # Where another column has both no and blanks, a blank is not this table's way to say no.
    answered = (c for c in columns if c not in only_yes and marks[c] <= ANSWERS)
    gaps = any("" in table.columns[column] for column in answered)
    rewritten, files = {}, [file for file, _ in table.places]
    for column in columns:
        if is_ticked(table, column) or (column in only_yes and (column in binary or not gaps)):
            cells, ticks = table.columns[column], table.present(column)
            # A file with no tick at all, such as an unlabelled test set, says nothing.
            labelled = set(compress(files, (cell in ticks for cell in cells)))
            rewritten[column] = [
                "yes" if cell in ticks else "no" if cell in EMPTY_BOX and file in labelled else cell
                for cell, file in zip(cells, files, strict=True)
            ]
            if "no" in rewritten[column]:
                table.notes.append(f"In column {column!r}, a blank cell is a no.")
    return replace(table, columns={**table.columns, **rewritten})


def is_form_state(table: Table, column: str) -> bool:
    name = fold(column)
    if name.startswith("complete?"):
        states = STATES
    elif name.endswith("_complete") and any(map(RAW_REDCAP.fullmatch, table.columns)):
        states = {"0", "1", "2"}
    else:
        return False
    return set(map(fold, table.present(column))) <= states


def without_unfinished(table: Table, columns: Sequence[str]) -> Table:
    """Blank the answers in incomplete forms, where 'Unchecked' may mean that nobody looked."""
    rewritten, form, skipped = {}, [], table.named("ignore")
    for column, states in table.columns.items():
        if column in columns:
            form.append(column)
        elif column not in skipped and is_form_state(table, column):
            undone = [fold(state) in ("incomplete", "0") for state in states]
            form = [] if all(undone) else form  # nobody set the state, so it says nothing
            for name in form:
                pairs = zip(table.columns[name], undone, strict=True)
                rewritten[name] = ["" if blank else cell for cell, blank in pairs]
            if form and any(undone):
                rows = f"{sum(undone):,} rows are incomplete by column {column!r}"
                table.notes.append(f"{rows}, so {quoted(form)} count as missing there.")
            form = []
    return replace(table, columns={**table.columns, **rewritten})
