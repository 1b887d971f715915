"""Every test that has a meaning for a user's data, on a few models."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from hcbm.analysis.evidence import concept_model
from hcbm.analysis.metrics import score
from hcbm.analysis.saliency import saliency
from hcbm.data.dataset import Dataset
from hcbm.data.schema import Schema
from hcbm.data.subsets import check_size, draw_subset
from hcbm.experiments.attacks import correct_rows, framed
from hcbm.experiments.measure import check_data
from hcbm.experiments.run import Run
from hcbm.models.architectures import ARCHITECTURES, CONCEPT_MODELS
from hcbm.models.base import Output
from hcbm.studies.exposure import with_limit
from hcbm.studies.regimes import Seeds, error_of, train_named
from hcbm.studies.regions import untrained
from hcbm.studies.reliance import measure_all
from hcbm.studies.remember import Row, remembered
from hcbm.support.progress import progress, quietly
from hcbm.support.seeds import generator
from hcbm.training.recipe import ENCODER, Recipe

IMAGE_PASSES = 120_000  # that a run gets by default, within the limits on epochs
NARROWEST_HEAD = 16
BySeed = Mapping[int, Mapping[str, Run]]


def train_models(
    data: Dataset, size: int | None, seeds: Seeds, epochs: int | None, **network: str | None
) -> BySeed:
    """The five architectures, and the independent CBM with and without rounding."""
    _check_concepts(data)
    images = len(draw_subset(data, check_size(data, size), 0).train)
    epochs = epochs or min(max(round(IMAGE_PASSES / images), 5), 300)
    base = Recipe("cbm", epochs=epochs, lr=0.001, **network)  # type: ignore[arg-type]
    if len(data.concepts) < NARROWEST_HEAD:  # or all its units might start dead
        base = replace(base, head_width=NARROWEST_HEAD)
    if base.backbone is None:  # a few decays, however many epochs there are
        base = replace(base, decay_every=max(1, round(epochs / 4)))
    recipes = {model: replace(base, model=model) for model in ARCHITECTURES}
    recipes["independent"] = replace(base, regime="independent")
    if all(concept.kind != "continuous" for concept in data.concepts):
        recipes["hard"] = replace(recipes["independent"], bottleneck="hard")
    return train_named(data, recipes, size, seeds)


def name_runs(runs: Sequence[Run], data: Dataset) -> BySeed:
    """Runs that differ only in their seed are one model. A second of its kind gets a number."""
    variants: dict[str, list[tuple[Recipe, int | None]]] = defaultdict(list)
    by_seed: dict[int, dict[str, Run]] = defaultdict(dict)
    _check_concepts(data)
    whole = [run for run in runs if run.recipe.model != "oracle" and run.recipe.regime != ENCODER]
    if len(whole) < len(runs):
        message = f"Runs left out as oracles or bare encoders: {len(runs) - len(whole)}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    for run in whole:
        check_data(run, data)
        kind, variant = _kind(run.recipe), (run.recipe, run.size)
        variants[kind] += [variant] * (variant not in variants[kind])
        number = variants[kind].index(variant) + 1
        by_seed[run.seed][kind if number == 1 else f"{kind} #{number}"] = run
    if not any(run.recipe.model in CONCEPT_MODELS for run in whole):
        raise ValueError("An audit needs a run of a model with concepts, and none of these is.")
    return by_seed


def measure_runs(by_seed: BySeed, data: Dataset) -> pd.DataFrame:
    """A row a run. ``val_error`` is the only column that a choice may rest on."""
    table = measure_all(by_seed, data)
    runs = [run for named in by_seed.values() for run in named.values()]
    table["val_error"] = [error_of(run.metrics, "val_") for run in runs]
    if any("mpo_1" in run.metrics for run in runs):
        table["mpo_1"] = [run.metrics.get("mpo_1", math.nan) for run in runs]
    done = table[table["status"] == "complete"]
    if not any(run.status == "complete" and run.recipe.model in CONCEPT_MODELS for run in runs):
        raise ValueError(f"No concept model finished training: {len(table) - len(done)} diverged.")
    return table


def guessing(data: Dataset) -> dict[str, float]:
    """The scores of answering every image with the training set's commonest value, or its mean."""
    schema, count = Schema.of(data), len(data.test)
    if data.regression:
        target = data.train.targets.mean().expand(count)
    else:
        target = data.train.targets.bincount(minlength=schema.outputs).expand(count, -1)
    concepts = _guess(schema).expand(count, -1)
    scores = score(Output(target, concepts), data.test.targets, data.test.concepts, schema)
    return scores | {"error": error_of(scores)}


def concept_errors(runs: Sequence[Run], data: Dataset) -> pd.DataFrame:
    """For each attribute, the share of test images with a wrong label, or the RMSE in SDs."""
    schema, truth = runs[0].schema, data.test.concepts
    guess = _guess(schema).expand_as(truth)

    def error(logits: torch.Tensor, columns: list[int]) -> float:
        known = ~truth[:, columns].isnan().any(dim=1)
        if schema.numeric[columns[0]]:
            gaps = (logits - schema.standardise(truth))[known][:, columns]
            return gaps.square().mean().sqrt().item()
        if schema.concepts[columns[0]].kind == "categorical":  # its likeliest level, as in predict
            levels = logits[:, columns].argmax(dim=1) != truth[:, columns].argmax(dim=1)
            return levels[known].double().mean().item()
        return ((logits > 0) != truth)[known][:, columns].any(dim=1).double().mean().item()

    predicted = [z for run in runs if (z := run.predictions.concepts) is not None]
    return pd.DataFrame(
        {
            "attribute": attribute,
            "numeric": bool(schema.numeric[columns[0]]),
            "error": sum(error(z, columns) for z in predicted) / len(predicted),
            "guess": error(guess, columns),
        }
        for attribute, columns in schema.groups.items()
    )


def attack_runs(by_seed: BySeed, data: Dataset, count: int | None, epsilon: float) -> pd.DataFrame:
    """The planned attack on every run for which it has a meaning."""
    if data.regression or any(concept.numeric for concept in data.concepts):
        return pd.DataFrame()
    named = [
        (name, run)
        for runs in by_seed.values()
        for name, run in runs.items()
        if run.status == "complete" and run.recipe.model in CONCEPT_MODELS
    ]
    rows = []
    with progress("Attacking", len(named), "run") as bar, quietly():
        for name, run in named:
            usual, steps = (64, 200) if run.recipe.backbone is None else (8, 30)
            if len(correct_rows(run, data, "test")):
                options = {"method": "planned", "epsilon": epsilon, "steps": steps}
                rows.append(with_limit(name, run, data, count or usual, **options))
            bar.update()
    return pd.DataFrame(rows)


def varied_concepts(schema: Schema, count: int = 4) -> dict[str, int]:
    """The attributes whose training mean is nearest a half, each with its commonest column."""
    columns = {
        a: max(group, key=lambda c: float(schema.means[c])) for a, group in schema.groups.items()
    }
    ranking = sorted(columns, key=lambda a: abs(float(schema.means[columns[a]]) - 0.5))
    return {attribute: columns[attribute] for attribute in ranking[:count]}


def map_likeness(run: Run, data: Dataset, columns: Sequence[int], count: int = 8) -> Row:
    """How closely concepts' maps correlate with each other, and with an untrained network's."""
    return remembered(
        [run], ["likeness", columns, count], partial(_likeness, run, data, columns, count)
    )[0]


def _likeness(run: Run, data: Dataset, columns: Sequence[int], count: int) -> list[Row]:
    model = concept_model(run.model, "Saliency")
    rows = torch.randperm(len(data.test), generator=generator(0, "likeness"))[:count]
    images = framed(model, data.test, rows)

    def centred(network: torch.nn.Module) -> torch.Tensor:  # concepts x images x pixels
        maps = torch.stack([saliency(network, images, c, steps=16) for c in columns]).flatten(2)
        return torch.nn.functional.normalize(maps - maps.mean(dim=2, keepdim=True), dim=2)

    own, blank = centred(model), centred(untrained(model, run.seed))
    pairs = torch.einsum("aip,bip->abi", own, own)[~torch.eye(len(columns), dtype=torch.bool)]
    return [{"other": pairs.mean().item(), "untrained": (own * blank).sum(dim=2).mean().item()}]


def _check_concepts(data: Dataset) -> None:
    if not data.concepts:
        raise ValueError(f"{data.name} has no concepts to audit. See what hcbm inspect says of it.")
    if data.test.concepts.isnan().all():
        raise ValueError(f"An audit needs concept labels on test images, and {data.name} has none.")


def _guess(schema: Schema) -> torch.Tensor:
    """As logits. One level of a categorical attribute is present, even if none has a majority."""
    logits = torch.where(schema.numeric, 0, schema.means - 0.5)
    for columns in schema.groups.values():
        if schema.concepts[columns[0]].kind == "categorical":
            logits[columns[int(schema.means[columns].argmax())]] = 1
    return logits


def _kind(recipe: Recipe) -> str:
    if recipe.model != "cbm":
        return recipe.model
    if recipe.regime == "joint":
        return {"soft": "cbm", "hard": "cbm_hard", "logit": "joint"}[recipe.bottleneck]
    return (
        "hard" if (recipe.regime, recipe.bottleneck) == ("independent", "hard") else recipe.regime
    )
