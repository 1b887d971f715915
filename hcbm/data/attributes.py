"""The shown explanation: what a reader is told of an image's concepts. It is defined only here.

A yes-or-no concept is present if its logit is above zero. A categorical attribute has its likeliest
level, and a scale with named levels its nearest. Any other number is shown as it is.
"""

from typing import Any

import torch
from torch import Tensor

from hcbm.data.schema import Schema


def in_words(value: Any) -> str:
    """One of an attribute's ``words``, with yes and no for 1 and 0."""
    return ("no", "yes")[value] if isinstance(value, int) else str(value)


def has_levels(schema: Schema) -> bool:
    """Whether the shown explanation is anything but each concept rounded by itself."""
    return any(
        each.levels and each.kind not in ("binary", "multiple") for each in schema.attributes
    )


def leaders(schema: Schema, logits: Tensor) -> Tensor:
    """For each level of a categorical attribute, the likeliest one's column; for others, -1."""
    found = torch.full_like(logits, -1, dtype=torch.long)
    for alike in schema.choices:
        columns = torch.tensor(alike, device=logits.device)  # attributes x levels
        best = logits[..., columns].argmax(dim=-1)
        best = columns[torch.arange(len(alike), device=logits.device), best]
        found[..., columns] = best[..., None]
    return found


def shown(schema: Schema, logits: Tensor, whole: bool = False) -> Tensor:
    """The explanation as labels, ... x k. ``whole`` also rounds numbers that have no levels."""
    values = logits.sign().clamp(min=0)
    if schema.choices:
        best, own = leaders(schema, logits), torch.arange(logits.shape[-1], device=logits.device)
        values = values.where(best < 0, 0 * values + (best == own))  # a zero gradient, not none
    if not any(concept.numeric for concept in schema.concepts):
        return values
    shift, scale = (part.to(logits) for part in schema.scaling())
    numbers = logits * scale + shift
    top = logits.new_tensor([len(concept.levels) - 1 for concept in schema.concepts])
    levels = numbers.round().clamp(min=0).minimum(top)
    numbers = torch.where(top >= 0, levels, numbers.round() if whole else numbers)
    return torch.where(schema.numeric.to(logits.device), numbers, values)
