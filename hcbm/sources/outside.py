"""Other labelled images, in the words of a trained run: its classes, concepts and pixel scale."""

import os
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from hcbm.data.dataset import Concept, Dataset, Split
from hcbm.data.images import ImageFiles
from hcbm.data.schema import Attribute, Schema
from hcbm.sources.load import load, read
from hcbm.sources.tables.cells import fold, quoted
from hcbm.sources.tables.options import Trained
from hcbm.support.checks import one_of


def read_outside(path: Any, options: Mapping[str, Any], trained: Trained) -> Dataset:
    """A data set whose test split has every row of a table. Other sources keep their own."""
    if not isinstance(path, str | os.PathLike | pd.DataFrame):
        raise TypeError(f"Give a table's path, a DataFrame or a data set, not {path!r:.60}.")
    for name in options:
        one_of("Each option", name, list(signature(load).parameters)[1:])
    path = path.copy() if isinstance(path, pd.DataFrame) else Path(path).expanduser().absolute()
    given = {name: value for name, value in options.items() if value is not None}
    return read(path, given, trained=trained)


def in_terms_of(schema: Schema, data: Dataset, notes: list[str]) -> Split:
    """The test split as a run with this schema reads it. What it lacks is noted."""
    test, pixels = data.test, data.test.pixels
    if schema.regression != data.regression:
        kinds = ("classes", "numbers") if schema.regression else ("numbers", "classes")
        raise ValueError("{}'s targets are {}, and the run's are {}.".format(data.name, *kinds))
    if isinstance(pixels, ImageFiles):
        pixels = pixels.scaled(schema.scale)
    given = _by_name(data.concepts, test.concepts)
    labels, lacking = torch.full((len(test), len(schema.concepts)), torch.nan), []
    for attribute in schema.attributes:
        found = _labels(attribute, schema, given, data.name)
        if found is None:
            lacking.append(attribute.name)
        else:
            labels[:, attribute.columns] = found
    targets = test.targets if schema.regression else _classes(schema.class_names, data)
    if lacking:
        notes.append(f"{data.name} has no labels for {quoted(lacking, 30)}.")
    present = set(targets.tolist())
    if absent := [name for place, name in enumerate(schema.class_names) if place not in present]:
        notes.append(f"{data.name} has no image of {quoted(absent)}, so no score covers that.")
    return Split(pixels, targets, labels, groups=test.groups)


def _classes(names: Sequence[str], data: Dataset) -> Tensor:
    places = {fold(name): place for place, name in enumerate(names)}
    places |= {name: place for place, name in enumerate(names)}
    numbers = torch.tensor([places.get(n, places.get(fold(n), -1)) for n in data.class_names])
    targets = numbers[data.test.targets]
    if unknown := [data.class_names[each] for each in data.test.targets[targets < 0].unique()]:
        raise ValueError(
            f"{data.name} has the classes {quoted(unknown)}, but the run knows only "
            f"{quoted(names, 30)}. Rename them, or list those to keep in classes=."
        )
    return targets


def _by_name(concepts: Sequence[Concept], labels: Tensor) -> dict[str, tuple[Concept, Tensor]]:
    """One concept that stands for two levels is listed as both."""
    found = {}
    for concept, column in zip(concepts, labels.T, strict=True):
        found[fold(concept.name)] = concept, column
        if concept.kind == "binary" and concept.levels:
            other = concept.name.removesuffix(concept.levels[1]) + concept.levels[0]
            found[fold(other)] = Concept(other), 1 - column
    return found


def _labels(
    attribute: Attribute, schema: Schema, given: Mapping[str, tuple[Concept, Tensor]], source: str
) -> Tensor | None:
    """N x the attribute's columns. A level that the data never names is absent."""
    own = [schema.concepts[column] for column in attribute.columns]
    names, stem = [fold(concept.name) for concept in own], fold(attribute.name)
    theirs = [name for name in given if name in (stem, *names) or name.startswith(f"{stem}: ")]
    if not attribute.levels and stem in given:
        theirs = [stem]
    if not theirs:
        return None
    known = {*names, *(f"{stem}: {fold(level)}" for level in attribute.levels)}
    first = given[theirs[0]][0]
    fits = first.numeric == own[0].numeric and known.issuperset(theirs)
    if first.numeric and first.levels:
        fits = fits and [*map(fold, first.levels)] == [*map(fold, attribute.levels)]
    if not fits:
        strays = [given[name][0].name for name in theirs if name not in known]
        has = quoted(strays or first.levels or [first.kind])
        raise ValueError(
            f"For {attribute.name!r}, {source} has {has}, but the run knows "
            f"{quoted(attribute.levels or [attribute.kind], 30)}. Use the run's words, or list the "
            "value in missing= or the column in ignore=."
        )
    absent = 0 * given[theirs[0]][1]  # missing where the attribute is
    return torch.column_stack([given[name][1] if name in given else absent for name in names])
