"""Runs that are derived from a stored run: a second stage, a short list or a threshold.

``Recipe.prerequisite`` names that run, and the runner hands it over as the job's ``base``.
"""

from dataclasses import replace

import torch
from torch import Tensor

from hcbm.models.backbone import Backbone, Sizes
from hcbm.models.base import Encoding, Model, Output
from hcbm.models.shortlist import Examples
from hcbm.training.assembly import probe, reached
from hcbm.training.feeds import EncodingFeed, Feed, in_batches, moved
from hcbm.training.loop import Job, Trained, Trainer
from hcbm.training.problem import Part, Problem
from hcbm.training.threshold import choose_shift, reached_rates


def derive(model: Model, problem: Problem, job: Job, device: torch.device) -> Trained:
    """Give a new model what its job's base has learned, and fit the rest."""
    assert job.base is not None
    if not job.recipe.trains:
        model.load_state_dict(model.state_dict() | job.base.state)
        add = _with_threshold if job.recipe.sensitivity else _with_list
        return add(Trainer(model, problem, job, device), job.base)
    problem = _head_problem(model, job.base.state, problem, job, device)
    return Trainer(model, problem, job, device).fit()


def _with_list(trainer: Trainer, base: Trained) -> Trained:
    model, recipe, subset = trainer.model, trainer.recipe, trainer.job.subset
    train, val = (
        Examples(logits, side, part.targets[rows].cpu(), part.concepts[rows])
        for part, rows in ((trainer.train, subset.train), (trainer.val, subset.val))
        for logits, side in [encode_rows(model, part.feed, rows, trainer.device)]
        if logits is not None
    )
    model.shortlist.fit(model, train, val, recipe.shortlist, recipe.balance_classes)
    result = _rescored(trainer, base)
    if result.predictions is not None:
        for prefix, concepts in (("val_", val.logits), ("", result.predictions.concepts)):
            lengths = model.cpu().shortlist.allowed(concepts).sum(dim=1).double()
            result.scores[f"{prefix}certified"] = (lengths == 1).double().mean().item()
        result.scores["list_length"] = lengths.mean().item()
    return result


def _with_threshold(trainer: Trainer, base: Trained) -> Trained:
    model, job = trainer.model, trainer.job
    assert job.recipe.sensitivity is not None
    assert model.class_shift is not None
    [(name, sensitivity)] = job.recipe.sensitivity.items()
    label, targets = model.schema.class_names.index(name), trainer.val.targets[job.subset.val].cpu()
    logits = validation_outputs(model, trainer.val, job, trainer.device).target
    model.class_shift[label] = choose_shift(logits, targets, label, sensitivity)
    rates = reached_rates(logits + model.class_shift, targets, label)
    result = _rescored(trainer, base)
    result.scores |= {f"val_{rate}": value for rate, value in rates.items()}
    if result.predictions is not None:
        result.scores |= reached_rates(result.predictions.target, trainer.test.targets.cpu(), label)
    return result


def _rescored(trainer: Trainer, base: Trained) -> Trained:
    """The losses stay the base's, since logits that were shifted or barred give no probability."""
    found = trainer.validate(trainer.model.to(trainer.device))
    scores = base.scores | {name: score for name, score in found.items() if "loss" not in name}
    return trainer.tested(replace(base, scores=scores))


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


def validation_outputs(model: Model, val: Part, job: Job, device: torch.device) -> Output:
    """On the CPU, where the model is left too."""
    logits, side = encode_rows(model, val.feed, job.subset.val, device)
    with torch.no_grad():
        return Output(model.classify(logits, side), logits)


def encode_rows(model: Model, feed: Feed, rows: Tensor, device: torch.device) -> Encoding:
    """The encodings of the images' evaluation views, on the CPU."""
    encoding = in_batches(model, model.to(device).eval().encode, feed, rows, device)
    model.cpu()
    return moved(encoding, torch.device("cpu"))
