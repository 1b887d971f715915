"""Flips and shifts for networks that train from scratch. Neither blends or recolours a pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor

GREY = 128  # the middle of the range, which the networks normalise to about zero


def augment(images: Tensor, draws: Tensor, flips: bool, shift: int) -> Tensor:
    """Move and mirror each square image of bytes (... x 3 x H x W) as its random draw says."""
    side, moves = images.shape[-1], 2 * shift + 1
    padded = F.pad(images.movedim(-3, -1).flatten(0, -4), (0, 0, *[shift] * 4), value=GREY)
    views = []
    for image, draw in zip(padded, draws.flatten().tolist(), strict=True):
        top, left = divmod(draw // 8 % moves**2, moves)
        view = image[top : top + side, left : left + side]
        if flips:  # three bits choose among the square's eight symmetries
            view = view.flip([axis for axis in (0, 1) if draw >> axis & 1])
            view = view.transpose(0, 1) if draw & 4 else view
        views.append(view)
    return torch.stack(views).unflatten(0, draws.shape).movedim(-1, -3)
