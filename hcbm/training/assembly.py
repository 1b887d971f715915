"""From a recipe to a model."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from hcbm.data.schema import Schema
from hcbm.models.architectures import ARCHITECTURES, Oracle
from hcbm.models.backbone import Backbone, FromScratch, Sizes, SmallCNN
from hcbm.models.base import Design, Model
from hcbm.models.deep import DeepCNN
from hcbm.support.machine import torch_threads
from hcbm.support.seeds import stream
from hcbm.training.recipe import PAPER, Recipe

_GLOBAL_GENERATOR = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """PyTorch's layers draw their weights from its global generator: borrow it, and restore it."""
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream(seed, "weights"))
        yield


def threads_for(model: torch.nn.Module) -> AbstractContextManager[None]:
    """One thread for a network trained from scratch, and the caller's for a pretrained one."""
    small = isinstance(getattr(model, "backbone", None), FromScratch)
    return torch_threads(1 if small else torch.get_num_threads())


def assemble(
    recipe: Recipe, schema: Schema, seed: int, backbone: Backbone | Sizes | None = None
) -> Model | Oracle:
    """A new model on its own network, on ``backbone``, or on cached features of given sizes."""
    with seeded(seed):
        if recipe.model == "oracle":
            return Oracle(schema)
        base = backbone or (SmallCNN() if recipe.network == PAPER else DeepCNN(recipe.network))
        sizes, module = (base, None) if isinstance(base, Sizes) else (base.sizes, base)
        design = Design(schema, sizes, recipe.dropout or 0.0, recipe.bottleneck, recipe.head_width)
        return ARCHITECTURES[recipe.model](design, module)
