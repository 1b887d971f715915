"""How good a model's predictions are. Missing concept labels (NaN) never count."""

import torch
from torch import Tensor

from hcbm.data.dataset import Dataset
from hcbm.data.schema import Schema
from hcbm.models.base import Output


def mistakes(logits: Tensor, concepts: Tensor) -> Tensor:
    """Which concept predictions are wrong, N x k, on the CPU. A logit above 0 predicts a yes."""
    if logits is None:
        raise ValueError("The standard model and the oracle predict no concepts to score.")
    if logits.shape != concepts.shape or logits.ndim != 2:
        shapes = f"{tuple(logits.shape)} and {tuple(concepts.shape)}"
        raise ValueError(f"logits and concepts must both be N x k, not {shapes}.")
    logits, concepts = logits.cpu(), concepts.cpu()
    known = ~concepts.isnan()
    if ((concepts != 0) & (concepts != 1) & known).any():
        raise ValueError("MPO and concept accuracy have no meaning for concepts that are numbers.")
    return ((logits > 0) != (concepts == 1)) & known


def mpo(logits: Tensor, concepts: Tensor) -> Tensor:
    """Misprediction overlap: for m = 1 to k, the share of images with at least m wrong concepts.

    It takes logits, not probabilities.
    """
    labelled = ~concepts.isnan().all(dim=-1).cpu()
    wrong = mistakes(logits, concepts)[labelled].sum(dim=1, keepdim=True)
    m = torch.arange(1, concepts.shape[1] + 1)
    return (wrong >= m).double().mean(dim=0)


def concept_accuracy(logits: Tensor, concepts: Tensor) -> Tensor:
    """For each concept, the share of its labelled images on which it is right."""
    return 1 - mistakes(logits, concepts).sum(dim=0).double() / (~concepts.isnan()).sum(dim=0).cpu()


def bayes_ceiling(data: Dataset) -> float:
    """The best accuracy that anything can reach from a generated set's true concepts alone."""
    rates = data.concept_rates
    if rates is None:
        raise ValueError(f"The Bayes ceiling needs P(concept | class), unknown for {data.name}.")
    codes = torch.cartesian_prod(*[torch.tensor([False, True])] * rates.shape[1])
    codes = codes.view(len(codes), 1, -1)
    likelihood = torch.where(codes, rates, 1 - rates).prod(dim=-1)  # code x class
    return likelihood.amax(dim=1).sum().item() / len(rates)


def score(output: Output, targets: Tensor, concepts: Tensor, schema: Schema) -> dict[str, float]:
    """The metrics that have a meaning for this model and data."""
    if schema.regression:
        scores = {"rmse": (output.target - targets).square().mean().sqrt()}
    else:
        scores = {"accuracy": (output.target.argmax(dim=1) == targets).double().mean()}
    if output.concepts is not None:
        numeric = schema.numeric
        if not numeric.all():
            binary = output.concepts[:, ~numeric], concepts[:, ~numeric]
            scores["concept_accuracy"] = concept_accuracy(*binary).nanmean()
            scores["mpo_1"] = mpo(*binary)[0]
        if numeric.any():
            errors = (output.concepts - schema.standardise(concepts))[:, numeric]
            scores["concept_rmse"] = errors.square().nanmean().sqrt()
    return {name: value.item() for name, value in scores.items()}
