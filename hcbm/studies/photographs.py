"""The first paper's sweeps on real images: CUB and WBCAtt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hcbm.analysis.metrics import mpo
from hcbm.data.dataset import Dataset
from hcbm.data.inspection import describe
from hcbm.experiments.run import Run
from hcbm.experiments.runner import ALL, Runner, Size
from hcbm.models.architectures import ARCHITECTURES, CONCEPT_MODELS, MODELS
from hcbm.studies.sweeps import search_step, sweep_step, tuned_rows, winner
from hcbm.studies.tables import Results, Step, needed
from hcbm.training.recipe import Recipe

BACKBONE, SEEDS, CUB_SEARCH_SIZE = "resnet18.a1_in1k", 3, 15
CUB_SIZES: list[Size] = [5, 10, 15, 20, 25, ALL]
Design = list[tuple[list[Recipe], Sequence[Size]]]  # sweeps: their recipes and sizes


def cub_design(
    backbone: str = BACKBONE,
    weights: str | None = None,
    epochs: int = 50,
    sizes: Sequence[Size] = CUB_SIZES,
) -> Design:
    """Six models on a frozen backbone, and the four with concepts again with hard bottlenecks."""
    base = Recipe("standard", backbone=backbone, weights=weights, epochs=epochs)
    soft = [replace(base, model=model) for model in MODELS]
    hard = [replace(base, model=model, bottleneck="hard") for model in CONCEPT_MODELS]
    return [(soft, sizes), (hard, sizes)]


def wbcatt_design(
    backbone: str = BACKBONE, weights: str | None = None, epochs: int = 50, size: int = 100
) -> Design:
    """CBM-Res on three networks at one size; then, on all the data, what is cheap enough."""
    frozen = Recipe("cbm_res", backbone=backbone, weights=weights, lr=1e-3, epochs=epochs)
    finetuned = replace(frozen, finetune=True, lr=None, epochs=max(1, epochs // 5))
    scratch = Recipe("cbm_res", epochs=epochs)
    every_model = [replace(frozen, model=model) for model in ARCHITECTURES]
    return [([frozen, scratch], [size]), ([finetuned], [size]), ([*every_model, scratch], [ALL])]


def run_design(
    data: Dataset, design: Design, seeds: int | list[int], origin: str, tuning: str = "defaults"
) -> Results:
    if data.regression:
        raise ValueError(f"This chapter compares accuracies, and {data.name} has no classes.")
    with Runner(data) as runner:  # checks every run before training any
        for recipes, sizes in design:
            for recipe, size in product(recipes, sizes):
                runner.plan(recipe, size, 0)
    tables = [
        tuned_rows(data, recipes, sizes, seeds, tuning, CUB_SEARCH_SIZE, _network)
        for recipes, sizes in design
    ]
    return Results(pd.concat(tables, ignore_index=True), describe_data(data), origin)


def design_steps(data: Dataset, design: Design) -> Iterator[Step]:
    for seed, (recipes, sizes) in product(range(SEEDS), design):
        yield sweep_step(lambda: data, recipes, sizes, seed, _network)


def cub_search(data: Dataset, _: Path) -> Iterator[Step]:
    bases = [base for recipes, _ in cub_design() for base in recipes if base.model != "oracle"]
    return (search_step(lambda: data, base, CUB_SEARCH_SIZE) for base in bases)


def cub(data: Dataset, folder: Path) -> Iterator[Step]:
    trials = needed("cub_search", folder)
    tuned = [([winner(base, trials) for base in bases], sizes) for bases, sizes in cub_design()]
    return design_steps(data, tuned)


def _network(run: Run) -> dict[str, Any]:
    recipe = run.recipe
    network = "scratch" if recipe.backbone is None else "finetuned" if recipe.finetune else "frozen"
    file = f" with {Path(recipe.weights).name}" if recipe.weights else ""
    return {"network": network, "backbone": recipe.backbone and recipe.backbone + file}


def describe_data(data: Dataset) -> dict[str, Any]:
    binary = data.test.concepts[:, [not concept.numeric for concept in data.concepts]]
    return {
        "classes": len(data.class_names),
        "concepts": binary.shape[1],
        "images": [len(split) for split in data.splits.values()],
        "mpo_all_absent": [round(v, 4) for v in mpo(-torch.ones_like(binary), binary).tolist()],
        "fingerprint": data.fingerprint(),
        "inspection": describe(data),
    }
