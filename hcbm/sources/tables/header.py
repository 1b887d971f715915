"""From a file's rows to a table: which row is the header, and which cells lie under each name."""

import re
from itertools import product, takewhile, zip_longest
from pathlib import Path

from openpyxl.worksheet.cell_range import CellRange

from hcbm.data.images import IMAGE_SUFFIX, refuse
from hcbm.sources.tables.cells import fold, quoted, readings, words
from hcbm.sources.tables.files import TOP_ROWS, Row, read_rows
from hcbm.sources.tables.options import Options
from hcbm.sources.tables.roles import IMAGE_NAME
from hcbm.sources.tables.table import Table, name_columns

TOTAL = re.compile(r"(grand |sub ?)?totals?|sum|mean|average")
NAMES_ROWS = re.compile(r"image|img|file|path|pic|photo|scan|slide|name|\bid\b")


def read_table(path: Path, name: str, options: Options, notes: list[str]) -> Table:
    rows, separator, merges = read_rows(path, options, notes)
    numbered = dict(rows)
    for area in merges:  # a merged area keeps its value only in its first cell
        _fill(numbered, area, [area.min_col - 1])
    start = _header_position(name, rows, options)
    (header_row, header), body = rows[start], rows[start + 1 :]
    if start:
        notes.append(f"The header of {name} is in row {header_row}; what is above it is skipped.")
    data = {row: cells for row, cells in body if cells != header and not _is_remark(cells)}
    if not data:
        advice = "A table needs an image and a target column; separator= says what divides them"
        raise ValueError(f"{name} has no rows of data under {quoted(header)}. {advice}.")
    if separator and _lacks_first_name(header, [*data.values()], separator, options):
        notes.append(f"The header of {name} has no name for the first column.")
        header = ["" if any(IMAGE_NAME.fullmatch(words(t)) for t in header) else "image", *header]
    if separator:
        _check_lengths(name, header, data, separator)
    for area in merges:  # only data is filled sideways, so that a merged title stays one cell
        columns = range(area.min_col, area.max_col)
        in_header = area.min_row <= header_row <= area.max_row
        if in_header and any(any(cells[area.min_col : area.max_col]) for cells in data.values()):
            advice = "Unmerge it and name each column, or give the row that does as header_row="
            raise ValueError(f"{name}: the merged header {area} covers several columns. {advice}.")
        _fill(data, area, [column for column in columns if any(header[column : column + 1])])
    stacked = zip_longest(header, *(cells for _, cells in body), fillvalue="")
    named = name_columns(f"{name}, row {header_row}", stacked)
    places = [(name, row) for row, _ in body]
    asides = {place for place in places if place[1] not in data}
    return Table(name, named, places, options, notes, {separator}, asides)


def _is_remark(cells: list[str]) -> bool:
    first, *rest = filter(None, cells)
    remark = not rest or TOTAL.fullmatch(words(first))
    return bool(remark) and not any(map(IMAGE_SUFFIX.search, cells))


def _header_position(name: str, rows: list[Row], options: Options) -> int:
    """The fullest row above the first image, preferring one that names the target."""
    if not rows:
        raise ValueError(f"{name} is empty.")
    if options.header_row is not None:
        if options.header_row not in dict(rows):
            raise ValueError(f"Row {options.header_row} of {name}, the header_row, is blank.")
        return [*dict(rows)].index(options.header_row)
    filled = ([*filter(None, cells)] for _, cells in rows[:TOP_ROWS])
    top = [*takewhile(lambda row: len(row) < 2 or not any(map(IMAGE_SUFFIX.search, row)), filled)]
    if not top:
        problem = "looks like data, as it names an image. Add a header that names the columns"
        raise ValueError(f"{name}, row {rows[0][0]}: the first row {problem}, or give header_row=.")
    best = max(top, key=lambda cells: (options.names_target(cells), len(cells)))
    # Where images have no extension, a row of data can be the fullest, or hold the target's name.
    wordy = [cells for cells in top if not any(map(readings, cells))]
    if best not in wordy or not options.names_target(best):
        above = top[: top.index(best)]
        best = next((c for c in above if c in wordy and len(c) >= max(2, len(best) - 1)), best)
    return top.index(best)


def _lacks_first_name(
    header: list[str], data: list[list[str]], separator: str, options: Options
) -> bool:
    """Whether the header leaves out a first column of row numbers, as R does, or of images."""
    width = max(position for position, title in enumerate(header, 1) if title)
    firsts, lasts = {row[0] for row in data}, {"".join(row[width:]) for row in data}
    if not any(lasts) or any(len(row) <= width or any(row[width + 1 :]) for row in data):
        return False
    if all(first.isdecimal() for first in firsts) and len(header) == width:
        return len(firsts) == len(data)
    if NAMES_ROWS.search(words(header[0])) or fold(header[0]) == fold(options.image or ""):
        return False
    # A separator at the header's end may stand for a last column without a name.
    sure = len(header) == width or separator == " " or lasts <= {row[width - 1] for row in data}
    return sure and (len(firsts) == len(data) or all(map(IMAGE_SUFFIX.search, firsts)))


def _check_lengths(name: str, header: list[str], data: dict[int, list[str]], mark: str) -> None:
    """Refuse cells beyond the header, since those before them may be in the wrong columns."""
    # A run of spaces is one separator, so a blank cell leaves no trace.
    width = len([*filter(None, header[1:])]) + 1 if mark == " " else len(header)
    problems = [
        f"{name}, row {row}: {quoted(cells[width:])} is beyond the header's last column."
        for row, cells in data.items()
        if any(cells[width:])
    ]
    refuse(problems, "Put quotes around a value that has the separator in it, or give separator=.")
    short = [row for row, cells in data.items() if mark == " " and not any(cells[width - 1 :])]
    problems = [f"{name}, row {row}: there are fewer cells than columns." for row in short]
    refuse(problems, "Where spaces are the separator, write NA for a missing value.")


def _fill(rows: dict[int, list[str]], area: CellRange, columns: list[int]) -> None:
    value = "".join(rows.get(area.min_row, [])[area.min_col - 1 : area.min_col])
    for row, column in product(range(area.min_row, area.max_row + 1), columns):
        if cells := rows.get(row):
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value
