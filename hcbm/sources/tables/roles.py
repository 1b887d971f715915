"""Which columns hold the image, the target, the split and the group."""

import re
from pathlib import PureWindowsPath
from typing import NamedTuple

from hcbm.data.images import IMAGE_SUFFIX
from hcbm.sources.tables.cells import fold, quoted, split_name, words
from hcbm.sources.tables.options import TARGET_NAMES
from hcbm.sources.tables.table import Table

IMAGE_NAME = re.compile(r"(image|img|file|path|picture|photo)( ?(name|path|file|id))*s?")
NUMBERED = r"( ?(id|no|nr|num|number))?"
GROUP_NAME = re.compile(rf"(group|patient|subject|participant){NUMBERED}")
SPLIT_NAME = re.compile(r"(data ?|sub)?set|part(ition)?|phase|fold|usage|(.* )?split")


class Roles(NamedTuple):
    image: str
    target: str
    split: str | None
    group: str | None


def find_roles(table: Table) -> Roles:
    """Take the options' word, and guess the rest among the columns that are not spoken for."""
    options = table.options
    names = {"image": options.image, "split": options.split, "group": options.group}
    names["target"] = next(iter(options.target), None)
    given = {role: table.find(role, name) for role, name in names.items() if name is not None}
    reserved = {*table.named("ignore"), *table.named("concepts"), *table.named("kinds")}
    for role, column in given.items():
        if column in reserved or [*given.values()].count(column) > 1:
            raise ValueError(f"{column!r} is given as {role}=, and in another option too.")
    free = {name: words(name) for name in table.columns if name not in {*given.values(), *reserved}}

    def choose(role: str, *preferences: list[str]) -> str | None:
        if role in given:
            return given[role]
        for fitting in preferences:
            if len(fitting) > 1:
                problem = f"each of {quoted(fitting)} could be the {role} column"
                raise ValueError(f"In {table.name}, {problem}. Choose one with {role}=.")
            if fitting:
                del free[fitting[0]]
                return fitting[0]
        return None

    def called(names: str | re.Pattern[str], least: int = 0) -> list[str]:
        named = [column for column, name in free.items() if re.fullmatch(names, name)]
        return [column for column in named if len(table.present(column)) >= least]

    target = choose("target", called("|".join(TARGET_NAMES)))
    image = choose("image", _image_columns(table, free))
    if target is None or image is None:
        role, usual = ("target", TARGET_NAMES) if target is None else ("image", ["image"])
        raise ValueError(
            f"{table.name} has no {role} column among {quoted(table.columns, 50)}. "
            f"Call it {' or '.join(map(repr, usual))}, or name it with {role}=."
            + (" If each class has a column, list those in target=." if target is None else "")
            + (" It cannot be in concepts=, kinds= or ignore=." if reserved else "")
        )
    of_splits = [name for name in free if _mostly_splits(table, name)]
    split = choose("split", called("split"), of_splits)
    cases = called(f"case{NUMBERED}", least=3)  # with two values, it tells cases from controls
    cases = [column for column in cases if not _nearly_blank(table, column)]
    group = choose("group", called("group", least=1), called(GROUP_NAME, least=1), cases)
    return Roles(image, target, split, group)


def holds_files(table: Table, column: str) -> bool:
    cells = set(table.columns[column]) - {""}
    return 2 * sum(bool(IMAGE_SUFFIX.search(cell)) for cell in cells) > len(cells)


def _nearly_blank(table: Table, column: str) -> bool:
    """Merged cells leave blanks too when they are saved as text, but never in the first row."""
    cells = table.present(column)
    return table.columns[column][0] not in cells and 2 * table.count(column, cells) < len(table)


def _image_columns(table: Table, free: dict[str, str]) -> list[str]:
    files = [column for column in free if holds_files(table, column)]
    fitting = [column for column in files or free if IMAGE_NAME.fullmatch(free[column])] or files
    # A file's name and its path are one choice, and the path says more.
    tops = [table.columns[column][:20] for column in fitting]
    if len({tuple(fold(PureWindowsPath(cell).name) for cell in top) for top in tops}) == 1:
        return [max(fitting, key=lambda column: len(table.columns[column][0]))]
    return fitting


def _mostly_splits(table: Table, column: str) -> bool:
    cells = set(table.columns[column]) - {""}
    if len(cells) > 20:
        return False
    names = [split_name(cell) for cell in cells]
    if SPLIT_NAME.fullmatch(words(column)):
        return any(names)
    return "train" in names and 2 * names.count(None) < len(names)
