"""Every table under ``book/results/``, and the steps that make it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from hcbm.attacks.attack import EPSILON
from hcbm.data.dataset import Dataset
from hcbm.data.shapes.graded import graded_shapes
from hcbm.experiments.sweep import fit
from hcbm.studies import exposure, photographs, replication, scarcity, tables
from hcbm.studies.exposure import VICTIM, VICTIM_SIZE
from hcbm.studies.regimes import ALL_CONCEPTS, EPOCHS, one_concept
from hcbm.studies.regions import CUB_GROUPS, region_scores, saliency_runs
from hcbm.studies.reliance import attribution_agreement, reliance
from hcbm.studies.replication import shapes
from hcbm.studies.tables import Step
from hcbm.support.checks import one_of
from hcbm.training.recipe import Recipe

SMALL, FROZEN = Recipe("cbm"), Recipe("cbm", backbone=photographs.BACKBONE, lr=1e-3)
WEIGHTS = (0.01, 0.1, 10.0, 100.0)  # values of λ beside 1
LEVELS = (2, 4, 8, 16, 32, 64, 102)  # ε, out of 255
Steps = Iterator[Step]


def record(name: str, data: Dataset | None, folder: Path) -> Path:
    planned = steps(name, data, folder)
    return tables.record(
        name, planned, {} if data is None else photographs.describe_data(data), folder
    )


def steps(name: str, data: Dataset | None, folder: Path) -> list[Step]:
    name = one_of("TABLE", name, [*SYNTHETIC, *REAL])
    if (name in REAL) != (data is not None):
        raise ValueError(f"The table {name} {'needs' if name in REAL else 'takes no'} DATA.")
    return list(SYNTHETIC[name](folder) if data is None else REAL[name](data, folder))


def _step(data: Dataset, seed: int, compute: Callable[[], pd.DataFrame], **more: Any) -> Step:
    labels = {"data": data.name, "seed": seed} | more
    return Step({name: [value] for name, value in labels.items()}, compute)


def _one_concept(_: Path) -> Steps:
    sets = (graded_shapes(), 1000), (shapes(10, 5), 100)
    for seed, (data, size) in product(range(5), sets):
        for concept in [*data.concept_names, ALL_CONCEPTS]:
            column = partial(
                one_concept, data, concept, replace(SMALL, epochs=EPOCHS), size, [seed]
            )
            yield _step(data, seed, column, concept=concept, weight=1.0)
            if seed < 3 and concept == data.concept_names[0]:
                for weight in WEIGHTS:
                    joint = partial(column, weight, only_joint=True)
                    yield _step(data, seed, joint, concept=concept, weight=weight)


def _by_seed(
    study: Callable[..., pd.DataFrame],
    sets: Sequence[Dataset],
    base: Recipe,
    size: int | None,
    seeds: int,
) -> Steps:
    for seed, data in product(range(seeds), sets):
        yield _step(data, seed, partial(study, data, base, size, [seed]))


def _saliency(data: Dataset, base: Recipe, size: int | None, seeds: list[int]) -> pd.DataFrame:
    [runs] = saliency_runs(data, base, size, seeds)
    if base.backbone is None:
        return region_scores(runs, data, images=50)
    return region_scores(runs, data, images=6, steps=16, groups=CUB_GROUPS)


def _attack(
    data: Dataset, name: str, recipe: Recipe, seed: int, count: int | None, **options: Any
) -> Step:
    def compute() -> pd.DataFrame:
        run = fit(data, recipe, VICTIM_SIZE if recipe.backbone is None else None, seed)
        planned = options["method"] == "planned"
        summary = exposure.with_limit if planned else exposure.exposure
        return pd.DataFrame([summary(name, run, data, count, **options)])

    epsilon = round(options.get("epsilon", EPSILON), 6)
    return _step(data, seed, compute, model=name, method=options["method"], epsilon=epsilon)


def _attacked_sets() -> tuple[Dataset, Dataset]:
    return shapes(10, 5), shapes(21, 9)


def _attack_search(_: Path) -> Steps:
    def search(data: Dataset) -> pd.DataFrame:
        return exposure.search_attack(fit(data, VICTIM, VICTIM_SIZE), data)

    return (_step(data, 0, partial(search, data)) for data in _attacked_sets())


def _attack_table(folder: Path) -> Steps:
    trials = tables.needed("attack_search", folder)
    for seed, data in product(range(3), _attacked_sets()):
        best = exposure.best_settings(trials[trials["data"] == data.name])
        yield _attack(data, "cbm", VICTIM, seed, None, method="masked", **best)
        yield _attack(data, "cbm", VICTIM, seed, None, method="pgd", alpha=best["alpha"])
        yield _attack(data, "cbm", VICTIM, seed, None, method="planned")


def _attack_epsilon(_: Path) -> Steps:
    for seed, level, method in product(range(3), LEVELS, ("masked", "planned")):
        yield _attack(shapes(10, 5), "cbm", VICTIM, seed, 128, method=method, epsilon=level / 255)


def _attack_models(_: Path) -> Steps:
    recipes = exposure.victims() | {"cbm_untuned": SMALL}
    for seed, (name, recipe) in product(range(3), recipes.items()):
        for options in ({"method": "masked"}, {"method": "planned"}):
            yield _attack(shapes(10, 5), name, recipe, seed, 128, **options)


def _attack_cub(data: Dataset, _: Path) -> Steps:
    """At the paper's 224 pixels Algorithm 1 takes a core a minute an image, so most are smaller."""
    settings = dict.fromkeys(("masked", "pgd"), exposure.CUB_SETTINGS)
    settings["planned"] = {"epsilon": 1 / 255, "steps": 100}
    for (pixels, count), method in product(((112, 100), (224, 32)), settings):
        recipe = replace(FROZEN, image_size=pixels)
        step = _attack(data, "cbm", recipe, 0, count, method=method, **settings[method])
        yield step.labelled(pixels=pixels)


SYNTHETIC: dict[str, Callable[[Path], Steps]] = {
    "search": replication.search,
    "data_efficiency": replication.data_efficiency,
    "untuned_standard": replication.untuned_standard,
    "signal": replication.signal,
    "five_concepts": replication.five_concepts,
    "hard_bottleneck": replication.hard_bottleneck,
    "efficient": scarcity.efficient,
    "efficient_ablation": scarcity.ablation,
    "one_concept": _one_concept,
    "reliance": lambda _: _by_seed(reliance, [shapes(10, 9), shapes(21, 5)], SMALL, 100, 5),
    "attribution": lambda _: _by_seed(attribution_agreement, [shapes(10, 9)], SMALL, 100, 5),
    "saliency": lambda _: _by_seed(_saliency, [shapes(10, 9)], SMALL, 100, 5),
    "attack_search": _attack_search,
    "attack_table": _attack_table,
    "attack_epsilon": _attack_epsilon,
    "attack_models": _attack_models,
}
REAL: dict[str, Callable[[Dataset, Path], Steps]] = {
    "cub_search": photographs.cub_search,
    "cub": photographs.cub,
    "efficient_authors": scarcity.on_authors_images,
    "efficient_wbcatt": scarcity.on_cells,
    "wbcatt": lambda data, _: photographs.design_steps(data, photographs.wbcatt_design()),
    "reliance_cub": lambda data, _: _by_seed(reliance, [data], FROZEN, None, 3),
    "attribution_cub": lambda data, _: _by_seed(attribution_agreement, [data], FROZEN, None, 3),
    "saliency_cub": lambda data, _: _by_seed(_saliency, [data], FROZEN, None, 3),
    "attack_cub": _attack_cub,
}


def trains_on_generated_images(name: str) -> bool:
    return name in SYNTHETIC or name == "efficient_authors"
