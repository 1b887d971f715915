"""Marks of images' content, by which a run knows its own images again without holding them."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hcbm.data.dataset import Dataset, Split
from hcbm.data.pixels import THUMBNAIL, resize
from hcbm.data.subsets import Subset


def marks_of(data: Dataset, subset: Subset) -> Tensor:
    """Of the training and validation images of a subset, sorted."""
    found = [_marks(data.train, subset.train), _marks(data.val, subset.val)]
    return torch.cat([part.flatten() for part in found]).unique()


def among(split: Split, marks: Tensor, same_form: bool) -> Tensor:
    """Which images have one of these marks. Files may have been tensors then, or the reverse."""
    found, pixels = _marks(split, torch.arange(len(split))), split.pixels
    if not same_form and not isinstance(pixels, Tensor):
        found = torch.column_stack([found, _hashes(pixels[row] for row in range(len(pixels)))])
    elif not same_form and isinstance(pixels, Tensor) and pixels.ndim > 2:
        small = (resize(image, THUMBNAIL, Image.Resampling.BOX) for image in pixels)
        found = torch.column_stack([found, _hashes(small)])
    return torch.isin(found, marks).any(dim=1)


def _marks(split: Split, rows: Tensor) -> Tensor:
    """A row an image. A file's thumbnail stays the same when it is saved again without loss."""
    pixels, numbers = split.pixels, rows.tolist()
    if isinstance(pixels, Tensor):
        return _hashes(pixels[row] for row in numbers)[:, None]
    files, small = _numbers(pixels.digests[row] for row in numbers), pixels.thumbnails[rows]
    # A flat thumbnail says too little, and a deep image's has lost its brightness.
    flat = (small == small[:, :1, :1]).flatten(1).all(dim=1)
    deep = torch.tensor([pixels.digest(row) != pixels.digests[row] for row in numbers])
    return torch.column_stack([files, torch.where(flat | deep, files, _hashes(small))])


def _hashes(images: Iterable[Tensor]) -> Tensor:
    return _numbers(hashlib.sha256(image.numpy().tobytes()).hexdigest() for image in images)


def _numbers(digests: Iterable[str]) -> Tensor:
    return torch.from_numpy(np.array([int(digest[:15], 16) for digest in digests], np.int64))
