"""Signs of subjects, and of a published split."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pandas as pd

from hcbm.sources.tables.cells import fold, quoted, split_name, words
from hcbm.sources.tables.concepts import NOT_CONCEPTS
from hcbm.sources.tables.roles import NUMBERED, Roles
from hcbm.sources.tables.sources import LABEL_SUFFIXES, files_in
from hcbm.sources.tables.table import Table

RECIPES = "(see the recipes in the manual's 'Your own data')"
SUBJECT = "patient|person|subject|participant|case|lesion|slide|study|series|specimen|donor|video"
FEWEST_SUBJECTS = 5  # fewer are likelier to be sites, scanners or grades
PATH_IDS = (
    rf"(?i)(?<![a-z])((?:{SUBJECT}|pat|pt|sub)[ _-]?\d+)",  # patient07
    r"([^/]*\d)/",  # A07/left.png
    r"(?:^|/)(?![^/\d]*20\d\d-?[01]\d)([^/\d]*\d[^/ _.-]*)(?:[ _-]|\.\w+\.)[^/]*$",  # A07_2.png
)
IDENTIFIER, SPLIT_COLUMN = NOT_CONCEPTS["is an identifier"], NOT_CONCEPTS["describes a split"]
SPLIT_FILE = re.compile(r"\b(train|test|(val|valid|validation|splits?|partitions?|folds?)\d*\b)")


def leaks(table: Table, roles: Roles, paths: Sequence[Path], splits: list[str]) -> Iterator[str]:
    """Identifiers, in a column or else in the paths, whose images are in several splits."""
    rows = pd.DataFrame({"split": splits, "label": table.columns[roles.target]})
    problem = "each have images in several splits, which flatters the test scores"
    kept = "Splits that the data gives are kept as they are."
    found = False
    for column in table.columns:
        name, cells = words(column), table.columns[column]
        subject = re.fullmatch(rf"(.* )?({SUBJECT}){NUMBERED}( name| code| uid)?", name)
        # A column called just 'lesion' may hold kinds of lesion.
        named = re.fullmatch(IDENTIFIER, name) or (subject and re.search(r"\d", "".join(cells)))
        if column == roles.group or (named and column not in (roles.image, *table.named("ignore"))):
            rows["id"] = pd.Series(cells).map({cell: fold(cell) for cell in table.present(column)})
            if divided := _divided(rows, bool(subject), column == roles.group):
                found, mend = True, f'Where splits are drawn, group="{column}" keeps each together'
                yield f"In column {column!r}, {divided} {problem}. {mend}. {kept}"
    root = os.path.commonpath(paths)
    inside = pd.Series([str(path)[len(root) :].replace(os.sep, "/") for path in paths])
    for pattern in () if found else PATH_IDS:
        rows["id"] = inside.str.extract(pattern, expand=False)
        if divided := _divided(rows, pattern == PATH_IDS[0]):
            mend = f"If they are patients or the like, make them a column for group= {RECIPES}"
            yield f"In the images' paths, {divided} {problem}. {mend}. {kept}"
            return


def _divided(rows: pd.DataFrame, subjects: bool, group: bool = False) -> str:
    """The identifiers in several splits, if they are many and are not just the classes."""
    counts, named = rows.groupby("id").nunique(), rows["id"].count()
    are_classes = len(counts) <= rows["label"].nunique() and (counts["label"] == 1).all()
    small_sets = len(counts) ** 2 >= named and named - len(counts) >= len(rows) / 10
    likely = len(counts) >= FEWEST_SUBJECTS and not are_classes and (subjects or small_sets)
    return quoted(counts.index[counts["split"] > 1], 3) if likely or group else ""


def unread_splits(
    table: Table, roles: Roles, folder: Path | None, read: Collection[str], paths: Sequence[Path]
) -> Iterator[str]:
    """Signs of a published split, in data whose test split was drawn."""
    mend = f"make a DataFrame with a column for split= {RECIPES}"
    if folder and (files := [name for name in _split_files(folder.resolve()) if name not in read]):
        advice = f"To keep theirs, give the folder if it has a table for each split, or else {mend}"
        yield f"A new split is drawn, and {quoted(files)} are not read. {advice}."
    for column in sorted({*table.columns} - {*roles, *table.named("ignore")}):
        if re.fullmatch(rf"{SPLIT_COLUMN}|.* split|partition", words(column)):
            yield f"A new split is drawn, and column {column!r} is not used. To keep it, {mend}."
    homes = {split_name(name) for place in {p.parent for p in paths} for name in place.parts[-3:]}
    if not roles.split and len(read) < 2 and {"train", "test"} <= homes:
        yield f"A new split is drawn for images that lie in split folders. To keep those, {mend}."


def _split_files(folder: Path) -> Iterator[str]:
    """Files named for splits, or for a neighbouring split's folder, relative to ``folder``."""
    near = sorted({*folder.glob("*"), *folder.parent.glob("*")} - {folder})
    lists = [place for place in near if re.fullmatch("(?i)splits?|eval|imagesets", place.name)]
    others = [place for place in near if split_name(place.name) and split_name(folder.name)]
    for place in (folder, *lists, *others):
        for file in files_in(place, LABEL_SUFFIXES):
            if place in others or SPLIT_FILE.search(words(file.stem)):
                yield Path(os.path.relpath(file, folder)).as_posix()
