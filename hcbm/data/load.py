"""One call that reads any data set from disk."""

import errno
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from hcbm.data.cub import is_cub, read_cub
from hcbm.data.dataset import Dataset
from hcbm.data.oai import is_oai, read_oai
from hcbm.data.shapes.folder import is_shapes_folder, read_shapes_folder
from hcbm.data.shapes.generate import concept_shapes
from hcbm.data.shapes.graded import graded_shapes
from hcbm.data.tables.options import LISTS, Options
from hcbm.data.tables.read import read_tables
from hcbm.support.checks import listed


def load(
    path: str | Path,
    *,
    image: str | None = None,
    target: str | None = None,
    split: str | None = None,
    group: str | None = None,
    concepts: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    kinds: Mapping[str, str | Sequence[Any]] | None = None,
    missing: Sequence[str | float] | None = None,
    task: Literal["classification", "regression"] | None = None,
    classes: Any = None,
    image_root: str | Path | None = None,
    seed: int | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    per_image: bool = False,
) -> Dataset:
    """Read a table, a folder of tables, CUB, OAI or a ConceptShapes folder.

    What is not given is guessed, and the result's ``notes`` say how. CUB takes ``classes`` and
    ``per_image``; the other options are for tables.

    Args:
        path: A CSV, TSV or xlsx file, a folder, or CUB's archive.
        image: The column of image paths.
        target: The column to predict.
        split: The column that says train, val or test.
        group: The column, such as a patient's number, whose rows a drawn split keeps together.
        concepts: The concept columns, in order. No other column becomes a concept.
        ignore: Columns to leave out, even one called ``split`` or ``group``.
        kinds: For any column, ``"binary"``, ``"categorical"``, ``"ordinal"`` or
            ``"continuous"``; or an ordinal column's levels, lowest first.
        missing: The values that, like a blank cell, mean that a label is missing.
        task: ``"classification"`` or ``"regression"``.
        classes: The classes to keep.
        image_root: The folder at which image paths start; by default the table's own.
        seed: For drawing the splits that the table lacks; by default 0.
        header_row: The row, counted from 1, that names the columns.
        sheet: The name of the workbook's sheet to read.
        separator: The character between a text file's cells.
        encoding: A text file's encoding, such as ``"cp1250"``.
        decimal: The decimal mark, for numbers such as ``1,234``.
        per_image: Keep CUB's 312 attributes of each image, in place of the 112 of each class.
    """
    arguments = locals() | {"path": None, "per_image": per_image or None}
    given = {name: value for name, value in arguments.items() if value is not None}
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, f"{path} does not exist.")
    data = _read(path, given)
    if image_root is not None:
        given["image_root"] = Path(image_root).expanduser().absolute()
    options = json.loads(json.dumps(given, default=_for_json, skipkeys=True))
    return replace(data, source={"load": str(path.absolute()), "options": options})


def reopen(source: Mapping[str, Any]) -> Dataset:
    """Repeat the call that a data set's ``source`` describes."""
    if "concept_shapes" in source:
        return concept_shapes(*source["concept_shapes"])
    if "graded_shapes" in source:
        return graded_shapes(*source["graded_shapes"])
    return load(source["load"], **source["options"])


def _for_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else str(value)


def _read(path: Path, given: dict[str, Any]) -> Dataset:
    if is_cub(path):
        _allow(given, {"classes", "per_image"}, "CUB")
        return read_cub(path, **given)
    if is_oai(path):
        _allow(given, set(), "OAI")
        return read_oai(path)
    if is_shapes_folder(path):
        _allow(given, set(), "a ConceptShapes folder")
        return read_shapes_folder(path)
    _allow(given, given.keys() - {"per_image"}, "a table")
    return read_tables(path, _table_options(given))


def _allow(given: Iterable[str], allowed: set[str], source: str) -> None:
    for name in given:
        if name not in allowed:
            raise ValueError(f"{name}= does not apply to {source}.")


def _table_options(given: dict[str, Any]) -> Options:
    """Cells are text, so whatever is compared with them becomes text too."""
    if isinstance(given.get("classes"), int):
        raise ValueError("For a table, classes= is a list of the classes' names, not a count.")
    options = dict(given)
    for name, value in given.items():
        if name in ("image", "target", "split", "group", "sheet", "encoding"):
            options[name] = str(value)
        elif name in LISTS:
            none_listed = isinstance(value, list | tuple) and not value and name != "classes"
            options[name] = [] if none_listed else [str(item) for item in listed(name, value)]
        elif name == "image_root":
            options[name] = Path(value).expanduser()
    return Options(**options)
