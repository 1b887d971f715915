"""What every data set from a user passes through, whatever its source."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from hcbm.data.dataset import SYMMETRIES, Dataset
from hcbm.data.images import ImageFiles, refuse
from hcbm.data.labels import check_labels
from hcbm.data.overlap import without_overlap
from hcbm.data.pixels import Scale
from hcbm.support.checks import one_of

OVERLAPS = ("remove", "keep")
MOST_STRETCH = 16  # of the scale, by a few images; past it the others would keep under 16 levels


def checked(data: Dataset, overlap: str = "remove", symmetry: str | None = None) -> Dataset:
    """The data as it is safe to train on. What cannot be made so is refused."""
    data = replace(data, symmetry=one_of("symmetry", symmetry, SYMMETRIES) or data.symmetry)
    if one_of("overlap", overlap, OVERLAPS) == "remove":
        data = without_overlap(data)
    check_labels(data)
    data = with_one_scale(data)
    for warning in data.warnings:
        warnings.warn(warning, stacklevel=3)
    return data


def with_one_scale(data: Dataset) -> Dataset:
    """Equal values look alike in every deep image: black is training's least, white its most."""
    files = data.train.pixels
    if not isinstance(files, ImageFiles):
        return data
    spans = {path: own for path, own in zip(files.paths, files.spans, strict=True) if own}
    if not spans:
        return with_scale(data, None)
    lows, highs = np.array(list(spans.values())).T
    low, high = np.quantile(lows, 0.05, method="higher"), np.quantile(highs, 0.95, method="lower")
    problems = [
        f"'{path}' holds values from {own[0]:g} to {own[1]:g}."
        for path, own in spans.items()
        if max(own[1], high) - min(own[0], low) > MOST_STRETCH * (high - low) > 0
    ]
    others = f"Nearly all other training images lie between {low:g} and {high:g}"
    refuse(problems, f"{others}, and one scale would flatten them. Clip these, or leave them out.")
    scale = float(lows.min()), float(highs.max())
    note = f"Deep and float images share one scale: {scale[0]:g} is black and {scale[1]:g} white."
    return replace(with_scale(data, scale), notes=[*data.notes, note])


def with_scale(data: Dataset, scale: Scale) -> Dataset:
    """The same data on a given scale, such as a stored run's."""
    splits: dict[str, Any] = {
        name: replace(split, pixels=split.pixels.scaled(scale))
        for name, split in data.splits.items()
        if isinstance(split.pixels, ImageFiles)
    }
    return replace(data, **splits)
