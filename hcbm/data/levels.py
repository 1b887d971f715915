"""Deep and float pictures as 256 levels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hcbm.data.decoding import Picture
from hcbm.data.pixels import EACH_ITS_OWN, Scale

Span = tuple[float, float]
SIXTEEN_BITS = (0.0, 65_535.0)
FILLS = (-9_999, -99_999, -32_767, -32_768)  # customary for "no data", and often not declared


def span(picture: Picture) -> Span | None:
    """A deep picture's least and greatest value, without fills and hot or dead pixels."""
    if not picture.deep:
        return None
    values = picture.values.astype(np.result_type(picture.values, np.float32))
    if (least := np.fmin.reduce(values, axis=None)) in FILLS or least < -1e30:
        values[values == least] = np.nan
    low, high = _ends(values)
    # A lone pixel is beyond all four of its neighbours, and any other is matched by one.
    pairs = (values[:-1], values[1:]), (values[:, :-1], values[:, 1:])
    inner_low = min(_ends(np.maximum(*pair))[0] for pair in pairs)
    inner_high = max(_ends(np.minimum(*pair))[1] for pair in pairs)
    if high - low > 4 * (inner_high - inner_low) > 0:
        return inner_low, inner_high
    return (low, high) if low <= high else None


def as_bytes(picture: Picture, scale: Scale) -> Tensor:
    """H x W x 3 bytes. What lies beyond the scale is clipped, and missing data is black."""
    values = picture.values
    if picture.deep:
        low, high = _own_scale(values) if scale == EACH_ITS_OWN else scale or SIXTEEN_BITS
        values = ((values.astype(float) - low) * (255 / (high - low or 1))).round().clip(0, 255)
        values = np.nan_to_num(255 - values if picture.inverted else values)
        if picture.opacity is not None:
            values = (255 - picture.opacity * (255 - values)).round()
    levels = torch.from_numpy(np.array(values, np.uint8, order="C"))
    return levels.expand(-1, -1, 3).contiguous()


def misfit(own: Span | None, scale: Scale) -> str | None:
    """Why a picture with this span is not in a scale's units, if it is not."""
    if own is None or scale == EACH_ITS_OWN or own[0] == own[1]:
        return None
    holds = f"holds values from {own[0]:g} to {own[1]:g}"
    if scale is None:
        fills_16_bits = own[0] >= 0 and 2**14 <= own[1] < 2**16
        return None if fills_16_bits else f"{holds}, but the training images have 8 bits"
    low, high = scale
    margin = (high - low) / 2
    outside = own[1] < low - margin or own[0] > high + margin
    dwarfed = own[0] >= 0 and own[1] <= 1 and high - low > 255  # floats in [0, 1] among counts
    if outside or dwarfed or own[1] - own[0] > 64 * (high - low) > 0:
        return f"{holds}, but the training images run from {low:g} to {high:g}"
    return None


def _ends(values: NDArray[Any]) -> Span:
    low = np.fmin.reduce(values, axis=None, initial=np.inf)
    return float(low), float(np.fmax.reduce(values, axis=None, initial=-np.inf))


def _own_scale(values: NDArray[Any]) -> Span:
    if values.dtype.kind != "u" or values.itemsize != 2:
        return _ends(values)
    # Colours kept their upper 8 bits, which is to round down.
    return SIXTEEN_BITS if values.shape[2] == 1 else (127.5, 127.5 + 255 * 256)
