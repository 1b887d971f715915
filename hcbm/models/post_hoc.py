"""Post-hoc concept bottlenecks: linear probes on features that no concept has shaped."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hcbm.models.backbone import Features
from hcbm.models.base import Design, Encoding, Model
from hcbm.models.losses import Batch
from hcbm.support.checks import number

SVM_PENALTY = 1 / (2 * 0.1 * 200)  # that of an SVM with C = 0.1, on 100 examples a side


class PCBM(Model):
    """A linear SVM for each concept, and a sparse linear head on their margins.

    All parts learn at once, and no gradient passes back from one part to the part before.
    """

    label = "PCBM"
    has_side_channel = False
    gives_margins = True
    ignores = ("head_width", "concept_weight", "concept_decay", "balance_concepts")
    accepts: ClassVar[dict[str, Any]] = {"bottleneck": ("logit",), "regime": ("joint",)}
    rates: Tensor

    def __init__(self, design: Design, sparsity: float = 2e-4) -> None:
        super().__init__(design)
        design.refuse_numbers(self.title, target=True)
        self.sparsity = number("sparsity", sparsity, 0)
        self.probes = nn.Linear(design.features, design.concepts)
        self.readout = design.readout(design.concepts)
        self.register_buffer("rates", torch.full((design.concepts,), 0.5))
        # A backbone that learns is trained by this ordinary classifier alone.
        width = design.sizes.trunk
        layers = nn.Linear(design.features, width), nn.ReLU(), nn.Dropout(design.dropout)
        self.black_box = nn.Sequential(*layers, design.readout(width))

    def before_training(self, batch: Batch) -> None:
        self.rates.copy_(batch.concepts.nanmean(dim=0).nan_to_num(0.5).clamp(0.01, 0.99))

    def read(self, features: Features) -> Encoding:
        margins = self.probes(features.final) / self.probes.weight.norm(dim=1).clamp(min=1e-6)
        return Encoding(margins, features.final if self.has_side_channel else None)

    def decide(self, concepts: Tensor, side: Tensor | None = None) -> Tensor:
        return self.readout(concepts)

    def loss(self, batch: Batch) -> Tensor:
        live = self.features_of(batch.inputs).final
        h, labels = live.detach(), batch.concepts.nan_to_num(0.5)
        signs = 2 * labels - 1  # and 0 where the label is missing
        balance = signs.abs() / (2 * torch.where(signs > 0, self.rates, 1 - self.rates))
        hinges = (balance * (1 - signs * self.probes(h)).relu()).mean(dim=0)
        svms = hinges + SVM_PENALTY * self.probes.weight.square().sum(dim=1)
        with torch.no_grad():
            margins = self.read(Features(h)).concepts
        assert margins is not None
        loss = svms.mean() + self.head_loss(batch, margins, h)
        return loss + batch.target_loss(self.black_box(live)) if live.requires_grad else loss

    def head_loss(self, batch: Batch, margins: Tensor, h: Tensor) -> Tensor:
        weights = self.readout.weight
        elastic_net = 0.99 * weights.abs().sum() + 0.01 * weights.square().sum() / 2
        return batch.target_loss(self.readout(margins)) + self.sparsity * elastic_net

    def correct(self, logits: Tensor, labels: Tensor, usual: Tensor) -> Tensor:
        """A margin has no value that means certain, so it gets the usual one on its side."""
        yes, no = (
            (sign * usual).where(sign * usual > 0, torch.nan).nanmean(dim=0).nan_to_num(1e-3)
            for sign in (1, -1)
        )
        return torch.where(labels.isnan(), logits, torch.where(labels == 1, yes, -no))


class HybridPCBM(PCBM):
    """A PCBM, plus a linear function of the features that mends what it gets wrong."""

    label = "PCBM-h"
    has_side_channel = True

    def __init__(self, design: Design, sparsity: float = 2e-4) -> None:
        super().__init__(design, sparsity)
        self.residual = nn.Linear(design.features, design.outputs)

    def decide(self, concepts: Tensor, side: Tensor | None = None) -> Tensor:
        return self.readout(concepts) + self.residual(side)

    def head_loss(self, batch: Batch, margins: Tensor, h: Tensor) -> Tensor:
        whole = batch.target_loss(self.readout(margins).detach() + self.residual(h))
        penalty = 0.001 * self.residual.weight.square().mean()
        loss = super().head_loss(batch, margins, h) + whole + penalty
        return batch.regularised(loss, self, margins, self.decide(margins, h))
