"""The models of Margeloiu et al., and their test with one concept at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from hcbm.analysis.interventions import corrected_error
from hcbm.data.dataset import Dataset
from hcbm.experiments.measure import gather
from hcbm.experiments.run import Run, load_run
from hcbm.experiments.runner import Runner, Size
from hcbm.experiments.sweep import sweep
from hcbm.studies.remember import Row, remembered
from hcbm.training.recipe import Recipe

ALL_CONCEPTS, HEAD = "all", 50
EPOCHS = 30  # for the one-concept test, which has many runs
Seeds = int | Sequence[int]


def koh_recipes(base: Recipe, concepts: int, weight: float | None = None) -> dict[str, Recipe]:
    """Koh et al.'s three CBMs and a hard one. ``weight`` is λ, which weighs a sum over concepts."""
    if base.backbone is None:
        cbm, usual = replace(base, model="cbm", head_width=HEAD), 1.0
    else:  # as they train on CUB
        cbm, usual = replace(base, model="cbm", head_width=0, balance_concepts=True), 0.01
    total = concepts * (usual if weight is None else weight)
    return {
        "joint": replace(cbm, bottleneck="logit", concept_weight=total),
        "sequential": replace(cbm, regime="sequential", bottleneck="logit"),
        "independent": replace(cbm, regime="independent"),
        "hard": replace(cbm, regime="independent", bottleneck="hard"),
    }


def train_named(
    data: Dataset, recipes: Mapping[str, Recipe], size: Size, seeds: Seeds
) -> dict[int, dict[str, Run]]:
    """Each seed's runs, by the names of their recipes."""
    numbers = sweep(data, recipes.values(), size, seeds)["seed"].unique().tolist()
    with Runner(data) as runner:
        return {
            seed: {name: load_run(runner.plan(r, size, seed).key) for name, r in recipes.items()}
            for seed in numbers
        }


def error_of(metrics: Mapping[str, float], prefix: str = "") -> float:
    """The RMSE, or the share of wrong classes."""
    return metrics.get(f"{prefix}rmse", 1 - metrics.get(f"{prefix}accuracy", math.nan))


def run_row(name: str, run: Run) -> Row:
    """What every table says of a run."""
    scores = {k: v for k, v in run.metrics.items() if not k.startswith(("val_", "mpo"))}
    error = error_of(scores)
    row: dict[str, Any] = {"data": run.details["data"], "model": name, "size": run.size or "all"}
    return row | {"seed": run.seed, "error": error, **scores, "status": run.status, "key": run.key}


def one_concept(
    data: Dataset,
    concept: str,
    base: Recipe,
    size: Size,
    seeds: Seeds,
    weight: float = 1.0,
    only_joint: bool = False,
) -> pd.DataFrame:
    """A column of the paper's Table 1: the test error with one concept, or with ``all``."""
    if concept != ALL_CONCEPTS:
        data = data.with_concepts([data.concept_names.index(concept)])
    names = ["joint"] if only_joint else ["joint", "sequential", "independent"]
    recipes = koh_recipes(base, len(data.concepts), weight)
    as_on_oai = {n: replace(recipes[n], head_width=HEAD, balance_concepts=False) for n in names}
    rows = []
    for runs in train_named(data, as_on_oai, size, seeds).values():
        rows += [run_row(name, run) for name, run in runs.items()]
        if "independent" in runs and runs["independent"].status == "complete":
            rows += _oracle(runs["independent"], data)
    return pd.DataFrame(rows).assign(concept=concept, weight=weight)


def _oracle(independent: Run, data: Dataset) -> list[Row]:
    """The concept oracle is the independent CBM's head, given the true concepts."""

    def measure() -> list[Row]:
        kept = ("data", "model", "size", "seed", "status", "key")
        row = {
            name: value for name, value in run_row("oracle", independent).items() if name in kept
        }
        return [row | {"error": corrected_error(gather(independent, data))}]

    return remembered([independent], "oracle", measure)
