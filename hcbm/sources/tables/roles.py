"""Which columns hold the image, the target, the split and the subjects."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath

from hcbm.data.images import IMAGE_SUFFIX
from hcbm.sources.tables.cells import ANSWERS, fold, quoted, split_name, words
from hcbm.sources.tables.options import TARGET_NAMES
from hcbm.sources.tables.table import Table

IMAGE_NAME = re.compile(r"(image|img|file|path|picture|photo)( ?(name|path|file|id))*s?")
NUMBERED = r"( ?(id|no|nr|num|number))?"
GROUP_NAME = re.compile(rf"(group|patient|subject|participant){NUMBERED}")
INDIVIDUAL = "patient|subject|participant|donor|volunteer|individual|mrn|mouse|rat"
ITEM = "person|slide|video|clip"
OF_KINDS = "animal|case|specimen|study|exam|series|scan|track"  # words there are kinds of them
FINDING = "lesion|nodule"  # and small numbers or letters there are counts or grades
SUBJECT = f"{INDIVIDUAL}|{ITEM}|{OF_KINDS}|{FINDING}"
SUBJECT_NAME = re.compile(rf"(.* )?({SUBJECT})({NUMBERED}|( instance)? ?(name|code|uid))")
FEWEST_SUBJECTS = 5  # fewer are likelier to be sites, scanners or grades
MOST_GRADES = 10
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
SPLIT_NAME = re.compile(r"(data ?|sub)?set|part(ition)?|phase|fold|usage|(.* )?split")


@dataclass(frozen=True)
class Roles:
    image: str
    target: str
    split: str | None
    group: str | None  # the chief subject, which every row must name
    subjects: tuple[str, ...] = ()  # any others
    asides: tuple[str, ...] = ()  # further flags of the split, and a 'group' that names no subject

    def __iter__(self) -> Iterator[str | None]:
        """The columns that are no concepts."""
        yield from (self.image, self.target, self.split, self.group, *self.subjects, *self.asides)


def find_roles(table: Table) -> Roles:
    """Take the options' word, and guess the rest among the columns that are not spoken for."""
    options = table.options
    names = {"image": options.image, "split": options.split, "group": options.group}
    names["target"] = next(iter(options.target), None)
    given = {role: table.find(role, name) for role, name in names.items() if isinstance(name, str)}
    reserved = table.reserved()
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
    flags = [name for name in free if flagged_split(table, name) and not options.release]
    one_file = len({file for file, _ in table.places}) == 1
    if options.split is False:
        split, asides = None, [*called("split"), *of_splits, *flags]
    else:
        split = choose("split", called("split"), of_splits, flags[:1] if one_file else [])
        asides = flags
    cases = called(f"case{NUMBERED}", least=3)  # with two values, it tells cases from controls
    cases = [column for column in cases if not _nearly_blank(table, column)]
    vague, people = called("group", least=1), called(GROUP_NAME, least=1)
    if options.release:
        return Roles(image, target, split, choose("group", vague, people, cases))

    people = [column for column in people if column not in vague]
    subjects = people + cases + [name for name in free if _names_subjects(table, name, target)]
    # A 'group' of a few values is an arm of a study, unless nothing else says what goes together.
    few = [column for column in vague if len(table.present(column)) < FEWEST_SUBJECTS]
    if subjects or split or not one_file:
        vague, asides = [column for column in vague if column not in few], asides + few
    group = choose("group", people[:1], vague, cases[:1])
    others = tuple(column for column in dict.fromkeys(subjects + vague) if column != group)
    return Roles(image, target, split, group, others, tuple(asides))


def flagged_split(table: Table, column: str) -> str | None:
    """The split that a yes-or-no column such as ``is_train`` marks."""
    found = re.fullmatch(r"(?:is|in) (\w+)(?: image| img| set| split)?", words(column))
    split = split_name(found[1]) if found else None
    return split if split and set(map(fold, table.present(column))) <= ANSWERS else None


def are_classes(table: Table, column: str, target: str) -> bool:
    pairs = {pair for pair in table.pairs(column, target) if pair[0]}
    # Each subject may have an amount of its own.
    if table.options.task == "regression" or any(FRACTION.fullmatch(label) for _, label in pairs):
        return False
    return len(pairs) == len({cell for cell, _ in pairs}) == len({label for _, label in pairs})


def _names_subjects(table: Table, column: str, target: str) -> bool:
    if not (found := SUBJECT_NAME.fullmatch(words(column))):
        return False
    cells = set(map(fold, table.present(column)))
    if are_classes(table, column, target) or any(map(FRACTION.fullmatch, cells)):
        return False
    if found[3] or (re.fullmatch(INDIVIDUAL, found[2]) and not found[1]):
        return len(cells) >= (3 if re.fullmatch(INDIVIDUAL, found[2]) else FEWEST_SUBJECTS)
    coded = all(len(cell) == 1 or cell.isdecimal() for cell in cells)
    if re.fullmatch(f"{ITEM}|{OF_KINDS}" if coded else ITEM, found[0]):
        return len(cells) >= FEWEST_SUBJECTS and not cells <= ANSWERS
    if all(cell.isdecimal() for cell in cells):  # perhaps grades, or a count of lesions
        return len(cells) > MOST_GRADES and (not found[1] or min(map(int, cells)) > MOST_GRADES)
    return len(cells) >= FEWEST_SUBJECTS and all(re.search(r"\d", cell) for cell in cells)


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
