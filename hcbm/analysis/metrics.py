"""How good a model's predictions are. Missing concept labels (NaN) never count."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hcbm.data.dataset import Dataset
from hcbm.data.schema import Schema
from hcbm.models.base import Output
from hcbm.support.arrays import as_tensor

CALIBRATION_BINS = 15
CLASS_SCORES = ("balanced_accuracy", "auc", "ece")


def like_probabilities(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def mpo(logits: Tensor | ArrayLike, concepts: Tensor | ArrayLike) -> Tensor:
    """Misprediction overlap: for m = 1 to k, the share of images with at least m wrong concepts.

    It takes logits, not probabilities. As in the paper each column counts by itself, so a
    categorical attribute that is shown at the wrong level usually counts twice.
    """
    return _overlap(_mistakes(*_checked(logits, concepts)))


def concept_accuracy(logits: Tensor | ArrayLike, concepts: Tensor | ArrayLike) -> Tensor:
    """For each concept, the share of its labelled images on which its logit has the right sign."""
    return 1 - _mistakes(*_checked(logits, concepts)).nanmean(dim=0)


def _checked(given: Tensor | ArrayLike, labels: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
    if given is None:
        raise ValueError("The standard model and the oracle predict no concepts to score.")
    logits, concepts = as_tensor("logits", given).cpu(), as_tensor("concepts", labels).cpu()
    if logits.shape != concepts.shape or logits.ndim != 2:
        shapes = f"{tuple(logits.shape)} and {tuple(concepts.shape)}"
        raise ValueError(f"logits and concepts must both be N x k, not {shapes}.")
    if ((concepts != 0) & (concepts != 1) & ~concepts.isnan()).any():
        raise ValueError("MPO and concept accuracy have no meaning for concepts that are numbers.")
    if logits.isnan().any():
        raise ValueError("Some logits are NaN, so they predict neither yes nor no.")
    if like_probabilities(logits) and ((logits > 0) & (logits < 0.5)).any():
        raise ValueError(
            "These logits all lie in [0, 1], like probabilities, and would all count as a yes. "
            "Give torch.logit(probabilities); or if they are logits, logits.sign()."
        )
    return logits, concepts


def _mistakes(logits: Tensor, concepts: Tensor) -> Tensor:
    """1 for a wrong concept, 0 for a right one, and NaN where it has no label."""
    return ((logits > 0) != (concepts == 1)).double().where(~concepts.isnan(), torch.nan)


def _overlap(mistakes: Tensor) -> Tensor:
    wrong = mistakes[~mistakes.isnan().all(dim=1)].nansum(dim=1, keepdim=True)
    return (wrong >= torch.arange(1, mistakes.shape[1] + 1)).double().mean(dim=0)


def bayes_ceiling(data: Dataset) -> float:
    """The best accuracy that anything can reach from a generated set's true concepts alone."""
    rates = data.concept_rates
    if rates is None:
        raise ValueError(f"The Bayes ceiling needs P(concept | class), unknown for {data.name}.")
    codes = torch.cartesian_prod(*[torch.tensor([False, True])] * rates.shape[1])
    codes = codes.view(len(codes), 1, -1)
    likelihood = torch.where(codes, rates, 1 - rates).prod(dim=-1)  # code x class
    return likelihood.amax(dim=1).sum().item() / len(rates)


def recalls(logits: Tensor, targets: Tensor) -> Tensor:
    """For each class, the share of its images that are given it; NaN if it has none."""
    right, classes = (logits.argmax(dim=1) == targets).double(), logits.shape[1]
    return targets.bincount(right, classes) / targets.bincount(minlength=classes)


def class_scores(logits: Tensor, targets: Tensor) -> dict[str, float]:
    """Scores that an uneven test set cannot flatter. A class with no images is left out."""
    logs = logits.double().log_softmax(dim=1)
    member = torch.nn.functional.one_hot(targets, logits.shape[1]).double()
    inside, outside = member.sum(dim=0), len(targets) - member.sum(dim=0)
    columns = logs.T.contiguous()
    below, up_to = (
        torch.searchsorted(columns.sort().values, columns, right=r) for r in (False, True)
    )
    ranks = ((below + up_to + 1).T * member).sum(dim=0) / 2  # from 1, and shared by ties
    areas = (ranks - inside * (inside + 1) / 2) / (inside * outside)  # Mann and Whitney's

    confidence, classes = logs.exp().max(dim=1)
    bins = (confidence * CALIBRATION_BINS).ceil().long().clamp(min=0)
    gaps = bins.bincount((classes == targets).double() - confidence)
    return {
        "balanced_accuracy": recalls(logits, targets).nanmean().item(),
        "auc": areas.nanmean().item(),
        "ece": gaps.abs().sum().item() / len(targets),
    }


def score(output: Output, targets: Tensor, concepts: Tensor, schema: Schema) -> dict[str, float]:
    """The metrics that have a meaning for this model and data."""
    if schema.regression:
        scores = {"rmse": (output.target - targets).square().mean().sqrt()}
    else:
        scores = {"accuracy": (output.target.argmax(dim=1) == targets).double().mean()}
    if output.concepts is not None:
        numeric = schema.numeric
        if not numeric.all():
            wrong = _mistakes(output.concepts[:, ~numeric], concepts[:, ~numeric])
            scores["concept_accuracy"] = (1 - wrong.nanmean(dim=0)).nanmean()
            scores["mpo_1"] = _overlap(wrong)[0]
        if numeric.any():
            errors = (output.concepts - schema.standardise(concepts))[:, numeric]
            scores["concept_rmse"] = errors.square().nanmean().sqrt()
    more = {} if schema.regression else class_scores(output.target, targets)
    return {name: value.item() for name, value in scores.items()} | more
