"""The layers that every model shares."""

import torch
from torch import Tensor, nn

from hcbm.data.attributes import has_levels, shown
from hcbm.data.schema import Schema

CERTAIN = 1e4  # a logit whose probability is exactly 1, and whose loss is still finite
SKIPPED = torch.nan  # by a median


class Bottleneck(nn.Module):
    """Turns concept logits into the values that the rest of the model sees.

    A hard one passes on the explanation as it is shown, and nothing else.
    """

    numeric: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, schema: Schema, kind: str) -> None:
        super().__init__()
        self.schema, self.kind, self.all_binary = schema, kind, not schema.numeric.any()
        self.has_levels = has_levels(schema)
        self.as_shown = True  # runs of format 1 round each level of an attribute by itself
        buffers = schema.numeric, *schema.scaling()
        for name, buffer in zip(("numeric", "shift", "scale"), buffers, strict=True):
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        if self.kind == "logit":
            return logits
        if self.kind == "soft":
            values = logits.sigmoid()
            return values if self.all_binary else torch.where(self.numeric, logits, values)
        if self.has_levels and self.as_shown:
            return (self.shown(logits) - self.shift) / self.scale
        present = logits.sign().clamp(min=0)  # which passes no gradient
        if self.all_binary:
            return present
        numbers = ((logits * self.scale + self.shift).round() - self.shift) / self.scale
        return torch.where(self.numeric, numbers, present)

    def shown(self, logits: Tensor) -> Tensor:
        """What a reader is shown, as labels."""
        return shown(self.schema, logits, whole=self.kind == "hard")


def true_logits(bottleneck: Bottleneck, labels: Tensor, logits: Tensor, usual: Tensor) -> Tensor:
    """What makes the bottleneck pass on the true concepts. A missing label keeps its ``logits``.

    A logit bottleneck cannot pass on a certain yes or no, so it gets a logit that is strong among
    the ``usual`` ones, those of the training images.
    """
    no, yes = logits.new_tensor([-CERTAIN, CERTAIN])
    if bottleneck.kind == "logit":
        no, yes = -strong_yes(-usual), strong_yes(usual)
    binary = torch.where(labels == 1, yes, no)
    truth = torch.where(bottleneck.numeric, bottleneck.schema.standardise(labels), binary)
    return torch.where(labels.isnan(), logits, truth)


def strong_yes(usual: Tensor) -> Tensor:
    """Each concept's 95th percentile, as in Koh et al., or its median yes if that is higher.

    A rare concept's 95th percentile says no. One that never says yes mirrors its median no.
    """
    median = usual.where(usual > 0, SKIPPED).nanmedian(dim=0).values
    median = torch.where(median.isnan(), -usual.median(dim=0).values, median)
    return usual.quantile(0.95, dim=0).maximum(median).clamp(min=1e-3)


class Readout(nn.Linear):
    """The last layer: class logits, or one number in the target's own units."""

    def __init__(self, inputs: int, schema: Schema) -> None:
        super().__init__(inputs, schema.outputs)
        self.schema = schema

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        return self.schema.as_target(output) if self.schema.regression else output
