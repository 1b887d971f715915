"""Searches and sweeps as the rows of a recorded table."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from hcbm.analysis.metrics import mpo
from hcbm.data.dataset import Dataset
from hcbm.experiments.run import Run, load_run
from hcbm.experiments.runner import Size
from hcbm.experiments.search import tune
from hcbm.experiments.sweep import sweep
from hcbm.studies.tables import Step
from hcbm.training.recipe import DEFAULTS, Recipe

TUNINGS = ("defaults", "once", "each")
Source = Callable[[], Dataset]  # listing a table's steps need not make its data
Extras = Callable[[Run], dict[str, Any]]


def sweep_rows(
    data: Dataset,
    recipes: Sequence[Recipe],
    sizes: Sequence[Size],
    seeds: int | list[int],
    extras: Extras | None = None,
    **cluster: Any,
) -> pd.DataFrame:
    """A sweep's table, with each run's MPO curve as JSON, cut where it reaches zero."""
    table, more = sweep(data, recipes, sizes, seeds, **cluster), []
    for run in map(load_run, table["key"]):
        row = (extras(run) if extras else {}) | {"bottleneck": run.recipe.bottleneck}
        if run.status == "complete" and "mpo_1" in run.metrics:
            logits, binary = run.predictions.concepts, ~run.schema.numeric
            assert logits is not None
            curve = mpo(logits[:, binary], data.test.concepts[:, binary]).tolist()
            row["mpo"] = json.dumps([round(s, 4) for s in curve if s], separators=(",", ":"))
        more.append(row | {"hardware": run.details["environment"]["hardware"]})
    return table.join(pd.DataFrame(more))


def sweep_step(
    source: Source,
    recipes: Sequence[Recipe],
    sizes: Sequence[Size],
    seed: int,
    extras: Extras | None = None,
) -> Step:
    def step(some: Sequence[Recipe], at: Sequence[Size]) -> Step:
        where: dict[str, Any] = {"recipe": list(map(str, some)), "size": at, "seed": [seed]}
        return Step(where, lambda: sweep_rows(source(), some, at, [seed], extras))

    runs = [step([recipe], [size]) for recipe, size in product(recipes, sizes)]
    return replace(step(recipes, sizes), parts=runs)


def search_step(source: Source, base: Recipe, size: int) -> Step:
    """One model's search over the paper's grid, a row a trial."""
    step = Step({"model": [base.model]}, lambda: tune(source(), base, size, prune=True).trials)
    return step.labelled(size=size, bottleneck=base.bottleneck)


def winner(base: Recipe, trials: pd.DataFrame) -> Recipe:
    """The recipe that won a recorded search from ``base``. The oracle is not tuned."""
    if base.model == "oracle":
        return base
    own = trials[(trials["model"] == base.model) & (trials["bottleneck"] == base.bottleneck)]
    if own.empty:
        raise ValueError(f"The search for {base} is not recorded yet.")
    best = own[own["status"] == "complete"].sort_values("val_loss", kind="stable").iloc[0].dropna()
    return replace(base, **{name: best[name] for name in DEFAULTS if name in best})


def tuned_rows(
    data: Dataset,
    recipes: Sequence[Recipe],
    sizes: Sequence[Size],
    seeds: int | list[int],
    tuning: str,
    usual_size: int,
    extras: Extras | None = None,
    **cluster: Any,
) -> pd.DataFrame:
    """A sweep of recipes at their ``defaults``, tuned ``once``, or tuned at ``each`` size.

    The one search is at ``usual_size``, or at the largest size if that is smaller.
    """

    def best(size: Size) -> list[Recipe]:
        searched = [recipe for recipe in recipes if recipe.model != "oracle"]
        if tuning == "defaults" or not searched:
            return list(recipes)
        images = size if isinstance(size, int) else None
        winners = tune(data, searched, images, prune=True, **cluster).best
        return [winners.get(recipe.model, recipe) for recipe in recipes]

    if tuning == "each":
        tables = [sweep_rows(data, best(size), [size], seeds, extras, **cluster) for size in sizes]
        return pd.concat(tables, ignore_index=True)
    largest = max(size if isinstance(size, int) else usual_size for size in sizes)
    return sweep_rows(data, best(min(usual_size, largest)), sizes, seeds, extras, **cluster)
