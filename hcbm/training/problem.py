"""Fit a recipe to a data set, and gather all that training it needs."""

import hashlib
import statistics
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn

from hcbm.data.dataset import Dataset, Split
from hcbm.data.schema import Schema
from hcbm.models.backbone import Backbone, OwnBackbone, ReadyFeatures, Sizes, SmallCNN
from hcbm.models.pretrained import PretrainedBackbone, describe, load_backbone
from hcbm.support.files import digest
from hcbm.support.identity import code_of
from hcbm.training.assembly import seeded
from hcbm.training.cache import cached_features, cached_squares
from hcbm.training.feeds import CropFeed, Feed, TensorFeed
from hcbm.training.recipe import AUTO, FRESH, PAPER, Recipe

MOST_VIEWS, VIEW_BUDGET = 4, 10_000


@dataclass(frozen=True)
class Part:
    """One split's inputs and labels."""

    feed: Feed
    targets: Tensor
    concepts: Tensor


@dataclass(frozen=True)
class Problem:
    """A data set in the form that some recipes train on. This is what workers are sent."""

    schema: Schema
    backbone: Backbone | Sizes | None
    train: Part
    val: Part
    test: Part

    def packed(self) -> Self:
        parts = self.train, self.val, self.test
        train, val, test = (replace(part, feed=part.feed.packed()) for part in parts)
        return replace(self, train=train, val=val, test=test)


@dataclass(frozen=True)
class Pretrained:
    """A backbone with its starting weights."""

    name: str  # or for a user's module, the hash of its code
    backbone: PretrainedBackbone | OwnBackbone

    @cached_property
    def content(self) -> bytes:
        state = self.backbone.network.state_dict()
        return safetensors.torch.save({k: v.contiguous().clone() for k, v in state.items()})

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def identity(self) -> str:
        """Its weights, and for a Hugging Face model its architecture and normalisation."""
        config = dict(getattr(self.backbone, "config", {}))
        if not config:
            return self.digest
        config["model"] = config["model"] | {"transformers_version": None}
        return digest([self.digest, config])


def adapt(recipe: Recipe, data: Dataset) -> Recipe:
    """Fill in every unset field for this data, and refuse what has no meaning on it."""
    recipe = recipe.resolved(on_features=data.features is not None)
    kind, balance = recipe.kind, recipe.balance_classes
    recipe = replace(
        recipe,
        balance_classes=data.uneven if balance == AUTO else balance,
        head_width=recipe.width_of_head(len(data.concepts)),
    )
    if (kind.has_concepts or kind.reads == "concepts") and not data.concepts:
        raise ValueError(f"{recipe.name} needs concepts, and {data.name} has none.")
    if data.regression and recipe.keep == "best_accuracy":
        raise ValueError("keep='best_accuracy' has no meaning for regression; use 'best_loss'.")
    if data.regression and recipe.balance_classes:
        raise ValueError("balance_classes has no meaning for regression.")
    continuous = [concept.name for concept in data.concepts if concept.kind == "continuous"]
    if continuous and kind.has_concepts and recipe.bottleneck == "hard":
        raise ValueError(f"A hard bottleneck cannot round the continuous {continuous[0]!r}.")
    for_images = recipe.backbone, recipe.network != PAPER, recipe.flips, recipe.shift
    if data.features and any(value not in (None, False) for value in for_images):
        raise ValueError(f"{data.name} holds ready features, so {recipe} has no images to work on.")
    if recipe.backbone is None:
        return recipe
    if recipe.mirror == AUTO:
        recipe = replace(recipe, mirror=data.symmetry is not None)
    if isinstance(recipe.backbone, nn.Module):
        return replace(recipe, views=recipe.views or 0)

    name, fixed_side = describe(recipe.backbone)
    if fixed_side and recipe.image_size not in (None, fixed_side):
        raise ValueError(f"image_size must be {fixed_side} for {name}, not {recipe.image_size}.")
    side = fixed_side or recipe.image_size or _usual_side(data.train)
    views = recipe.views
    if views is None:
        views = FRESH if recipe.finetune else min(MOST_VIEWS, VIEW_BUDGET // len(data.train))
    return replace(recipe, backbone=name, image_size=side, views=views)


def pretrained(recipe: Recipe, data: Dataset) -> Pretrained | None:
    """The backbone that an adapted recipe starts from."""
    if recipe.backbone is None:
        return None
    if isinstance(recipe.backbone, nn.Module):
        with seeded(0):
            own = OwnBackbone(
                recipe.backbone, module_shape(data, recipe.image_size), recipe.finetune
            )
        return Pretrained(str(code_of(own.network).hash), own)
    file = Path(recipe.weights or "")
    version = file.stat().st_mtime_ns if file.is_file() else None
    return _load(recipe.backbone, recipe.weights, version, recipe.image_size, recipe.finetune)


def module_shape(data: Dataset, image_size: int | None) -> tuple[int, int]:
    """What a user's module is given: tensors at their own size, and files scaled to a square."""
    if image_size is None and isinstance(pixels := data.train.pixels, Tensor):
        return pixels.shape[1], pixels.shape[2]
    side = image_size or _usual_side(data.train)
    return side, side


@lru_cache(maxsize=2)
def _load(name: str, weights: str | None, _: int | None, side: int, finetune: bool) -> Pretrained:
    with seeded(0):
        return Pretrained(name, load_backbone(name, weights, side, finetune))


def runs_from_pixels(recipe: Recipe) -> bool:
    """Whether a backbone is run at every step, and not replaced by its cached features."""
    return recipe.finetune or recipe.views == FRESH


def input_form(recipe: Recipe) -> tuple[object, ...]:
    """Adapted recipes with the same form can share a ``Problem``."""
    if recipe.backbone is None:
        return (recipe.kind.reads == "concepts",)
    network = recipe.backbone, recipe.weights, recipe.finetune, recipe.image_size
    return (*network, recipe.views, recipe.kind.reads)


def prepare(
    data: Dataset,
    recipe: Recipe,
    train: Tensor,
    val: Tensor,
    device: torch.device,
    start: Pretrained | None = None,
) -> Problem:
    """Ready these training and validation rows, and the test set, for an adapted recipe.

    ``start`` is its backbone, if it has one.
    """

    def part(split: Split, rows: Tensor, training: bool = False) -> Part:
        feed: Feed
        if recipe.kind.reads == "concepts":
            feed = TensorFeed(split.concepts)
        elif data.features:
            feed = TensorFeed(split.images())
        elif start is None:
            feed = _small_images(split, rows)
        elif runs_from_pixels(recipe):
            feed = CropFeed(split.pixels, rows, start.backbone, augment=recipe.views == FRESH)
        else:
            views = 1 + int(recipe.views or 0) * training
            network, stages = start.name + start.identity, recipe.kind.reads == "stages"
            feed = cached_features(split, rows, views, start.backbone, network, stages, device)
        return Part(feed, split.targets, split.concepts)

    return Problem(
        Schema.of(data),
        base_of(recipe, data, start),
        part(data.train, train, training=True),
        part(data.val, val),
        part(data.test, torch.arange(len(data.test))),
    )


def base_of(recipe: Recipe, data: Dataset, start: Pretrained | None) -> Backbone | Sizes | None:
    """What ``assemble`` builds on while a recipe trains."""
    if start is None:
        return ReadyFeatures(data.features) if data.features else None
    return start.backbone if runs_from_pixels(recipe) else start.backbone.sizes


def _small_images(split: Split, rows: Tensor) -> Feed:
    if isinstance(split.pixels, Tensor) and split.pixels.shape[1:3] == (SmallCNN.side,) * 2:
        return TensorFeed(split.pixels)
    with seeded(0):
        backbone = SmallCNN()
    return cached_squares(split, rows, backbone)


def _usual_side(split: Split) -> int:
    shapes = [split.pixels.shape[1:3]] if isinstance(split.pixels, Tensor) else split.pixels.shapes
    return max(32, min(224, statistics.median_low(min(shape) for shape in shapes)))
