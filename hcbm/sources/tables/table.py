"""Named columns of text that know which file and row each cell came from."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from hcbm.data.images import refuse
from hcbm.sources.tables.cells import (
    MISSING,
    all_numbers,
    decimal_marks,
    fold,
    quoted,
    readings,
    tidy,
)
from hcbm.sources.tables.options import Options


@dataclass(frozen=True)
class Table:
    """The rows of one file, or of several one after another, and how to read them."""

    name: str
    columns: Mapping[str, Sequence[str]]
    places: list[tuple[str, int]]  # each row's file and number
    options: Options
    notes: list[str]  # shared by every table of one data set
    separators: Collection[str] = ()
    asides: Collection[tuple[str, int]] = ()  # the places that look like remarks or totals
    in_use: Collection[str] = ()  # the columns that may show the decimal mark
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of ordered Categoricals

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in rows])

    def without_asides(self) -> "Table":
        return self.take([row for row, place in enumerate(self.places) if place not in self.asides])

    def where(self, row: int, column: str) -> str:
        file, line = self.places[row]
        return f"{file}, row {line}, column {column!r}"

    def find(self, option: str, name: str) -> str:
        """The column that an option names."""
        for column in self.columns:
            if fold(column) == fold(str(name)):
                return column
        columns = quoted(self.columns, 50)
        raise ValueError(f"{option}= names {name!r}, but {self.name} has only {columns}.")

    def named(self, option: str) -> list[str]:
        """The columns that an option lists."""
        return [self.find(option, name) for name in getattr(self.options, option) or ()]

    def reserved(self) -> set[str]:
        """The columns that the options ignore, or take for concepts."""
        return {*self.named("ignore"), *self.named("concepts"), *self.named("kinds")}

    def is_missing(self, cell: str) -> bool:
        return fold(cell) in self._markers

    def present(self, column: str) -> set[str]:
        """The cells that are neither blank nor a marker of a missing value."""
        cells = set(self.columns[column])
        return {
            cell for cell in cells if not self.is_missing(cell) or (cell == "-" and "+" in cells)
        }

    def count(self, column: str, values: Collection[str]) -> int:
        return sum(cell in values for cell in self.columns[column])

    def pairs(self, column: str, other: str) -> set[tuple[str, str]]:
        """The values of two columns that share a row."""
        pairs = set(zip(self.columns[column], self.columns[other], strict=True))
        return {(fold(first), fold(second)) for first, second in pairs}

    def refuse(self, column: str, values: Collection[str], problem: str, advice: str) -> None:
        """Raise if the column holds any of these values."""
        problems = [
            f"{self.where(row, column)}: {quoted([cell]) if cell else 'a blank cell'} {problem}."
            for row, cell in enumerate(self.columns[column] if values else ())
            if cell in values
        ]
        refuse(problems, advice)

    def numbers(self, column: str) -> dict[str, float]:
        """The number in each of a column's cells that holds one."""
        cells = {cell: found for cell in set(self.columns[column]) if (found := readings(cell))}
        values = {cell: min(found.values()) for cell, found in cells.items()}
        if unclear := {cell for cell, found in cells.items() if len({*found.values()}) > 1}:
            decimal = self.options.decimal
            own = {decimal} if decimal else decimal_marks(cells)
            marks = own or self._decimal_marks
            # Semicolons are the separator where the point marks thousands.
            if not marks and ";" not in self.separators and "," not in "".join(unclear):
                marks = {"."}
            if len(marks) != 1:
                problem = "may have a decimal mark or a thousands separator"
                self.refuse(column, unclear, problem, "Give decimal=',' or decimal='.'.")
            values |= {cell: cells[cell][min(marks)] for cell in unclear}
            example = f"{min(unclear)!r} is read as {values[min(unclear)]:.15g}"
            if not decimal and own != {"."}:
                self.notes.append(f"In column {column!r}, {example}; decimal= changes that.")
        return values

    @cached_property
    def _markers(self) -> set[str]:
        missing = self.options.missing
        return {"", *(MISSING if missing is None else map(fold, missing))}

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return decimal_marks(chain(*filter(all_numbers, map(self.present, self.in_use))))


def name_columns(where: str, stacked: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    """Columns that each start with their title, by that title. Empty ones are dropped."""
    columns: dict[str, list[str]] = {}
    seen: dict[str, str] = {}
    for position, (title, *cells) in enumerate(stacked, 1):
        if title or any(cells):
            title = tidy(title) or f"unnamed {position}"
            if columns.setdefault(seen.setdefault(fold(title), title), cells) != cells:
                raise ValueError(f"{where}: two columns are called {title!r}.")
    return columns


def join(first: Table, second: Table) -> Table:
    """One table after another, with their columns matched by name."""
    titles = {fold(title): title for title in (*second.columns, *first.columns)}
    later = {titles[fold(title)]: cells for title, cells in second.columns.items()}
    columns: dict[str, list[str]] = {title: [] for title in (*first.columns, *later)}
    for table, own in ((first, first.columns), (second, later)):
        if absent := [title for title in columns if title not in own]:
            table.notes.append(f"{table.name} lacks {quoted(absent)}, which count as blank there.")
        for title, cells in columns.items():
            cells += own.get(title, [""] * len(table))
    name, places = f"{first.name} + {second.name}", first.places + second.places
    separators, asides = {*first.separators, *second.separators}, {*first.asides, *second.asides}
    return Table(name, columns, places, first.options, first.notes, separators, asides)
