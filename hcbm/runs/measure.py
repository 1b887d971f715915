"""Measure a stored run on the data that it was trained on."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hcbm.analysis.attribution import concept_attributions
from hcbm.analysis.evidence import Cases, Evidence, concept_model
from hcbm.analysis.interventions import intervention_curve
from hcbm.analysis.leakage import carried, ctl, icl, sis
from hcbm.data.dataset import Dataset
from hcbm.data.subsets import draw_subset
from hcbm.models.backbone import OwnBackbone
from hcbm.models.pretrained import PretrainedBackbone
from hcbm.runs.origin import check_data
from hcbm.store.run import Run
from hcbm.support.checks import listed, whole
from hcbm.support.files import digest, home
from hcbm.support.identity import code_of, state_of
from hcbm.support.machine import full_precision, pick_device, torch_threads
from hcbm.support.memory import remember
from hcbm.training.assembly import threads_for
from hcbm.training.problem import Part, Pretrained, prepare
from hcbm.training.recipe import FRESH
from hcbm.training.stages import encode_rows

_LAST: dict[str, Evidence] = {}  # several measures of one run encode its images once


def intervene(
    run: Run,
    data: Dataset,
    order: str | Sequence[str] = "random",
    *,
    groups: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """The test ``error`` (or RMSE) against the number of concepts ``corrected`` in each image.

    Args:
        run: A run of a model with concepts.
        data: What it was trained on.
        order: ``random``; ``uncertain``, each image's least certain first; ``validation``,
            one order for all, chosen greedily on the run's validation images; ``learned``, the
            one that IntCEM asks for; or your own list of attributes' names, of which only those
            listed are corrected.
        groups: Correct all the levels of an attribute together, and count them as one.
        seed: Of the random orders.
    """
    order = order if isinstance(order, str) else listed("order", order)
    seed = whole("seed", seed, low=0)

    def measure() -> list[float]:
        evidence = gather(run, data, "An intervention")
        with torch_threads(1):
            return intervention_curve(evidence, order, groups, seed)

    errors = remembered([run], data, ["intervene", str(order), bool(groups), seed], measure)
    return pd.DataFrame({"corrected": range(len(errors)), "error": errors})


def leakage(run: Run, data: Dataset, *, pairs: bool = True) -> dict[str, float]:
    """A classifier's ``sis``, ``ctl`` and (with several concepts) ``icl``, on the test set.

    SIS is 1 when the class rests on the concepts alone. CTL and ICL are 0 when the predicted
    concepts tell no more of the class, and of each other, than the true ones do.
    ``pairs=False`` leaves out ICL, which is by far the slowest.
    """

    def measure() -> dict[str, float]:
        concept_model(run.model, "SIS", classes=True)
        return leakage_scores(gather(run, data, "SIS"), pairs)

    return remembered([run], data, ["leakage", bool(pairs)], measure)


@torch_threads(1)
def leakage_scores(evidence: Evidence, pairs: bool = True) -> dict[str, float]:
    """Those that have a meaning: SIS and CTL need classes, and ICL two concepts."""
    predicted, test = carried(evidence), evidence.test
    scores = {}
    if not evidence.model.schema.regression:
        scores = {"sis": sis(evidence), "ctl": ctl(predicted, test.concepts, test.targets)}
    pairs = pairs and predicted.shape[1] > 1
    return scores | ({"icl": icl(predicted, test.concepts)} if pairs else {})


def attributions(run: Run, data: Dataset, *, true_concepts: bool = False) -> torch.Tensor:
    """Each concept's part in the true class's logit, N x k, for the test images.

    These are Integrated Gradients through the model's head, from the concepts' mean training
    probabilities to the image's own, or with ``true_concepts`` to its labels.
    """
    check_data(run, data)
    evidence = gather(run, data, "An attribution")
    with torch_threads(1):
        return concept_attributions(evidence, oracle=true_concepts)


def remembered(
    runs: Sequence[Run], data: Dataset, settings: Any, measure: Callable[[], Any]
) -> Any:
    """A measure of some runs, from the store if neither they nor the library have changed."""
    for run in runs:
        check_data(run, data)
    key = digest([_library(), [_identity(run) for run in runs], settings])
    path = home() / "cache" / "measures" / f"{key}.json"
    return remember(path, lambda: {"result": measure()})["result"]


def _identity(run: Run) -> str:
    return digest([run.key, run.size, run.seed, state_of(run.model)])


@cache
def _library() -> str:
    root = Path(__file__).parents[1]
    files = [path for path in sorted(root.rglob("*.py")) if root / "report" not in path.parents]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@full_precision()
def gather(run: Run, data: Dataset, measure: str | None = None) -> Evidence:
    """Encode the run's own subset and the test set, from cached features where there are any.

    ``measure`` names what is refused for a model without concepts.
    """
    if measure is not None:
        concept_model(run.model, measure)
    if (key := _identity(run)) in _LAST:
        return _LAST[key]
    model = copy.deepcopy(run.model).eval()
    subset, device = draw_subset(data, run.size, run.seed), pick_device(None)
    recipe, start = run.recipe, None
    if isinstance(model.backbone, PretrainedBackbone | OwnBackbone):
        name = recipe.backbone
        name = name if isinstance(name, str) else str(code_of(model.backbone.network).hash)
        start = Pretrained(name, model.backbone)
        if isinstance(recipe.backbone, str) or recipe.views != FRESH:
            recipe = replace(recipe, views=0)
    problem = prepare(data, recipe, subset.train, subset.val, device, start)

    def cases(part: Part, rows: torch.Tensor) -> Cases:
        logits, side = encode_rows(model, part.feed, rows, device)
        logits = torch.zeros(len(rows), 0) if logits is None else logits
        return Cases(logits, side, part.targets[rows], part.concepts[rows])

    with threads_for(model):
        evidence = Evidence(
            model,
            cases(problem.train, subset.train),
            cases(problem.val, subset.val),
            cases(problem.test, torch.arange(len(data.test))),
        )
    _LAST.clear()
    return _LAST.setdefault(key, evidence)
