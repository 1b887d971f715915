"""Tensors from what users give (arrays, columns, lists or names) and from what models give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcbm.support.checks import one_of


def as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values, order="C"))  # a copy, with no negative strides
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of numbers, not {values!r:.60}.") from None


def numbered(name: str, values: Any, names: Sequence[str]) -> Tensor:
    """One value or several, with each name replaced by its place in ``names``."""
    if isinstance(values, Tensor):
        return values
    array = np.array(values, dtype=object)
    places = [
        names.index(one_of(name, value, names)) if isinstance(value, str) and names else value
        for value in array.flat
    ]
    return as_tensor(name, places).view(array.shape)


def side_by_side(*parts: Tensor | None) -> Tensor:
    """A model's outputs as one table, with a row an image."""
    return torch.column_stack([part for part in parts if part is not None])


def finite(*parts: Tensor | None) -> Tensor:
    """Which images have only finite outputs."""
    return side_by_side(*parts).isfinite().all(dim=1)
