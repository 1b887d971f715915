"""All that training knows of images. Reading and decoding their files is kept off its path."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# The values that are black and white in deep and float images. None is the scale of a model that
# has seen only 8-bit images, and EACH_ITS_OWN that of the runs from before there were scales.
Scale = tuple[float, ...] | None
EACH_ITS_OWN: Scale = ()
THUMBNAIL = 16


class Files(Protocol):
    """Images that stay on disk until one is needed. ``images.ImageFiles`` is this, in full."""

    @property
    def paths(self) -> tuple[Path, ...]: ...
    @property
    def digests(self) -> tuple[str, ...]: ...
    @property
    def shapes(self) -> tuple[tuple[int, int], ...]: ...
    @property
    def thumbnails(self) -> Tensor: ...
    @property
    def scale(self) -> Scale: ...
    def __len__(self) -> int: ...
    def __getitem__(self, row: int) -> Tensor: ...
    def digest(self, row: int) -> str: ...
    def take(self, rows: Iterable[int] | Tensor) -> Self: ...
    def scaled(self, scale: Scale) -> Self: ...
    def packed(self, rows: Tensor) -> Self: ...


def resize(image: Tensor, size: int, by: Image.Resampling = Image.Resampling.BILINEAR) -> Tensor:
    """Scale H x W x 3 bytes to a square, keeping the whole picture."""
    return torch.from_numpy(np.array(Image.fromarray(image.numpy()).resize((size, size), by)))
