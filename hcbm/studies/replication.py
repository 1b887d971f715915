"""The first paper's experiments on ConceptShapes, at full scale."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

from hcbm.data.shapes.generate import concept_shapes
from hcbm.models.architectures import ARCHITECTURES, CONCEPT_MODELS, MODELS
from hcbm.studies.sweeps import search_step, sweep_step, winner
from hcbm.studies.tables import Step, needed
from hcbm.training.recipe import Recipe

CLASSES, SIZES, SEEDS = (10, 15, 21), (50, 100, 150, 200, 250), 10
SEARCH_SIZE, SIGNAL = 100, 0.98
ENDS = FEW, MANY = min(SIZES), max(SIZES)
SIGNALS, FEWER_SEEDS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0), 5  # for the appendix
shapes = cache(concept_shapes)


def search(_: Path) -> Iterator[Step]:
    for classes, model in product(CLASSES, ARCHITECTURES):
        step = search_step(partial(shapes, classes, 9), Recipe(model), SEARCH_SIZE)
        yield step.labelled(classes=classes)


def winners(folder: Path | None = None) -> dict[int, dict[str, Recipe]]:
    """The six recipes for each number of classes."""
    trials = needed("search", folder)
    return {
        classes: {m: winner(Recipe(m), trials[trials["classes"] == classes]) for m in MODELS}
        for classes in CLASSES
    }


def data_efficiency(folder: Path) -> Iterator[Step]:
    best = winners(folder)
    for seed, classes, size in product(range(SEEDS), CLASSES, SIZES):
        yield shapes_step([*best[classes].values()], size, seed, classes)


def untuned_standard(_: Path) -> Iterator[Step]:
    for seed, classes in product(range(SEEDS), CLASSES):
        yield shapes_step([Recipe("standard")], FEW, seed, classes)


def signal(folder: Path) -> Iterator[Step]:
    recipes = [*winners(folder)[10].values()]
    for seed, strength, size in product(range(FEWER_SEEDS), SIGNALS, ENDS):
        yield shapes_step(recipes, size, seed, signal=strength)


def five_concepts(folder: Path) -> Iterator[Step]:
    best = winners(folder)
    for seed, classes, size in product(range(FEWER_SEEDS), CLASSES, ENDS):
        yield shapes_step([*best[classes].values()], size, seed, classes, concepts=5)


def hard_bottleneck(folder: Path) -> Iterator[Step]:
    best = winners(folder)[10]
    recipes = [replace(best[model], bottleneck="hard") for model in CONCEPT_MODELS]
    for seed, size in product(range(FEWER_SEEDS), ENDS):
        yield shapes_step(recipes, size, seed)


def shapes_step(
    recipes: Sequence[Recipe],
    size: int,
    seed: int,
    classes: int = 10,
    concepts: int = 9,
    signal: float = SIGNAL,
) -> Step:
    step = sweep_step(partial(shapes, classes, concepts, signal), recipes, [size], seed)
    return step.labelled(classes=classes, concepts=concepts, signal=signal)
