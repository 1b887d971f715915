"""Random shapes, each written as an intersection of half-planes and an ellipse."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hcbm.sources.shapes.raster import SIDE

UNIT = SIDE / 10  # pixels
SIDES = {"triangle": 3, "pentagon": 5, "hexagon": 6}
FAR = 1e4  # an edge or rim this far away cuts nothing off


def place_shapes(
    kinds: NDArray[np.str_], bigness: NDArray[np.float64], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Draw a position, rotation and size for each shape; ``bigness`` is 0 (small) to 1 (big).

    Returns the ``edges`` and ``rims`` of a ``Scenes``.
    """

    def length(small: tuple[float, float], big: tuple[float, float]) -> NDArray[np.float64]:
        low, high = (s + bigness * (b - s) for s, b in zip(small, big, strict=True))
        return UNIT * rng.uniform(low, high, kinds.shape)

    x, y = UNIT * rng.uniform(1, 9, (2, *kinds.shape))
    turn = rng.uniform(0, 2 * np.pi, kinds.shape)
    radius = length((1.5, 2), (2.8, 3.3))
    width, height = length((1, 1.2), (2, 2.5)), length((1, 1.2), (2, 2.5))
    span = np.radians(rng.uniform(100, 110, kinds.shape))

    # An edge is the direction of its outward normal, and its distance from the position.
    direction, reach = np.zeros((*kinds.shape, 6)), np.full((*kinds.shape, 6), FAR)
    for kind, sides in SIDES.items():
        direction[kinds == kind, :sides] = 2 * np.pi * np.arange(sides) / sides
        reach[kinds == kind, :sides] = radius[kinds == kind, None] * np.cos(np.pi / sides)

    rectangle = kinds == "rectangle"  # its position is a corner
    direction[rectangle, :4] = np.pi / 2 * np.arange(4)
    reach[rectangle, 0], reach[rectangle, 1] = width[rectangle], height[rectangle]
    reach[rectangle, 2:4] = 0

    wedge = kinds == "wedge"  # its position is the apex
    direction[wedge, 0], direction[wedge, 1] = -np.pi / 2, span[wedge] + np.pi / 2
    reach[wedge, :2] = 0

    direction += turn[..., None]
    nx, ny = np.cos(direction), np.sin(direction)
    edges = np.stack([nx, ny, -nx * x[..., None] - ny * y[..., None] - reach], axis=-1)
    a, b = (
        np.select([kinds == "ellipse", wedge], [full / 2, radius], FAR) for full in (width, height)
    )
    rims = np.stack([x, y, np.cos(turn), np.sin(turn), a, b], axis=-1)
    return torch.from_numpy(edges).float(), torch.from_numpy(rims).float()
