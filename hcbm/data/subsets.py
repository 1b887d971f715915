"""Nested, class-balanced subsets."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from hcbm.data.dataset import Dataset, Split
from hcbm.support.checks import whole
from hcbm.support.seeds import stream


@dataclass(frozen=True)
class Subset:
    """Row numbers into the training and validation splits."""

    train: Tensor
    val: Tensor


def quotas(size: int, train_share: float) -> tuple[int, int]:
    """The training and validation images that a subset takes from each class."""
    val = max(1, round(size * (1 - train_share)))
    return size - val, val


def largest_size(train: int, val: int, train_share: float) -> int:
    """The largest subset size that a class with these many images can fill."""
    for size in range(train + val, 1, -1):
        wanted_train, wanted_val = quotas(size, train_share)
        if wanted_train <= train and wanted_val <= val:
            return size
    return 0


def check_size(data: Dataset, size: object) -> int | None:
    """Refuse a size that not even the largest class can fill."""
    if size is None:
        return None
    size = whole("size", size, low=2)
    train, val = (int(_classes(data, split).bincount().max()) for split in (data.train, data.val))
    largest = largest_size(train, val, data.train_share)
    if size > largest:
        unit = "in all" if data.regression else "a class"
        raise ValueError(
            f"size {size} is larger than the data, which has at most {train} training and {val} "
            f"validation images {unit}. The largest size is {largest}; None takes every image."
        )
    return size


def draw_subset(data: Dataset, size: int | None, seed: int) -> Subset:
    """The first rows of one shuffle of each class, so a larger subset contains every smaller."""
    if size is None:
        return Subset(torch.arange(len(data.train)), torch.arange(len(data.val)))
    rows = []
    for name, quota in zip(("train", "val"), quotas(size, data.train_share), strict=True):
        classes = _classes(data, data.splits[name]).numpy()
        chosen = []
        for label in np.unique(classes):
            source = np.random.default_rng(stream(seed, name, int(label)))
            chosen.append(source.permutation(np.flatnonzero(classes == label))[:quota])
        rows.append(torch.from_numpy(np.sort(np.concatenate(chosen))))
    return Subset(*rows)


def _classes(data: Dataset, split: Split) -> Tensor:
    return torch.zeros(len(split), dtype=torch.long) if data.regression else split.targets


def check_concepts_are_taught(data: Dataset, rows: Tensor) -> None:
    """Refuse a concept with no label in these training rows.

    A model would be free to put anything in its place, and would show that as the concept.
    """
    untaught = data.train.concepts[rows].isnan().all(dim=0).tolist()
    if names := [*compress(data.concept_names, untaught)]:
        which = f"{names[0]!r}" + (f" or {len(names) - 1:,} other concepts" if names[1:] else "")
        larger = ", train on a larger size" if len(rows) < len(data.train) else ""
        raise ValueError(
            f"None of the {len(rows):,} training images from {data.name} has a label for {which}, "
            f"so a concept model cannot learn it. Label some{larger}, or leave it out with ignore=."
        )
