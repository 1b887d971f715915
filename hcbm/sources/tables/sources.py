"""Where the labels come from: files, a DataFrame, or the names of folders."""

import re
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from hcbm.data.images import find_images, refuse
from hcbm.sources.tables.cells import as_text, clean, quoted, split_in, split_name
from hcbm.sources.tables.files import WORKBOOKS
from hcbm.sources.tables.options import Options
from hcbm.sources.tables.table import Table, name_columns

SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
LABEL_SUFFIXES = (*SUFFIXES, ".jsonl", ".json", ".txt", ".parquet", ".mat", ".xls", ".xml")
ONCE_SEEN = re.compile(r"(?i)\.(jpe?g|png|tiff?|bmp|gif|webp|p[bgpn]m|jp2|npz)$")  # by old runs
NOT_CLASSES = {"images", "imgs", "masks", "labels", "annotations", "segmentations"}


def files_in(folder: Path, suffixes: tuple[str, ...], pattern: str = "*") -> list[Path]:
    files = [file for file in sorted(folder.glob(pattern)) if file.suffix.lower() in suffixes]
    return [file for file in files if not file.name.startswith((".", "~$")) and file.is_file()]


def find_tables(path: Path, notes: list[str]) -> dict[Path, str]:
    """The tables to read, each with the split that its name gives it, if any."""
    if path.is_file():
        return {path: ""}
    for suffixes in (SUFFIXES, (".jsonl",)):
        here = files_in(path, suffixes)
        below = [file for file in files_in(path, suffixes, "*/*") if split_name(file.parent.name)]
        if tables := here or below:
            break
    found = {t: s for t in tables if (s := split_in(t.stem if here else t.parent.name))}
    if len(found) < 2 or len(set(found.values())) < len(found):
        usual = [table for table in here if table.stem.lower() in ("labels", "metadata")]
        if len(found := dict.fromkeys(usual or tables, "")) > 1:
            names = quoted(str(table.relative_to(path)) for table in found)
            wanted = "one table, or one for each of train, val and test"
            raise ValueError(f"{path} holds {names}. Give a table, or a folder with {wanted}.")
    if unread := [table.name for table in here if table not in found]:
        notes.append(f"These tables are not read: {quoted(unread)}.")
    return found


def frame_table(frame: pd.DataFrame, name: str, options: Options, notes: list[str]) -> Table:
    """A DataFrame as text, with its index as a column unless that only numbers the rows."""
    options.forbid(name, "header_row", "sheet", "separator", "encoding")
    if frame.empty:
        raise ValueError(f"There are no rows in {name}.")
    if frame.index.name or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    stacked = (
        [clean(as_text(value)) for value in (title, *cells.astype(object).where(cells.notna(), ""))]
        for title, cells in frame.items()
    )
    places = [(name, row) for row in range(len(frame))]
    return Table(name, name_columns(name, stacked), places, options, notes)


def class_folders(path: Path, notes: list[str], release: bool = False) -> pd.DataFrame:
    """A row an image. Its class is the first level of folders that varies and is not the split."""
    files = [file.relative_to(path) for file in find_images(path, every=True)]
    if release:
        files = [file for file in files if ONCE_SEEN.search(file.name)]
    frame = pd.DataFrame({"image": [file.as_posix() for file in files]})
    for names in zip_longest(*(file.parts[:-1] for file in files), fillvalue=""):
        splits = [split_in(name) for name in set(names) - {""}]
        if all(splits) or len(set(splits) - {None}) > 1:
            frame["split"] = frame.get("split", [*map(split_in, names)])
        elif "label" not in frame and len(splits) > 1:
            frame["label"] = names
    others = files_in(path, LABEL_SUFFIXES) + files_in(path, LABEL_SUFFIXES, "*/*")
    unread = quoted(str(file.relative_to(path)) for file in others)
    classes = {name.lower() for name in frame.get("label", ())}
    if not classes or classes & NOT_CLASSES or any(file.suffix in SUFFIXES for file in others):
        advice = f" Give one of {unread}, or a DataFrame made from them." if others else ""
        raise ValueError(f"{path} holds no table, nor just a folder for each class.{advice}")
    loose = frame["image"][(frame.isna() | (frame == "")).any(axis=1)]
    problems = [f"{path}: {image!r} lacks the class or split folder of others." for image in loose]
    refuse(problems, "Move it, or list the images to use in a DataFrame.")
    notes.append("The classes are the names of folders, and there are no concepts.")
    if others:
        notes.append(f"These files are not read: {unread}.")
    return frame
