"""Where CUB's concepts show: a disc about each visible part that an attribute describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hcbm.sources.cub.layout import read_column

HEAD = ("beak", "crown", "forehead", "eye", "nape", "throat")
# An attribute shows at the part that its name begins with, or at these.
ELSEWHERE = {
    "bill": ("beak",),
    "head": HEAD,
    "under": ("tail",),
    "upper": ("tail",),
    "underparts": ("belly", "breast"),
    "upperparts": ("back", "nape", "wing"),
}


@dataclass(frozen=True)
class PartRegions:
    """An attribute of the whole bird, such as its size, has an empty region."""

    root: Path
    ids: Sequence[int]
    shapes: Sequence[tuple[int, int]]
    concept_names: Sequence[str]
    radius: float = 0.1  # of the diagonal of the bird's box

    def masks(self, rows: Tensor) -> Tensor:
        if len({self.shapes[row] for row in rows.tolist()}) > 1:
            raise ValueError("These images differ in size; ask for one image's masks at a time.")
        return torch.stack([self._of(row) for row in rows.tolist()])

    def take(self, rows: Tensor) -> "PartRegions":
        ids, shapes = ([part[row] for row in rows.tolist()] for part in (self.ids, self.shapes))
        return replace(self, ids=ids, shapes=shapes)

    def _of(self, row: int) -> Tensor:
        points, diagonals = _read(self.root)
        number, (height, width) = self.ids[row], self.shapes[row]
        if number not in diagonals:
            raise ValueError(f"{self.root / 'bounding_boxes.txt'} has no row for image {number}.")
        across, down = torch.arange(width), torch.arange(height)[:, None]
        reach = (self.radius * diagonals[number]) ** 2
        masks = torch.zeros(len(self.concept_names), height, width, dtype=torch.bool)
        words = [name.replace(":", " ").split()[0] for name in self.concept_names]
        for part, x, y in points.get(number, []):
            columns = [i for i, word in enumerate(words) if part in ELSEWHERE.get(word, (word,))]
            masks[columns] |= (across - x) ** 2 + (down - y) ** 2 <= reach
        return masks


@lru_cache(maxsize=1)
def _read(root: Path) -> tuple[dict[int, list[tuple[str, float, float]]], dict[int, float]]:
    """Each image's visible parts, with left and right merged, and the diagonal of its box."""
    names = read_column(root / "parts" / "parts.txt")
    points: dict[int, list[tuple[str, float, float]]] = {}
    for image, part, x, y, visible in _numbers(root / "parts" / "part_locs.txt"):
        if visible and int(part) in names:
            points.setdefault(int(image), []).append((names[int(part)].split()[-1], x, y))
    boxes = _numbers(root / "bounding_boxes.txt")
    return points, {int(image): math.hypot(width, height) for image, _, _, width, height in boxes}


def _numbers(path: Path) -> list[list[float]]:
    try:
        return np.loadtxt(path, usecols=range(5), ndmin=2, encoding="utf-8-sig").tolist()
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} must have 5 numbers in each row: {error}") from error
