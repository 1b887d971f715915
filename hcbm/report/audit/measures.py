"""Train or name the runs to audit, and measure them."""

import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from hcbm.analysis.evidence import concept_model
from hcbm.analysis.intervals import t_interval
from hcbm.analysis.interventions import ORDERS
from hcbm.analysis.metrics import recalls, score
from hcbm.analysis.saliency import saliency
from hcbm.data.attributes import shown
from hcbm.data.dataset import Dataset
from hcbm.data.schema import Attribute, Schema
from hcbm.data.subsets import check_size, draw_subset
from hcbm.models.base import Output, overrides
from hcbm.models.shortlist import check_validation
from hcbm.runs.attacks import attack_run, correct_rows, framed
from hcbm.runs.measure import gather, intervene, leakage_scores, remembered
from hcbm.runs.origin import check_data
from hcbm.runs.regions import untrained
from hcbm.store.run import BACKBONE, Run, load_run
from hcbm.support.checks import listed
from hcbm.support.progress import progress, quietly
from hcbm.support.seeds import generator
from hcbm.support.text import plain
from hcbm.sweeps.sweep import sweep
from hcbm.training.recipe import ENCODER, Recipe

MODELS = ("standard", "cbm", "cbm_res", "cbm_skip", "scm")  # that an audit trains
IMAGE_PASSES = 120_000  # that a run gets by default, within the limits on epochs
ALLOWANCE = 0.01  # of accuracy, that the short list may cost
Named = list[tuple[str, Run]]


def main_metric(data: Dataset) -> str:
    return Schema.of(data).score


def train_models(
    data: Dataset, size: int | None, seeds: Any, epochs: int | None, **network: Any
) -> tuple[Named, str]:
    """The five architectures, the independent CBM with and without rounding, and a short list.

    With them comes a note on how they were trained.
    """
    _check_concepts(data)
    subset, note = draw_subset(data, check_size(data, size), 0), "Nothing was tuned."
    epochs = min(max(round(IMAGE_PASSES / len(subset.train)), 5), 300) if epochs is None else epochs
    base = Recipe("cbm", epochs=epochs, lr=0.001, **network)
    if size is not None:
        note += f" The models learned from {size} images{' a class' * (not data.regression)}."
    if base.backbone is None:  # a few decays, however many epochs there are
        base = replace(base, decay_every=max(1, round(epochs / 4)))
    if base.backbone is None and not data.features:
        note += " The network is small and sees 64 × 64 pixels; for photographs, try a backbone."
    stages = not data.features and isinstance(base.backbone, str | None)
    recipes = [replace(base, model=model) for model in MODELS]
    recipes = [recipe for recipe in recipes if stages or recipe.kind.reads != "stages"]
    recipes.append(replace(base, regime="independent"))
    if all(concept.kind != "continuous" for concept in data.concepts):
        recipes.append(replace(base, regime="independent", bottleneck="hard"))
    if not data.regression and not any(concept.numeric for concept in data.concepts):
        try:
            check_validation(data.val.targets[subset.val], data.class_names, ALLOWANCE, data.uneven)
            recipes.append(replace(base, model="cbm_res", shortlist=ALLOWANCE))
        except ValueError as refusal:
            cause = plain(str(refusal).rpartition(" Give it")[0] or refusal)
            note += f" The model with a short list is left out. {cause}"
    named = {_title(recipe): recipe for recipe in recipes}
    rows = sweep(data, named, size, seeds)[["model", "key"]].to_numpy()
    return [(model, load_run(key, named[model])) for model, key in rows], note


def name_runs(given: Any, data: Dataset) -> tuple[Named, Dataset]:
    """Runs that differ only in their seed are one model. A second of its kind gets a number.

    With them comes the data, as they read it.
    """
    _check_concepts(data)
    groups = given.items() if isinstance(given, Mapping) else [("", given)]
    pairs = [(str(name), run) for name, runs in groups for run in listed("runs", runs)]
    pairs = [(name, run if isinstance(run, Run) else load_run(run)) for name, run in pairs]
    whole = [
        (name, run)
        for name, run in pairs
        if run.recipe.kind.reads != "concepts" and run.recipe.regime != ENCODER
    ]
    if len(whole) < len(pairs):
        message = f"Runs left out as oracles or bare encoders: {len(pairs) - len(whole)}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    if not any(run.recipe.kind.has_concepts for _, run in whole):
        raise ValueError("An audit needs a run of a model with concepts, and none of these is.")
    as_read = [check_data(run, data) for _, run in whole]
    if len({each.fingerprint() for each in dict.fromkeys(as_read)}) > 1:
        raise ValueError("These runs have different splits or labels. Audit them apart.")

    variants: dict[str, list[object]] = defaultdict(list)
    named, repeats = [], Counter[object]()
    for (kind, _), run in {(n or _title(r.recipe), r.key): r for n, r in whole}.items():
        # Two keys with one seed differ in something, even where the runs do not say in what.
        repeats[seeded := (kind, setup := _setup(run), run.seed)] += 1
        variant = setup, repeats[seeded]
        variants[kind] += [variant] * (variant not in variants[kind])
        number = variants[kind].index(variant) + 1
        named.append((kind if number == 1 else f"{kind} #{number}", run))
    return named, as_read[0]


def _setup(run: Run) -> tuple[object, ...]:
    """What a run's key holds beside its data and seed."""
    frozen, start = run.path / BACKBONE, run.details.get("start")
    if frozen.exists():
        start = hashlib.sha256(frozen.read_bytes()).hexdigest()
    return str(run.recipe), run.details.get("code"), run.size, start


def measure_runs(named: Named, data: Dataset) -> pd.DataFrame:
    """A row a run. ``val_error`` is the only column that a choice may rest on."""
    if not any(run.status == "complete" and run.recipe.kind.has_concepts for _, run in named):
        raise ValueError("No concept model finished training: they diverged.")
    rows = []
    with progress("Measuring", len(named), "run") as bar:
        for name, run in named:
            row = {"model": name, "size": run.size or "all", "seed": run.seed, "key": run.key}
            row |= {"status": run.status, "explains": run.recipe.kind.has_concepts}
            rows.append(row | (_measure(run, data) if run.status == "complete" else {}))
            bar.update()
    return pd.DataFrame(rows)


def _measure(run: Run, data: Dataset) -> dict[str, Any]:
    metric, schema, (target, logits) = main_metric(data), run.schema, run.predictions

    def from_encodings() -> dict[str, Any]:
        evidence = gather(run, data)
        val = Output(evidence.decide(evidence.val.logits, evidence.val.side), None)
        scores = score(val, evidence.val.targets, evidence.val.concepts, schema)
        leaks = {} if logits is None else leakage_scores(evidence)
        return {"val_score": scores[metric]} | leaks

    row: dict[str, Any] = score(run.predictions, data.test.targets, data.test.concepts, schema)
    row |= remembered([run], data, "audit", from_encodings)
    row["val_error"] = row["val_score"] if data.regression else 1 - row["val_score"]
    row["hybrid"] = logits is not None and run.model.has_side_channel
    if data.regression:
        misses = (each - data.test.targets for each in (target, data.train.targets.mean()))
        row["beats_guessing"] = _clearly_less(*map(torch.square, misses))
    else:
        row["recalls"] = recalls(target, data.test.targets).tolist()
    if logits is not None:
        learns = overrides(type(run.model), "next_correction")
        suits = {"uncertain": not schema.numeric.any(), "learned": learns}
        for order in (order for order in ORDERS if suits.get(order, True)):
            counts, errors = intervene(run, data, order)[["corrected", "error"]].to_numpy().T
            row[order] = np.interp(np.arange(counts[-1] + 1), counts, errors).tolist()  # no gaps
        row |= {name: value for name, value in run.metrics.items() if name.endswith("certified")}
        row |= _shown_scores(schema, logits, data)
    return row


def guessing(data: Dataset) -> dict[str, float]:
    """The scores of answering every image with the training set's commonest value, or its mean."""
    schema, count = Schema.of(data), len(data.test)
    if data.regression:
        target = data.train.targets.mean().expand(count)
    else:
        target = data.train.targets.bincount(minlength=schema.outputs).expand(count, -1)
    logits = _guess(schema).expand(count, -1)
    scores = score(Output(target, logits), data.test.targets, data.test.concepts, schema)
    return scores | _shown_scores(schema, logits, data)


def concept_errors(runs: Sequence[Run], data: Dataset) -> pd.DataFrame:
    """For each attribute, the share of test images with a wrong label, or the RMSE in SDs."""
    schema, predicted = runs[0].schema, [run.predictions.concepts for run in runs]
    found = torch.stack([_errors(schema, z, data) for z in predicted if z is not None])
    guess = _errors(schema, _guess(schema).expand_as(data.test.concepts), data)
    numeric = schema.numeric[[each.columns[0] for each in schema.attributes]]
    means = found.nanmean(dim=1), guess.nanmean(dim=0)
    error, guessed = (torch.where(numeric, mean.sqrt(), mean) for mean in means)
    columns = {"attribute": [each.name for each in schema.attributes], "numeric": numeric.numpy()}
    columns["better"] = [*map(_clearly_less, found.mean(dim=0).T, guess.T)]
    return pd.DataFrame(columns | {"error": error.mean(dim=0).numpy(), "guess": guessed.numpy()})


def _clearly_less(errors: torch.Tensor, others: torch.Tensor) -> bool:
    """Whether the 95% interval of the gap, paired by image, lies wholly above zero."""
    gaps = others - errors
    return t_interval(gaps[~gaps.isnan()].tolist()).low > 0


def attack_runs(named: Named, data: Dataset, count: int | None, epsilon: float) -> pd.DataFrame:
    """The planned attack on every run for which it has a meaning."""
    if data.regression or data.features or any(concept.numeric for concept in data.concepts):
        return pd.DataFrame()
    named = [(n, r) for n, r in named if r.status == "complete" and r.recipe.kind.has_concepts]
    rows = [pd.DataFrame()]
    with progress("Attacking", len(named), "run") as bar, quietly():
        for name, run in named:
            usual, steps = (64, 200) if run.recipe.backbone is None else (8, 30)
            if len(correct_rows(run, data, "test")):
                options: dict[str, Any] = {"method": "planned", "epsilon": epsilon, "steps": steps}
                attack = attack_run(run, data, count or usual, **options)
                rows.append(attack.summary(certify=True).assign(model=name))
            bar.update()
    return pd.concat(rows, ignore_index=True)


def varied_concepts(schema: Schema, count: int = 4) -> dict[str, int]:
    """The attributes whose training mean is nearest a half, each with its commonest column."""
    columns = {
        a: max(group, key=lambda c: float(schema.means[c])) for a, group in schema.groups.items()
    }
    ranking = sorted(columns, key=lambda a: abs(float(schema.means[columns[a]]) - 0.5))
    return {attribute: columns[attribute] for attribute in ranking[:count]}


def map_likeness(
    run: Run, data: Dataset, columns: Sequence[int], count: int = 8
) -> dict[str, float]:
    """How closely concepts' maps correlate with each other, and with an untrained network's."""
    measure = partial(_likeness, run, data, columns, count)
    return remembered([run], data, ["likeness", columns, count], measure)


def _likeness(run: Run, data: Dataset, columns: Sequence[int], count: int) -> dict[str, float]:
    model = concept_model(run.model, "Saliency")
    rows = torch.randperm(len(data.test), generator=generator(0, "likeness"))[:count]
    images = framed(model, data.test, rows)

    def centred(network: torch.nn.Module) -> torch.Tensor:  # concepts x images x pixels
        maps = torch.stack([saliency(network, images, c, steps=16) for c in columns]).flatten(2)
        return torch.nn.functional.normalize(maps - maps.mean(dim=2, keepdim=True), dim=2)

    own, blank = centred(model), centred(untrained(model, run.seed))
    pairs = torch.einsum("aip,bip->abi", own, own)[~torch.eye(len(columns), dtype=torch.bool)]
    return {"other": pairs.mean().item(), "untrained": (own * blank).sum(dim=2).mean().item()}


def _errors(schema: Schema, logits: torch.Tensor, data: Dataset) -> torch.Tensor:
    """Images x attributes: 1 where it is shown wrongly, a number's squared error, or NaN."""
    truth = data.test.concepts
    gaps = torch.where(
        schema.numeric, logits - schema.standardise(truth), shown(schema, logits) - truth
    )

    def worst(each: Attribute) -> torch.Tensor:
        return gaps[:, each.columns].square().amax(dim=1)

    return torch.stack([*map(worst, schema.attributes)], dim=1)


def _shown_scores(schema: Schema, logits: torch.Tensor, data: Dataset) -> dict[str, float]:
    """Numbers aside: the share of attributes shown rightly, and of images with a slip."""
    counted = [not schema.numeric[each.columns[0]] for each in schema.attributes]
    wrong = _errors(schema, logits, data)[:, counted]
    if wrong.isnan().all():
        return {}
    spoilt = wrong[~wrong.isnan().all(dim=1)].nansum(dim=1) > 0
    return {"shown_right": 1 - wrong.nanmean().item(), "spoilt": spoilt.double().mean().item()}


def _check_concepts(data: Dataset) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"data must come from load, from_tensors or a generator, not {data!r:.60}.")
    if not data.concepts:
        raise ValueError(f"{data.name} has no concepts to audit. See what hcbm inspect says of it.")
    if data.test.concepts.isnan().all():
        raise ValueError(f"An audit needs concept labels on test images, and {data.name} has none.")


def _guess(schema: Schema) -> torch.Tensor:
    """As logits, whose likeliest level is the commonest."""
    return torch.where(schema.numeric, 0, schema.means - 0.5)


def _title(recipe: Recipe) -> str:
    """Such as ``CBM-Res`` or ``Independent hard CBM``."""
    usual = "joint", recipe.kind.accepts.get("bottleneck", ["soft"])[0], "soft"
    words = " ".join(word for word in (recipe.regime, recipe.bottleneck) if word not in usual)
    listed = "" if recipe.shortlist is None else " with a short list"
    return f"{words.capitalize()} {recipe.label}{listed}".strip()
