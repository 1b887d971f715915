"""A split that comes with the data is used, or the call refuses. It is never drawn over."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hcbm.data.images import refuse
from hcbm.sources.tables.cells import NO, YES, fold, quoted, split_in, split_name, words
from hcbm.sources.tables.roles import Roles, flagged_split
from hcbm.sources.tables.sources import LABEL_SUFFIXES, files_in
from hcbm.sources.tables.table import Table

ANEW = "split=False draws a new one"
AS_COLUMN = "load a DataFrame with a column 'split' (see 'Splits' in the manual)"
SPLIT_COLUMN = re.compile(r"(.* )?split( ?\d+)?|((cv|k|strat) ?)?fold( id)?|partition")
SPLIT_WORD = r"train(ing|val)?|test(ing)?|val(id(ation)?)?|splits?|partitions?|folds?"
LIST_WORD = r"lists?|set|ind(ex|exes|ices)|images?|files?|ids?|names?|labels?|data|eval|official"


def read_flags(table: Table, column: str) -> list[str | None]:
    """Splits from yes-or-no columns, such as ``is_train``. The unmarked rows are the rest."""
    flags = [name for name in table.columns if flagged_split(table, name)]
    flags = [name for name in flags if name not in table.named("ignore")]
    marked = {name: [fold(cell) in {*YES, "1"} for cell in table.columns[name]] for name in flags}
    named = {flagged_split(table, name) for name in flags}
    rest = "train" if "train" not in named else "test" if "test" not in named else "val"
    splits, problems = [], []
    for row in range(len(table)):
        own = [flagged_split(table, name) for name in flags if marked[name][row]]
        blank = any(fold(table.columns[name][row]) not in {*NO, "0"} for name in flags)
        if len(own) > 1 or (not own and (blank or rest in named)):
            problems.append(f"{table.where(row, column)}: {quoted(flags)} must give one split.")
        splits.append(own[0] if own else rest)
    if splits.count("val") > splits.count("train"):  # 'is_valid' can mean "usable"
        problems.append(f"In {table.name}, column {column!r} leaves most rows for validation.")
    refuse(problems, f"Correct the table, or if this is no split, give ignore={flags}.")
    return splits


def split_folders(table: Table, roles: Roles, names: Sequence[str]) -> list[str] | None:
    """Each image's split, if the images lie in folders that are named for two splits or more."""
    folders = [name.rpartition("/")[0] for name in names]
    classes = set(map(fold, table.columns[roles.target]))  # 'train' may be a vehicle
    homes = {
        folder: {split_in(part) for part in folder.split("/") if fold(part) not in classes} - {None}
        for folder in set(folders)
    }
    if len(set().union(*homes.values())) < 2:
        return None
    problems = [
        f"{table.where(row, roles.image)}: {names[row]!r} is not in one split's folder, as others."
        for row, folder in enumerate(folders)
        if len(homes[folder]) != 1
    ]
    refuse(problems, f"To keep the folders' split, {AS_COLUMN}; {ANEW}.")
    table.notes.append("The splits are the folders that the images lie in.")
    return [str(*homes[folder]) for folder in folders]


def refuse_unread(table: Table, roles: Roles, folder: Path | None, read: Collection[str]) -> None:
    """Refuse to draw a test set where a column or a file seems to give one."""
    spoken_for = {*roles, *table.reserved()}
    for column in table.columns:
        varies = column not in spoken_for and len(table.present(column)) > 1
        if varies and SPLIT_COLUMN.fullmatch(words(column)):
            raise ValueError(
                f"In {table.name}, column {column!r} seems to give a split, in codes. To keep it, "
                f"translate them and {AS_COLUMN}; {ANEW}. If it is a concept, name it in kinds=."
            )
    files = _split_files(folder.resolve(), roles.target, read) if folder else ()
    if unread := [name for name in files if name not in read]:
        raise ValueError(
            f"Beside {table.name}, {quoted(unread)} seem to give a split. To keep it, give the "
            f"folder if it has a table for each split, or else {AS_COLUMN}; {ANEW}."
        )


def _split_files(folder: Path, target: str, read: Collection[str]) -> Iterator[str]:
    """Files named for splits, or in a neighbouring split's folder, relative to ``folder``."""
    near = sorted({*folder.glob("*"), *folder.parent.glob("*")} - {folder})
    lists = [place for place in near if re.fullmatch("(?i)splits?|eval|imagesets", place.name)]
    others = [place for place in near if split_name(place.name) and split_name(folder.name)]
    training_only = "train" in {split_name(folder.name), *(split_in(Path(f).stem) for f in read)}
    for place in (folder, *lists, *others):
        files = files_in(place, LABEL_SUFFIXES)
        several = len({split_in(file.stem) for file in files} - {None}) > 1
        for file in files:
            named = _names_a_list(file.stem) or (several and split_in(file.stem))
            # A contest's test table has no labels, so the test set must come from the training one.
            if (named or place in others) and not (training_only and _lacks(file, target)):
                yield Path(os.path.relpath(file, folder)).as_posix()


def _names_a_list(stem: str) -> bool:
    """As ``test_list`` does, and ``test_predictions`` does not."""
    name = "".join(re.findall("[a-z]", words(stem)))
    return bool(re.search(SPLIT_WORD, name) and re.fullmatch(f"({SPLIT_WORD}|{LIST_WORD})+", name))


def _lacks(file: Path, column: str) -> bool:
    with file.open(encoding="utf-8", errors="ignore") as text:
        return file.suffix == ".csv" and fold(column) not in fold(text.readline(100_000))
