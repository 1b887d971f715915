"""Columns and parts of paths that may name a subject: a patient, a clip, a copied photo."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hcbm.data.groups import Numbers
from hcbm.sources.tables.cells import fold, split_in, words
from hcbm.sources.tables.roles import (
    FEWEST_SUBJECTS,
    INDIVIDUAL,
    NUMBERED,
    SUBJECT,
    Roles,
    are_classes,
)
from hcbm.sources.tables.table import Table

NOT_SUBJECT = "rater|annotator|reader|worker|scanner|device|camera|site|category|class|species"
IDENTIFIER = re.compile(rf"(?!.*\b({NOT_SUBJECT})\b)(.* )?(id|uid|uuid|pid|eid)")
SUBJECT_IN_PATH = re.compile(rf"(?i)(?<![a-z])({SUBJECT}|pat|pt|sub)[ _-]?(\d+)")  # patient07
ROBOFLOW = re.compile(r"([^/]+)\.rf\.[^/]*$")  # the photo's name, before each copy's own
NUMBERED_PARTS = (
    re.compile(r"(.*\d)/"),  # A07/left.png
    re.compile(r"(?:^|/)(?![^/\d]*20\d\d-?[01]\d)([^/\d]*\d[^/ _.-]*)[ _.-][^/]*$"),  # A07_2.png
)
AGE_OR_YEAR = re.compile(r"(\D*/|age.?)?(\d\d?|1[01]\d|(19|20)\d\d)")
PIECE = re.compile(r"\d+|[^\W\d_]+")
MOST_PIECES = 10


class Trust(IntEnum):
    INDIVIDUAL = 0  # called a patient, a donor or the like
    NAMED = 1  # called a lesion or a slide, which may be numbered within a patient
    LIKELY = 2  # shaped like an identifier
    POSSIBLE = 3  # counts only if the pixels confirm it


class Clue(NamedTuple):
    where: str
    names: Sequence[str]  # of each row, or ""
    trust: Trust
    in_column: bool = False


def inner_paths(paths: Sequence[Path]) -> list[str]:
    """Each path without its ending, and without the folders that all share."""
    root = os.path.commonpath({path.parent for path in paths})
    stems = (str(path).removesuffix(path.suffix) for path in paths)
    return [stem[len(root) :].replace(os.sep, "/").lstrip("/") for stem in stems]


def without_split_folders(names: Sequence[str]) -> list[str]:
    parts = [name.rpartition("/") for name in names]
    shorter = {
        folder: "".join(f"{part}/" for part in folder.split("/") if part and not split_in(part))
        for folder in {folder for folder, _, _ in parts}
    }
    return [shorter[folder] + stem for folder, _, stem in parts]


def column_clues(table: Table, roles: Roles, sides: Numbers) -> Iterator[Clue]:
    """``sides`` tells the given splits apart, since a row number may start again in each."""
    spoken_for = {*roles, *table.reserved()}
    for column in (c for c in table.columns if c in roles.subjects or c not in spoken_for):
        folded = {cell: fold(cell) for cell in table.present(column)}
        if column not in roles.subjects and len(folded) < FEWEST_SUBJECTS:
            continue
        names = [folded.get(cell, "") for cell in table.columns[column]]
        where = f"column {column!r}"
        if column in roles.subjects:
            yield Clue(where, names, _trust(words(column)), in_column=True)
        elif not are_classes(table, column, roles.target) and _small_sets(names):
            likely = IDENTIFIER.fullmatch(words(column)) and _repeats(names, sides)
            yield Clue(where, names, Trust.LIKELY if likely else Trust.POSSIBLE, in_column=True)


def path_clues(
    paths: Sequence[str], sides: Numbers, classes: int, has_test: bool
) -> Iterator[Clue]:
    """``paths`` are as ``inner_paths`` gives them, without split folders."""
    # Where one path is in two given splits, the numbers may start again in each.
    start_again = len(set(paths)) < len(set(zip(paths, sides.tolist(), strict=True)))
    found = [{fold(w): str(int(n)) for w, n in SUBJECT_IN_PATH.findall(path)} for path in paths]
    for word in sorted(set().union(*found)):
        names = [own.get(word, "") for own in found]
        many = len(set(names) - {""}) >= max(FEWEST_SUBJECTS, classes + 1)
        if many and (_repeats(names, sides) or not start_again):
            yield Clue(f"the number after {word!r} in the paths", names, _trust(word))
    yield Clue("the photo's name in the paths", _matches(ROBOFLOW, paths), Trust.INDIVIDUAL)

    for names in () if start_again else (_matches(pattern, paths) for pattern in NUMBERED_PARTS):
        many = len(set(names) - {""}) >= max(FEWEST_SUBJECTS, classes + 1)
        if many and _small_sets(names) and _repeats(names, sides) >= len(names) / 10:
            # A wrong guess only changes a draw, but beside a given test set it costs images.
            doubt = has_test and _may_be_ages(names, paths)
            yield Clue(_example(names, paths), names, Trust.POSSIBLE if doubt else Trust.LIKELY)

    for names in _parts(paths):
        # Large sets that go by a word are kinds of thing, such as breeds or colours.
        numbers = all(name[-1].isdigit() for name in set(names) - {""})
        if FEWEST_SUBJECTS <= len(set(names)) < len(names) and (numbers or _small_sets(names)):
            yield Clue(_example(names, paths), names, Trust.POSSIBLE)


def is_target(clue: Clue, labels: Sequence[str]) -> bool:
    """Whether the paths only spell out the target, such as an age."""
    named, given = (pd.to_numeric(pd.Series(c), errors="coerce") for c in (clue.names, labels))
    return np.array_equal(named, given)


def _may_be_ages(names: Sequence[str], paths: Sequence[str]) -> bool:
    """Not if the rest of the name repeats in each set, as in 7_left and 7_right."""
    named = [(name, path) for name, path in zip(names, paths, strict=True) if name]
    sizes = Counter(name for name, _ in named)
    rests = {path.replace(name, "", 1).rpartition("/")[2] for name, path in named}
    return all(map(AGE_OR_YEAR.fullmatch, sizes)) and len(rests) > max(sizes.values())


def _parts(paths: Sequence[str]) -> list[list[str]]:
    """Each folder, each start of the path or of the file's name, and each piece of that name."""
    parts: dict[tuple[str, int], list[str]] = defaultdict(lambda: [""] * len(paths))
    for row, path in enumerate(paths):
        *folders, stem = path.split("/")
        folder, pieces = path.removesuffix(stem), list(PIECE.finditer(stem))[:MOST_PIECES]
        for place, name in enumerate(folders):
            parts["folder", place][row] = name
            parts["folders", place][row] = "/".join(folders[: place + 1])
        for place, piece in enumerate(pieces):
            back = place - len(pieces)
            parts["piece", place][row] = parts["piece", back][row] = piece[0]
            parts["start", place][row] = parts["start", back][row] = stem[: piece.end()]
            parts["path", place][row] = parts["path", back][row] = folder + stem[: piece.end()]
    return [list(names) for names in dict.fromkeys(tuple(parts[key]) for key in sorted(parts))]


def _trust(name: str) -> Trust:
    one = re.search(rf"\b({INDIVIDUAL}|pat|pt|sub){NUMBERED}\b", name)
    return Trust.INDIVIDUAL if one else Trust.NAMED


def _matches(pattern: re.Pattern[str], paths: Sequence[str]) -> list[str]:
    return [found[1] if (found := pattern.search(path)) else "" for path in paths]


def _small_sets(names: Sequence[str]) -> bool:
    """Whether there are more sets than a set has rows."""
    return len(set(names) - {""}) ** 2 >= len(names) - names.count("")


def _repeats(names: Sequence[str], sides: Numbers) -> int:
    named = [pair for pair in zip(names, sides.tolist(), strict=True) if pair[0]]
    return len(named) - len(set(named))


def _example(names: Sequence[str], paths: Sequence[str]) -> str:
    path, name = min((path, name) for path, name in zip(paths, names, strict=True) if name)
    return f"a part of the paths, as {name!r} in {path!r}"
