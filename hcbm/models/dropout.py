"""Dropout that draws from a run's own generator, so that every kind of step gets the same masks."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function


class SeededDropout(nn.Dropout):
    source: torch.Generator

    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p, self.source) if self.training and self.p else input


def seed_dropout(model: nn.Module, source: torch.Generator) -> None:
    """Turn each ``nn.Dropout`` of a model that is about to train into a ``SeededDropout``."""
    for layer in model.modules():
        if type(layer) is nn.Dropout and layer.p < 1:
            layer.__class__ = SeededDropout  # in place, as the model may hold it in several ways
            vars(layer)["source"] = source


@wrap_torch_function(lambda x, *_: (x,))  # so that a recording sees one operation
def drop(x: Tensor, rate: float, source: torch.Generator) -> Tensor:
    # Drawing is the slow part of the SCM's large masks, so each draw is cut into four 16-bit ones.
    draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device=x.device)
    draws.random_(-(2**63), None, generator=source)
    floor = (rate - 0.5) * 2**16
    if x.is_cpu and x.dtype == torch.float32:  # the same mask, with far less dispatch
        kept = draws.numpy().view(np.int16)[: x.numel()].reshape(x.shape) >= np.float32(floor)
        return x * torch.from_numpy(kept * (np.float32(1) / np.float32(1 - rate)))
    pieces = draws.view(torch.int16)[: x.numel()].view(x.shape)
    return x * pieces.to(x.dtype).ge_(floor).div_(1 - rate)
