"""Runs that are derived from a stored run: a second stage, or the same model with a short list.

``Recipe.prerequisite`` names that run, and the runner hands it over as the job's ``base``.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hcbm.models.backbone import Backbone, Sizes
from hcbm.models.base import Encoding, Model
from hcbm.models.shortlist import Examples
from hcbm.training.assembly import probe, reached
from hcbm.training.feeds import EncodingFeed, Feed, moved
from hcbm.training.loop import Job, Trained, Trainer, in_batches
from hcbm.training.problem import Part, Problem


def derive(
    model: Model,
    problem: Problem,
    job: Job,
    device: torch.device,
    after_epoch: Callable[[], object],
) -> Trained:
    """Give a new model what its job's base has learned, and fit the rest."""
    assert job.base is not None
    if job.recipe.shortlist is not None:
        model.load_state_dict(model.state_dict() | job.base.state)
        return _with_list(Trainer(model, problem, job, device), job.base)
    problem = _head_problem(model, job.base.state, problem, job, device)
    return Trainer(model, problem, job, device).fit(after_epoch)


def _with_list(trainer: Trainer, base: Trained) -> Trained:
    model, recipe, subset = trainer.model, trainer.recipe, trainer.job.subset
    train, val = (
        Examples(logits, side, part.targets[rows].cpu(), part.concepts[rows])
        for part, rows in ((trainer.train, subset.train), (trainer.val, subset.val))
        for logits, side in [encode_rows(model, part.feed, rows, trainer.device)]
        if logits is not None
    )
    model.shortlist.fit(model, train, val, recipe.shortlist, recipe.balance_classes)
    # The losses stay the base's, since a class outside the list has a probability of 0.
    listed = trainer.validate(model.to(trainer.device))
    scores = base.scores | {name: score for name, score in listed.items() if "loss" not in name}
    result = trainer.tested(replace(base, scores=scores))
    if result.predictions is not None:
        for prefix, concepts in (("val_", val.logits), ("", result.predictions.concepts)):
            lengths = model.cpu().shortlist.allowed(concepts).sum(dim=1).double()
            scores[f"{prefix}certified"] = (lengths == 1).double().mean().item()
        scores["list_length"] = lengths.mean().item()
    return result


def _head_problem(
    model: Model, encoder: dict[str, Tensor], problem: Problem, job: Job, device: torch.device
) -> Problem:
    """Give a new model a trained encoder, and replace each image by its encoding.

    An independent head trains on the true concepts, and is tested on the predicted ones.
    """
    backbone = model.backbone or problem.backbone
    assert backbone is not None
    sizes = backbone.sizes if isinstance(backbone, Backbone) else backbone
    side_learns = _freeze_encoder(model, encoder, sizes)

    def encoded(part: Part, rows: Tensor, truth: bool = False) -> Part:
        logits, side = encode_rows(model, part.feed, rows, device)
        if truth and logits is not None:
            logits = model.correct(logits, part.concepts[rows], usual=logits)
        feed = EncodingFeed(rows, Encoding(logits, side), part.feed if side_learns else None)
        return replace(part, feed=feed)

    return replace(
        problem,
        train=encoded(problem.train, job.subset.train, truth=job.recipe.regime == "independent"),
        val=encoded(problem.val, job.subset.val),
        test=encoded(problem.test, torch.arange(len(problem.test.targets))),
    )


def _freeze_encoder(model: Model, encoder: dict[str, Tensor], sizes: Sizes) -> bool:
    """Leave only the head to be trained. Returns whether it takes part in the side channel."""
    own = {n: p for n, p in model.named_parameters() if not n.startswith("backbone.")}
    logits, side = model.eval().read(probe(model, sizes))
    head = set(own) - reached(logits, own)
    if model.head_layers:
        layers = (*model.head_layers, "constant_side")
        head = {name for name in own if name.partition(".")[0] in layers}
    if not head:
        raise ValueError(f"{type(model).__name__} has no weights for a second stage to train.")
    side_learns = bool(head & reached(side, own))

    state = model.state_dict()
    model.load_state_dict(state | {k: v for k, v in encoder.items() if k in state.keys() - head})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in head and parameter.requires_grad)
    return side_learns


def encode_rows(model: Model, feed: Feed, rows: Tensor, device: torch.device) -> Encoding:
    """The encodings of the images' evaluation views, on the CPU."""
    encoding = in_batches(model.to(device).eval().encode, feed, rows, device)
    model.cpu()
    return moved(encoding, torch.device("cpu"))
