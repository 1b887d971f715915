"""Dropout that draws from a run's own generator, so that every kind of step gets the same masks."""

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
    pieces = draws.random_(-(2**63), None, generator=source).view(torch.int16)[: x.numel()]
    return x * pieces.to(x.dtype).ge_((rate - 0.5) * 2**16).div_(1 - rate).view(x.shape)
