"""From a CSV, TSV or xlsx file to numbered rows of text."""

import codecs
import csv
import io
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import openpyxl

from hcbm.data.images import IMAGE_SUFFIX
from hcbm.data.tables.cells import clean, fold, quoted, words
from hcbm.data.tables.options import Options

Row = tuple[int, list[str]]  # with its number as an editor shows it

WORKBOOKS = (".xlsx", ".xlsm")
TARGET_NAMES = ("label", "class", "target")
MAX_BYTES = 500_000_000
MAX_ROWS = 1_000_000
MAX_CONCEPTS = 5_000
MAX_CELLS = 100_000_000
TOP_ROWS = 50  # in which the header is looked for

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
WESTERN = set("àáâãäåæçèéêëíîïñóôõöøúûüßœÄÅÆÉÖØÜµ°±×²³€£–—’“”…\xa0")


def read_rows(path: Path, options: Options, notes: list[str]) -> tuple[list[Row], str]:
    """The rows that are not blank, and the separator if there is one."""
    workbook = path.suffix.lower() in WORKBOOKS
    for name in ("separator", "encoding") if workbook else ("sheet",):
        if getattr(options, name) is not None:
            kind = "a workbook" if workbook else "a text file"
            raise ValueError(f"{name}= does not apply to {path.name}, which is {kind}.")
    _check_size(path, path.stat().st_size)
    if workbook:
        return _read_workbook(path, options, notes), ""
    return _read_text(path, options, notes)


def names_target(cells: Sequence[str], options: Options) -> bool:
    """Whether a row has the target's name in it, as the header does."""
    if options.target is not None:
        return fold(options.target) in map(fold, cells)
    return any(words(cell) in TARGET_NAMES for cell in cells)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path.name} holds {size:,} bytes; the limit is {MAX_BYTES:,}.")


def _filled(path: Path, rows: Iterable[Row]) -> list[Row]:
    kept, cells = [], 0
    for row, raw in rows:
        if any(cleaned := [sys.intern(clean(cell)) for cell in raw]):
            kept.append((row, cleaned))
            cells += len(raw)
        if len(kept) > MAX_ROWS + TOP_ROWS or cells > MAX_CELLS:
            limits = f"{MAX_ROWS:,} rows and {MAX_CELLS:,} cells"
            raise ValueError(f"{path.name} is past the limits of {limits}.")
    return kept


def _read_text(path: Path, options: Options, notes: list[str]) -> tuple[list[Row], str]:
    text = _decode(path, options.encoding, notes).lstrip("\ufeff")
    separator = options.separator
    if declared := re.match(r'"?sep=([^"\r\n])[^\r\n]*', text, re.IGNORECASE):
        separator, text = separator or declared[1], text[declared.end() :]

    def fit(candidate: str) -> tuple[bool, int]:
        top = [cells for _, cells in islice(_parse(text[:50_000], candidate), TOP_ROWS)]
        top = [cells for cells in top if len(cells) > 1]
        alike = max(Counter(map(len, top)).values(), default=0)
        return any(names_target(cells, options) for cells in top), alike

    separator = separator or max("\t;|, ", key=fit)
    return _filled(path, _closed_quotes(path, text, separator)), separator


def _parse(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    start = 1
    for cells in reader:
        yield start, cells
        start = reader.line_num + 1


def _closed_quotes(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Refuse an open quote, which would swallow the rows after it without a word."""
    row = width = 0
    try:
        # The text has no NUL, so a last row of one is in a cell only if a quote is still open.
        for row, cells in _parse(text + "\n\0", separator):
            if cells == ["\0"]:
                return
            width = max(width, len(cells))
            for cell in (cell for cell in cells if "\n" in cell or "\r" in cell):
                lines = re.split(r"[\r\n]+", cell)
                # A second stray quote closes the first, with whole rows between them.
                separators = cell.count(separator) + len(cells) - 1
                parts = [part for line in lines for part in line.split(separator)]
                holds_rows = separators == len(lines) * (width - 1) or any(
                    map(IMAGE_SUFFIX.search, parts)
                )
                if cell.endswith("\0") or (separator in cell and holds_rows):
                    problem = f"the quote before {quoted(lines[:1])} is never closed in its row"
                    raise ValueError(f"{path.name}, row {row}: {problem}.")
            yield row, cells
    except csv.Error as error:
        raise ValueError(f"{path.name}, row {row + 1}: {error}. Is a quote left open?") from error


def _decode(path: Path, encoding: str | None, notes: list[str]) -> str:
    content = path.read_bytes()
    guess = encoding or _guess_encoding(content)
    try:
        text = content.decode(guess)
    except LookupError as error:
        raise ValueError(f"encoding must be a name such as 'cp1252', not {guess!r}.") from error
    except UnicodeDecodeError as error:
        row = content.count(b"\n", 0, error.start) + 1
        problem = f"is not {guess} text. Save it as CSV UTF-8 or xlsx, or give encoding="
        raise ValueError(f"{path.name}, row {row}: the file {problem}.") from error
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        problem = "a NUL byte shows that this is not plain text. Save it as CSV, TSV or xlsx"
        raise ValueError(f"{path.name}, row {row}: {problem}.")
    if encoding is None and not guess.startswith("utf"):
        notes.append(f"{path.name} is not UTF-8, and is read as {guess}; encoding= changes that.")
    return text


def _guess_encoding(content: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    if b"\0" in content:  # UTF-16 without its mark, or not text at all
        even, odd = content[:2000:2].count(0), content[1:2000:2].count(0)
        if max(even, odd) < 10 * (min(even, odd) + 1):
            return "latin-1"
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        pass
    else:
        return "utf-8"
    # A few accents among ASCII are too little for statistics, and are nearly always Western.
    runs = set(re.findall(rb"[\x80-\xff]+", content))
    for encoding in ("cp1252", "mac_roman", "cp850"):
        if all(len(run) < 3 and set(run.decode(encoding, "replace")) <= WESTERN for run in runs):
            return encoding
    matches = charset_normalizer.from_bytes(content)
    if max(map(len, runs)) < 3 and any("cp1252" in each.could_be_from_charset for each in matches):
        return "cp1252"
    best = matches.best()
    return best.encoding if best else "cp1252"


def _read_workbook(path: Path, options: Options, notes: list[str]) -> list[Row]:
    # openpyxl warns of the styles and extensions that it drops, none of which hold values.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
            with (
                closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
                closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
            ):
                name = _choose_sheet(path, values, options)
                if len(values.worksheets) > 1:
                    notes.append(f"Of {path.name}, only the sheet {name!r} is read.")
                return _filled(path, _computed_rows(path, values[name], formulas[name]))
        except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
            problem = "is damaged, locked by a password, or not an xlsx workbook"
            raise ValueError(f"{path.name} {problem} ({error}).") from error


def _choose_sheet(path: Path, workbook: Any, options: Options) -> str:
    sheets = workbook.worksheets
    if options.sheet is not None:
        chosen = [sheet for sheet in sheets if fold(sheet.title) == fold(options.sheet)]
    else:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        tops = {sheet: list(islice(_sheet_rows(sheet), TOP_ROWS)) for sheet in visible}
        chosen = [s for s, top in tops.items() if any(names_target(row, options) for row in top)]
        with_images = [
            sheet
            for sheet in chosen
            if any(IMAGE_SUFFIX.search(cell) for row in tops[sheet] for cell in row)
        ]
        chosen = with_images or chosen or visible
    if len(chosen) != 1:
        titles = quoted(sheet.title for sheet in sheets)
        raise ValueError(f"{path.name} has the sheets {titles}; give one of them as sheet=.")
    return chosen[0].title


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs record too small a size
    return ([_as_text(value) for value in row] for row in sheet.iter_rows(values_only=True))


def _computed_rows(path: Path, values: Any, formulas: Any) -> Iterator[Row]:
    """Refuse a formula with no stored result, which would pass for a blank cell."""
    values.reset_dimensions()
    for row, (cells, typed) in enumerate(zip(values, _sheet_rows(formulas), strict=True), 1):
        for cell, text in zip(cells, typed, strict=True):
            if cell.value is None and text.startswith("=") and cell.data_type == "n":
                where = f"{path.name}, cell {cell.coordinate}"
                advice = "Open the workbook in a spreadsheet program and save it"
                raise ValueError(f"{where}: the formula {text!r} has no result. {advice}.")
        yield row, [_as_text(cell.value) for cell in cells]


def _as_text(value: Any) -> str:
    text = "" if value is None else str(value)
    if isinstance(value, float):
        # 1.234 could pass for a thousand, and 1.2340 cannot.
        return re.sub(r"\.\d{3}(?!\d)", r"\g<0>0", text)
    return text
