"""Named columns of text that know which file and row each cell came from."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile, zip_longest
from pathlib import Path

from hcbm.data.images import IMAGE_SUFFIX, refuse
from hcbm.data.tables.cells import (
    all_numbers,
    decimal_marks,
    fold,
    number,
    present,
    quoted,
    split_name,
    tidy,
    words,
)
from hcbm.data.tables.files import (
    MAX_ROWS,
    TOP_ROWS,
    WORKBOOKS,
    Row,
    names_target,
    read_rows,
)
from hcbm.data.tables.options import Options

SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
TOTAL = re.compile(r"(grand |sub ?)?totals?|sum|mean|average")


@dataclass(frozen=True)
class Table:
    """The rows of one file, or of several one after another."""

    name: str
    columns: Mapping[str, Sequence[str]]
    places: list[tuple[str, int]]  # each row's file and number
    separators: Collection[str]
    asides: Collection[tuple[str, int]]  # the places that look like remarks or totals
    in_use: Collection[str] = ()  # the columns that may show the decimal mark

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in rows])

    def where(self, row: int, column: str) -> str:
        file, line = self.places[row]
        return f"{file}, row {line}, column {column!r}"

    def find(self, option: str, name: str) -> str:
        """The column that an option names."""
        for column in self.columns:
            if fold(column) == fold(str(name)):
                return column
        columns = quoted(self.columns, 30)
        raise ValueError(f"{option}= names {name!r}, but {self.name} has only {columns}.")

    def refuse(self, column: str, values: Collection[str], problem: str, advice: str) -> None:
        """Raise if the column holds any of these values."""
        problems = [
            f"{self.where(row, column)}: {quoted([cell]) if cell else 'a blank cell'} {problem}."
            for row, cell in enumerate(self.columns[column] if values else ())
            if cell in values
        ]
        refuse(problems, advice)

    def numbers(self, column: str, decimal: str | None, notes: list[str]) -> dict[str, float]:
        """The number in each of a column's cells that holds one."""
        cells, values, unclear = set(self.columns[column]), {}, set()
        for cell in cells:
            point = number(cell, ".")
            comma = number(cell, ",") if "," in cell or "." in cell else point
            if point is not None and comma is not None and point != comma:
                unclear.add(cell)
            elif (value := comma if point is None else point) is not None:
                values[cell] = value
        if unclear:
            own = {decimal} if decimal else decimal_marks(cells)
            marks = own or self._decimal_marks
            # Semicolons are the separator where the point marks thousands.
            if not marks and ";" not in self.separators and "," not in "".join(unclear):
                marks = {"."}
            if len(marks) != 1:
                problem = "may have a decimal mark or a thousands separator"
                self.refuse(column, unclear, problem, "Give decimal=',' or decimal='.'.")
            values |= {cell: number(cell, min(marks)) or 0.0 for cell in unclear}
            example = f"{min(unclear)!r} is read as {values[min(unclear)]:.15g}"
            note = f"In column {column!r}, {example}; decimal= sets the decimal mark."
            if not decimal and own != {"."} and note not in notes:
                notes.append(note)
        return values

    @cached_property
    def _decimal_marks(self) -> set[str]:
        columns = (present(self.columns[column], None) for column in self.in_use)
        return decimal_marks(chain.from_iterable(filter(all_numbers, columns)))


def find_tables(path: Path, notes: list[str]) -> dict[Path, str | None]:
    """The tables to read, each with the split that its name gives it."""
    if path.is_file():
        return {path: None}
    here = _tables_in(path)
    below = [
        table
        for folder in sorted(path.iterdir())
        if folder.is_dir() and split_name(folder.name)
        for table in _tables_in(folder)
    ]
    chosen: dict[Path, str | None] = {}
    for table in here or below:
        named = words(table.stem if here else table.parent.name).split()
        splits = {split_name(word.rstrip("0123456789")) for word in named} - {None}
        if len(splits) == 1:
            chosen[table] = splits.pop()
    if len(chosen) < 2 or len(set(chosen.values())) < len(chosen):
        usual = [table for table in here if table.stem.lower() in ("labels", "metadata")]
        chosen = dict.fromkeys(usual or here or below)
        if len(chosen) != 1:
            found = quoted(str(table.relative_to(path)) for table in chosen) or "no table"
            wanted = "one table (CSV, TSV or xlsx), or one for each of train, val and test"
            raise ValueError(f"{path} holds {found}. Give a table, or a folder with {wanted}.")
    if unread := [table.name for table in here if table not in chosen]:
        notes.append(f"These tables are not read: {quoted(unread)}.")
    return chosen


def read_table(path: Path, name: str, options: Options, notes: list[str]) -> Table:
    rows, separator = read_rows(path, options, notes)
    start = _header_position(name, rows, options)
    header_row, header = rows[start]
    if start:
        notes.append(f"The header of {name} is in row {header_row}; what is above it is skipped.")
    body, asides = rows[start + 1 :], set()
    for row, cells in body:
        first, *rest = filter(None, cells)
        remark = not rest or TOTAL.fullmatch(words(first))
        if (remark and not any(map(IMAGE_SUFFIX.search, cells))) or cells == header:
            asides.add((name, row))
    if len(asides) == len(body):
        advice = "A table needs an image and a target column; separator= says what divides them"
        raise ValueError(f"{name} has no rows of data under {quoted(header)}. {advice}.")
    if separator:
        header = _aligned(name, header, [r for r in body if (name, r[0]) not in asides], separator)

    columns: dict[str, Sequence[str]] = {}
    seen: dict[str, str] = {}
    stacked = zip_longest(header, *(cells for _, cells in body), fillvalue="")
    for position, (title, *cells) in enumerate(stacked, 1):
        if title or any(cells):
            title = tidy(title) or f"unnamed {position}"
            if columns.setdefault(seen.setdefault(fold(title), title), cells) != cells:
                raise ValueError(f"{name}, row {header_row}: two columns are called {title!r}.")
    return Table(name, columns, [(name, row) for row, _ in body], {separator}, asides)


def join(name: str, tables: Sequence[Table], notes: list[str]) -> Table:
    """One table after another, with their columns matched by name."""
    places = [place for table in tables for place in table.places]
    if len(places) > MAX_ROWS:
        raise ValueError(f"{name} has {len(places):,} rows; the limit is {MAX_ROWS:,}.")
    titles: dict[str, str] = {}
    for title in chain.from_iterable(table.columns for table in tables):
        titles.setdefault(fold(title), title)
    columns: dict[str, Sequence[str]] = dict.fromkeys(titles.values(), ())
    for table in tables:
        own = {titles[fold(title)]: cells for title, cells in table.columns.items()}
        if absent := [title for title in columns if title not in own]:
            notes.append(f"{table.name} lacks {quoted(absent)}, which count as blank there.")
        for title, cells in columns.items():
            columns[title] = [*cells, *own.get(title, [""] * len(table))]
    separators = {separator for table in tables for separator in table.separators}
    asides = {place for table in tables for place in table.asides}
    return Table(name, columns, places, separators, asides)


def _tables_in(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    return [file for file in files if file.suffix.lower() in SUFFIXES and file.is_file()]


def _header_position(name: str, rows: list[Row], options: Options) -> int:
    """The fullest row above the first image, preferring one that names the target."""
    if not rows:
        raise ValueError(f"{name} is empty.")
    if options.header_row is not None:
        for position, (row, _) in enumerate(rows):
            if row == options.header_row:
                return position
        raise ValueError(f"header_row is {options.header_row}, but that row of {name} is blank.")

    def is_data(cells: list[str]) -> bool:
        return len(cells) - cells.count("") > 1 and any(map(IMAGE_SUFFIX.search, cells))

    top = list(takewhile(lambda cells: not is_data(cells), (row[1] for row in rows[:TOP_ROWS])))
    if not top:
        problem = f"{quoted(rows[0][1])} looks like data. Add a header that names the columns"
        raise ValueError(f"{name}, row {rows[0][0]}: {problem}, or give header_row=.")
    fits = [(names_target(cells, options), len(cells) - cells.count("")) for cells in top]
    return fits.index(max(fits))


def _aligned(name: str, header: list[str], body: list[Row], separator: str) -> list[str]:
    """Refuse cells beyond the header, since those before them may be in the wrong columns."""
    long = [(row, cells) for row, cells in body if any(cells[len(header) :])]
    row_numbers = {cells[0] for _, cells in body if re.fullmatch(r"\d+", cells[0])}
    if long and len(row_numbers) == len(body) and all(len(c) == len(header) + 1 for _, c in body):
        return ["", *header]  # R leaves the column of row numbers out of the header
    problems = [
        f"{name}, row {row}: {quoted(cells[len(header) :])} is beyond the header's last column."
        for row, cells in long
    ]
    refuse(problems, "Put quotes around a value that has the separator in it, or give separator=.")
    if separator == " ":  # a run of spaces is one separator, so a blank cell leaves no trace
        last = max(position for position, title in enumerate(header) if title)
        short = [row for row, cells in body if not any(cells[last:])]
        problems = [f"{name}, row {row}: there are fewer cells than columns." for row in short]
        refuse(problems, "Where spaces are the separator, write NA for a missing value.")
    return header
