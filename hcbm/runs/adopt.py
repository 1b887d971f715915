"""Wrap modules that were trained elsewhere as a run."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hcbm.data.dataset import Dataset
from hcbm.models.backbone import Features
from hcbm.models.base import Design, Encoding, Model
from hcbm.store import saving
from hcbm.store.run import Run
from hcbm.support.identity import state_of
from hcbm.support.machine import pick_device
from hcbm.sweeps.runner import Runner
from hcbm.training.loop import evaluate
from hcbm.training.problem import module_shape, prepare
from hcbm.training.recipe import FRESH, Recipe


def adopt(
    data: Dataset,
    encode: nn.Module,
    decide: nn.Module,
    *,
    name: str = "Adopted",
    bottleneck: str = "soft",
    image_size: int | None = None,
) -> Run:
    """Score a model from elsewhere on some data, and store it as a run. Its modules are copied.

    Args:
        data: With the classes and concepts in the model's own order.
        encode: From images in [0, 1] (or ready features) to concept logits, N x k, or to a pair of
            those and a side channel. It does its own normalisation. For a concept that is a number,
            give its standard score over the training images in place of a logit.
        decide: From the concepts' probabilities, and the side channel if there is one, to class
            logits. For regression, to the target in its own units.
        name: For tables and reports.
        bottleneck: ``hard`` gives ``decide`` the concepts as they are shown, and ``logit`` their
            logits.
        image_size: The side of the square to which images are scaled. By default tensors stay as
            they are, and files are scaled to their usual side, up to 224.
    """
    for what, module in (("encode", encode), ("decide", decide)):
        if not isinstance(module, nn.Module):
            raise ValueError(
                f"{what} must be an nn.Module, so as to be copied, not {module!r:.60}."
            )
    runner = Runner(data, workers=1)
    shape = (data.features,) if data.features else (3, *module_shape(data, image_size))
    halves = nn.ModuleList(copy.deepcopy([encode, decide])).cpu().float()

    class Adopted(Model):
        def __init__(self, design: Design, modules: str) -> None:
            super().__init__(design)
            self.encoder, self.head = copy.deepcopy(halves)

        def read(self, features: Features) -> Encoding:
            found: Any = self.encoder(features.final.unflatten(1, shape))
            return Encoding(*found) if isinstance(found, tuple | list) else Encoding(found)

        def decide(self, concepts: Tensor, side: Tensor | None = None) -> Tensor:
            target = self.head(concepts) if side is None else self.head(concepts, side)
            mean, deviation = self.schema.target_moments
            return (target - mean) / deviation if self.schema.regression else target

    Adopted.__name__ = str(name)
    pixels: Any = {"backbone": nn.Flatten(), "views": FRESH, "image_size": image_size}
    fields: Any = {"bottleneck": bottleneck} | ({} if data.features else pixels)
    recipe = Recipe(Adopted, options={"modules": state_of(halves)}, **fields)  # for the key
    plan = runner.plan(recipe, None, 0)
    if (stored := saving.find(plan, data)) is not None:
        return stored
    job, device = plan.job, pick_device(None)
    problem = prepare(data, job.recipe, torch.arange(0), job.subset.val, device, plan.start)
    return saving.save(plan, evaluate(problem, job, device), data, runner.fingerprint)
