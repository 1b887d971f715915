"""Measure a stored run on the data that it was trained on."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hcbm.analysis.evidence import Cases, Evidence, concept_model
from hcbm.analysis.interventions import intervention_curve
from hcbm.analysis.leakage import carried, ctl, icl, sis
from hcbm.data.dataset import Dataset
from hcbm.data.load import load, reopen
from hcbm.data.subsets import draw_subset
from hcbm.experiments.run import Run
from hcbm.models.pretrained import TimmBackbone
from hcbm.support.machine import full_precision, pick_device, torch_threads
from hcbm.training.assembly import threads_for
from hcbm.training.problem import Part, Pretrained, prepare
from hcbm.training.stages import encode_rows


def intervene(
    run: Run, data: Dataset, order: str = "random", *, groups: bool = True, seed: int = 0
) -> pd.DataFrame:
    """The test ``error`` (or RMSE) against the number of concepts ``corrected`` in each image.

    Args:
        run: A run of a model with concepts.
        data: What it was trained on.
        order: ``random``; ``uncertain``, each image's least certain first; or ``validation``,
            one order for all, chosen greedily on the run's validation images.
        groups: Correct all the levels of an attribute together, and count them as one.
        seed: Of the random orders.
    """
    evidence = gather(run, data, "An intervention")
    with torch_threads(1):
        errors = intervention_curve(evidence, order, groups, seed)
    return pd.DataFrame({"corrected": range(len(errors)), "error": errors})


def leakage(run: Run, data: Dataset) -> dict[str, float]:
    """A classifier's ``sis``, ``ctl`` and (with several concepts) ``icl``, on the test set.

    SIS is 1 when the class rests on the concepts alone. CTL and ICL are 0 when the predicted
    concepts tell no more of the class, and of each other, than the true ones do.
    """
    evidence = gather(run, data, "SIS")
    concept_model(evidence.model, "SIS", classes=True)
    return leakage_scores(evidence)


@torch_threads(1)
def leakage_scores(evidence: Evidence) -> dict[str, float]:
    """Those that have a meaning: SIS and CTL need classes, and ICL two concepts."""
    predicted, test = carried(evidence), evidence.test
    scores = {}
    if not evidence.model.schema.regression:
        scores = {"sis": sis(evidence), "ctl": ctl(predicted, test.concepts, test.targets)}
    return scores | ({"icl": icl(predicted, test.concepts)} if predicted.shape[1] > 1 else {})


@full_precision()
def gather(run: Run, data: Dataset, measure: str = "This measure") -> Evidence:
    """Encode the run's own subset and the test set, from cached features where there are any."""
    check_data(run, data)
    model = copy.deepcopy(concept_model(run.model, measure)).eval()
    subset, device = draw_subset(data, run.size, run.seed), pick_device(None)
    recipe, start = run.recipe, None
    if isinstance(model.backbone, TimmBackbone):
        recipe, start = replace(recipe, views=0), Pretrained(str(recipe.backbone), model.backbone)
    problem = prepare(data, recipe, subset.train, subset.val, device, start)

    def cases(part: Part, rows: torch.Tensor) -> Cases:
        logits, side = encode_rows(model, part.feed, rows, device)
        assert logits is not None
        return Cases(logits, side, part.targets[rows], part.concepts[rows])

    with threads_for(model):
        return Evidence(
            model,
            cases(problem.train, subset.train),
            cases(problem.val, subset.val),
            cases(problem.test, torch.arange(len(data.test))),
        )


def check_data(run: Run, data: Dataset) -> None:
    if not isinstance(run, Run) or not isinstance(data, Dataset):
        raise TypeError(f"Give a run and its data set, not {run!r:.60} and {data!r:.60}.")
    if data.fingerprint() == run.details["fingerprint"]:
        return
    if not _redrawn(data, run.details.get("source") or {}):
        raise ValueError(
            f"The run {run.key} was trained on {run.details['data']}, whose images, labels or "
            "splits differ from these."
        )
    message = (
        f"{data.name} was generated with the run's settings, but is not exactly its data. That was "
        "drawn on another processor, which can round a few pixels differently."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _redrawn(data: Dataset, source: dict[str, Any]) -> bool:
    """Whether ``data`` is just what this processor draws for a call that another one drew."""
    own = data.source or {}
    if "processor" not in own or own["processor"] == source.get("processor"):
        return False
    same_call = own == source | {"processor": own["processor"]}
    return same_call and data.fingerprint() == reopen(own).fingerprint()


def data_of(run: Run, path: str | Path | None = None, **options: Any) -> Dataset:
    """A run's data, made or read again as it was. ``path`` says where it has moved to."""
    source = run.details.get("source")
    if path is not None:
        return load(path, **(source or {}).get("options", {}) | options)
    trained_on = f"The run {run.key} was trained on {run.details['data']}"
    if source is None:
        raise ValueError(f"{trained_on}, and does not say where that is. Give DATA.")
    try:
        return reopen(source)
    except FileNotFoundError as error:
        raise ValueError(f"{trained_on}, but {error.strerror} Give DATA.") from error
