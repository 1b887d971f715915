"""The six models of Opsahl and Antun. N images, k concepts, p classes; h is the trunk's output."""

import torch
from torch import Tensor, nn

from hcbm.data.schema import Schema
from hcbm.models.backbone import Backbone, Features
from hcbm.models.base import Design, Encoding, Model, Output
from hcbm.models.layers import Dropout, Linear, Readout


class Standard(Model):
    """A plain network that knows nothing of concepts."""

    has_concepts = False

    def __init__(self, design: Design, backbone: Backbone | None) -> None:
        super().__init__(design, backbone)
        self.hidden = Linear(design.sizes.trunk, design.sizes.standard)
        self.readout = Readout(design.sizes.standard, design.schema)

    def read(self, features: Features) -> Encoding:
        return Encoding(concepts=None, side=self.trunk(features.final))

    def decide(self, concepts: Tensor | None, side: Tensor) -> Tensor:
        return self.readout(self.hidden(side).relu())


class CBM(Model):
    """The concept bottleneck model: the target is predicted from the concepts alone."""

    def __init__(self, design: Design, backbone: Backbone | None) -> None:
        super().__init__(design, backbone)
        self.concept_layer = Linear(design.sizes.trunk, design.concepts)
        width = design.concepts if design.head_width is None else design.head_width
        self.hidden = Linear(design.concepts, width) if width else None
        self.readout = Readout(width or design.concepts, design.schema)

    def read(self, features: Features) -> Encoding:
        return Encoding(self.concept_layer(self.trunk(features.final)), side=None)

    def decide(self, concepts: Tensor, side: Tensor | None = None) -> Tensor:
        return self.readout(self.hidden(concepts).relu() if self.hidden else concepts)


class CBMRes(Model):
    """A bottleneck with a residual connection: h is added to what the concepts give."""

    def __init__(self, design: Design, backbone: Backbone | None) -> None:
        super().__init__(design, backbone)
        self.concept_layer = Linear(design.sizes.trunk, design.concepts)
        self.hidden = Linear(design.concepts, design.sizes.trunk)
        self.readout = Readout(design.sizes.trunk, design.schema)

    def read(self, features: Features) -> Encoding:
        h = self.trunk(features.final)
        return Encoding(self.concept_layer(h), side=h)

    def decide(self, concepts: Tensor, side: Tensor) -> Tensor:
        return self.readout(self.hidden(concepts).relu() + side)


class CBMSkip(Model):
    """A bottleneck with a skip connection: h is set beside what the concepts give."""

    def __init__(self, design: Design, backbone: Backbone | None) -> None:
        super().__init__(design, backbone)
        self.concept_layer = Linear(design.sizes.trunk, design.concepts)
        self.hidden = Linear(design.concepts, design.sizes.skip)
        self.readout = Readout(design.sizes.skip + design.sizes.trunk, design.schema)

    def read(self, features: Features) -> Encoding:
        h = self.trunk(features.final)
        return Encoding(self.concept_layer(h), side=h)

    def decide(self, concepts: Tensor, side: Tensor) -> Tensor:
        return self.readout(torch.cat([self.hidden(concepts).relu(), side], dim=-1))


class SCM(Model):
    """The sequential concept model: five layers each predict their share of the concepts."""

    head_layers = ("readout",)

    def __init__(self, design: Design, backbone: Backbone | None) -> None:
        super().__init__(design, backbone)
        sizes = design.sizes
        widths = (*sizes.stages, sizes.trunk, sizes.scm)
        shares = concepts_per_tap(design.concepts, len(widths))
        self.dropout = Dropout(design.dropout)
        self.hidden = Linear(sizes.trunk, sizes.scm)
        self.taps = nn.ModuleList(Linear(w, n) for w, n in zip(widths, shares, strict=True) if n)
        self.readout = Readout(sizes.scm + design.concepts, design.schema)

    def read(self, features: Features) -> Encoding:
        h = self.trunk(features.final)  # the trunk ends in its own dropout
        hidden = self.hidden(h).relu()
        layers = [*map(self.dropout, features.stages), h, hidden]
        logits = [tap(layer) for tap, layer in zip(self.taps, layers, strict=False)]
        return Encoding(torch.cat(logits, dim=-1), side=hidden)

    def decide(self, concepts: Tensor, side: Tensor) -> Tensor:
        return self.readout(torch.cat([side, concepts], dim=-1))


def concepts_per_tap(concepts: int, taps: int = 5) -> list[int]:
    """As evenly as possible, earlier taps first."""
    return [concepts // taps + (tap < concepts % taps) for tap in range(taps)]


class Oracle(nn.Module):
    """Logistic regression on the true concepts. It never sees an image."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.readout = Readout(len(schema.concepts), schema)

    def decide(self, concepts: Tensor, side: Tensor | None = None) -> Tensor:
        return self.readout(concepts)

    def forward(self, concepts: Tensor) -> Output:
        """Takes concept labels, N x k. A missing one counts as its training mean."""
        if concepts.ndim > 3:
            raise ValueError("The oracle takes true concepts (N x k), not images.")
        filled = torch.where(concepts.isnan(), self.schema.means.to(concepts), concepts)
        return Output(self.decide(self.schema.standardise(filled)), concepts=None)


ARCHITECTURES: dict[str, type[Model]] = {
    "standard": Standard,
    "cbm": CBM,
    "cbm_res": CBMRes,
    "cbm_skip": CBMSkip,
    "scm": SCM,
}
MODELS = (*ARCHITECTURES, "oracle")
CONCEPT_MODELS = tuple(name for name, kind in ARCHITECTURES.items() if kind.has_concepts)
