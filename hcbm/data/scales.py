"""One scale for a data set's deep and float images, so that equal values look alike in all."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcbm.data.dataset import Dataset
from hcbm.data.images import ImageFiles, refuse
from hcbm.data.pixels import Scale

MOST_STRETCH = 16  # of the scale, by a few images; past it the others would keep under 16 levels


def with_one_scale(data: Dataset) -> Dataset:
    """Black is the training images' least value, and white their greatest."""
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
