"""The training loop."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from hcbm.data.subsets import Subset
from hcbm.kernels import dispatch
from hcbm.models.backbone import Features
from hcbm.models.base import Output, overrides
from hcbm.models.deep import DeepCNN
from hcbm.models.losses import Batch, ConceptLoss, class_weights, target_loss
from hcbm.models.shortlist import Examples
from hcbm.support.identity import code_of
from hcbm.support.machine import backbone_threads, full_precision, hardware, torch_threads
from hcbm.support.seeds import generator
from hcbm.training.assembly import assemble, recipe_code, seeded
from hcbm.training.augment import augment
from hcbm.training.feeds import TensorFeed, moved
from hcbm.training.problem import Part, Problem
from hcbm.training.recipe import ENCODER, Recipe
from hcbm.training.stages import BATCH, encode_rows, head_problem
from hcbm.training.team import TRAINING_METHODS, Team

if TYPE_CHECKING:
    from hcbm.training.fused import FusedStep

EXPLODED = 1e3  # a mean training loss above this is hundreds of times worse than guessing
History = list[dict[str, float]]


@dataclass(frozen=True)
class Job:
    """One run to train."""

    recipe: Recipe
    subset: Subset
    seed: int
    prune: Callable[[History], bool] | None = None
    encoder: dict[str, Tensor] | None = None  # the first stage's weights, for a second stage
    free: "Trained | None" = None  # the same run without a short list, if it is to get one


@dataclass
class Trained:
    """A run's outcome: ``complete``, ``diverged`` or ``pruned``."""

    status: str = "training"
    history: History = field(default_factory=list)
    kept_epoch: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # metrics from after the last epoch
    state: dict[str, Tensor] = field(default_factory=dict)
    predictions: Output | None = None  # on the test set, for a complete run
    seconds: float = 0.0
    environment: dict[str, str] = field(default_factory=dict)


def train(
    problem: Problem,
    jobs: Sequence[Job],
    device: torch.device,
    after_epoch: Callable[[], object] = lambda: None,
) -> list[Trained]:
    """Train jobs in lock-step. They may differ in seed, subset rows, dropout and rates.

    A job with an ``encoder`` comes alone, and trains only its head. One with a ``free`` run
    trains nothing but its short list.
    """
    started = time.perf_counter()
    if jobs[0].free is not None:
        return [_with_list(problem, jobs[0], jobs[0].free, device)]
    with _repeatable(problem, jobs[0], device):
        trainer = _Trainer(problem, jobs, device)
        results = [Trained() for _ in jobs]
        for epoch in range(jobs[0].recipe.epochs):
            scores = trainer.train_epoch(epoch) | trainer.validate()
            for index, (job, result) in enumerate(zip(jobs, results, strict=True)):
                if result.status == "training":
                    row = {name: values[index] for name, values in scores.items()}
                    _record(job, result, {"epoch": epoch + 1} | row, trainer.team, index)
            after_epoch()
            if all(result.status != "training" for result in results):
                break
        trainer.finish(results[0])
        trainer.test(results)
    for result in results:
        result.seconds = (time.perf_counter() - started) / len(jobs)
        result.environment = _environment(device)
    return results


def _with_list(problem: Problem, job: Job, free: Trained, device: torch.device) -> Trained:
    with _repeatable(problem, job, device):
        trainer = _Trainer(problem, [job], device)
        model, team = trainer.team.network, trainer.team
        team.load(0, team.state(0) | free.state)
        train, val = (
            Examples(logits, side, part.targets[rows], part.concepts[rows])
            for part, rows in ((problem.train, job.subset.train), (problem.val, job.subset.val))
            for logits, side in [encode_rows(model, part.feed, rows, device)]
            if logits is not None
        )
        model.shortlist.fit(model, train, val, job.recipe.shortlist, job.recipe.balance_classes)
        model.to(device)
        result = replace(free, state=team.state(0), environment=_environment(device))
        trainer.test([result])
        assert result.predictions is not None
        # val_loss stays the free model's, since a class outside the list has a probability of 0.
        listed = {name: v[0] for name, v in trainer.validate().items() if "accuracy" in name}
        result.scores = free.scores | listed
        for prefix, concepts in (("val_", val.logits), ("", result.predictions.concepts)):
            lengths = model.cpu().shortlist.allowed(concepts).sum(dim=1).double()
            result.scores[f"{prefix}certified"] = (lengths == 1).double().mean().item()
        result.scores["list_length"] = lengths.mean().item()
    return result


def evaluate(problem: Problem, job: Job, device: torch.device) -> Trained:
    """The outcome for a model that comes trained."""
    with _repeatable(problem, job, device):
        trainer = _Trainer(problem, [job], device)
        scores = {"epoch": 0} | {name: values[0] for name, values in trainer.validate().items()}
        result = Trained("complete", [scores], state=trainer.team.state(0))
        trainer.test([result])
    return replace(result, environment=_environment(device))


def _environment(device: torch.device) -> dict[str, str]:
    return {"torch": str(torch.__version__), "hardware": hardware(device)}


def rehearse(problem: Problem, job: Job, device: torch.device) -> None:
    """Take one step, so that a mistake in a model's loss shows before the real work starts."""
    few = Subset(*(rows[: max(2, job.recipe.batch_size)] for rows in vars(job.subset).values()))
    if job.free is not None:
        return
    with _repeatable(problem, job, device):
        _Trainer(problem, [replace(job, subset=few)], device).train_epoch(0)


class _Trainer:
    def __init__(self, problem: Problem, jobs: Sequence[Job], device: torch.device) -> None:
        self.jobs, self.schema, self.device = jobs, problem.schema, device
        models = [
            assemble(job.recipe, problem.schema, job.seed, copy.deepcopy(problem.backbone))
            for job in jobs
        ]
        job, recipe = jobs[0], jobs[0].recipe
        network, on_kernels = models[0].backbone, device.type == "cpu" and dispatch.enabled()
        if on_kernels and type(network) is DeepCNN and code_of(DeepCNN).hash is None:
            from hcbm.training.fused import fuse_blocks  # Numba is slow to load

            fuse_blocks(network, stages=recipe.kind.reads == "stages")
        if job.encoder is not None:
            independent = recipe.regime == "independent"
            problem = head_problem(models[0], job.encoder, problem, job.subset, independent, device)
        parts = problem.train, problem.val, problem.test
        self.train_part, self.val_part, self.test_part = (_on(device, part) for part in parts)
        self.regime, self.team = recipe.regime, Team(models, [job.seed for job in jobs], device)
        self.norms = [m for m in self.team.network.modules() if isinstance(m, _BatchNorm)]
        self.orders = [generator(job.seed, "order") for job in jobs]
        self.concept_loss, self.val_concept_loss = (
            ConceptLoss(problem.schema, part.concepts, device, recipe.balance_concepts)
            for part in (problem.train, problem.val)
        )
        self.class_weights, self.val_class_weights = (
            class_weights(part.targets[rows], self.schema.outputs)
            if recipe.balance_classes
            else None
            for part, rows in ((self.train_part, job.subset.train), (self.val_part, job.subset.val))
        )
        self.evaluation_batch = 16 if _is_large(problem) else 48
        self.fused: FusedStep | None = None
        self.may_fuse = _may_fuse(problem, jobs, device) and (
            self.concept_loss.plain or recipe.two_stages or not recipe.kind.has_concepts
        )

    def fuse(self) -> "FusedStep | None":
        """The faster step, if the kernels have all that the model does."""
        if not self.may_fuse:
            return None
        from hcbm.training.fused import FusedStep  # Numba is slow to load

        part, recipe = self.train_part, self.jobs[0].recipe
        targets = None if self.regime == ENCODER else part.targets
        learns_concepts = recipe.kind.has_concepts and not recipe.two_stages
        labels = self.concept_loss.labels if learns_concepts else None
        try:
            inputs = part.feed(self.jobs[0].subset.train[:1], None)
            return FusedStep(self.team, inputs, targets, labels)
        except NotImplementedError:
            return None

    @torch.no_grad()
    def call(self, method: str, part: Part, rows: Tensor, labels: ConceptLoss) -> bool:
        """Give a whole split to a model's method, if it has its own. Returns whether it has."""
        model, rows = self.team.network.eval(), rows.to(self.device)
        if not overrides(type(model), method):
            return False
        inputs = (moved(part.feed(some, None), self.device) for some in rows.split(BATCH))
        final, *stages = map(
            torch.cat,
            zip(*([f.final, *f.stages] for f in map(model.features_of, inputs)), strict=True),
        )
        features = Features(final, tuple(stages))
        getattr(model, method)(Batch(features, part.targets[rows], 0, None, rows, labels, None))
        return True

    def finish(self, result: Trained) -> None:
        """Let a model that trains alone adjust the weights that it kept."""
        if result.status != "complete" or self.team.size > 1:
            return
        self.team.load(0, result.state)
        if self.call(
            "after_training", self.val_part, self.jobs[0].subset.val, self.val_concept_loss
        ):
            result.state = self.team.state(0)
            result.scores = {name: values[0] for name, values in self.validate().items()}

    def train_epoch(self, epoch: int) -> dict[str, list[float]]:
        team, part = self.team, self.train_part
        if epoch == 0:
            self.call("before_training", part, self.jobs[0].subset.train, self.concept_loss)
        rates, weights = zip(*(job.recipe.rates(epoch) for job in self.jobs), strict=True)
        weight = team.join([torch.tensor(weight) for weight in weights]).to(self.device)
        shuffles = [
            _shuffle(job.subset.train, g) for job, g in zip(self.jobs, self.orders, strict=True)
        ]
        order, draws = (team.join(tensors) for tensors in zip(*shuffles, strict=True))
        recipe, count = self.jobs[0].recipe, order.shape[-1]
        # BatchNorm cannot train on one small image, so a lone last one joins the batch before.
        joins = recipe.finetune or any(map(_learns, self.norms))
        cuts = list(range(recipe.batch_size, count - joins, recipe.batch_size))
        batches = order.to(self.device).tensor_split(cuts, -1), draws.tensor_split(cuts, -1)

        team.network.train()
        for norm in self.norms:  # a frozen layer keeps its statistics too
            norm.train(norm.training and (_learns(norm) or not norm.affine))
        if epoch == 0:
            self.fused = self.fuse()
        steps, terms, usual = [], [], self.fused is not None
        for rows, draw in zip(*batches, strict=True):
            inputs = part.feed(rows, draw)
            if (recipe.flips or recipe.shift) and isinstance(inputs, Tensor):
                inputs = augment(inputs, draw, recipe.flips, recipe.shift)
            if self.fused is not None:
                first_stage = self.regime == ENCODER
                losses = self.fused(inputs, rows, 1 if first_stage else weights[0], rates[0])
                terms.append((losses[1], 0.0) if first_stage else losses)
                continue
            batch = Batch(
                moved(inputs, self.device), part.targets[rows], epoch,
                None if recipe.two_stages else weight, rows, self.concept_loss, self.class_weights,
                epoch / recipe.epochs, recipe.correction_rate, recipe.sis_weight,
            )  # fmt: skip
            loss = self.loss(batch)
            team.step(loss, rates)
            steps += [term.detach() for term in batch.parts or (loss, torch.zeros_like(loss))]
            usual = batch.parts is not None

        history = torch.tensor(terms) if terms else torch.stack(steps)
        targets, concepts = history.view(-1, 2, team.size).mean(0).tolist()
        scores = {"lr": list(rates), "train_loss": targets}
        if usual and recipe.kind.has_concepts and self.regime == "joint":
            scores |= {"concept_weight": list(weights), "train_concept_loss": concepts}
        return scores

    def loss(self, batch: Batch) -> Tensor:
        """A first stage learns from the concepts alone, whatever the model's own loss."""
        model, recipe = self.team.network, self.jobs[0].recipe
        try:
            if self.regime == ENCODER:
                return self.concept_loss(model(batch.inputs).concepts, batch.rows)
            loss = model.loss(batch)
        except ValueError as error:
            if self.norms and len(batch.rows) == 1:
                advice = "BatchNorm cannot train on one small image: give batch_size=2 or more."
                raise ValueError(f"{recipe.name} has BatchNorm layers. {advice}") from error
            raise
        if not isinstance(loss, Tensor) or loss.numel() != self.team.size or not loss.requires_grad:
            found = f"{loss!r:.60}"
            raise ValueError(f"{recipe.name}.loss must give one number with a gradient: {found}")
        for option in ("random_interventions", "sis_weight"):
            if getattr(batch, option) and option not in batch.applied:
                raise ValueError(
                    f"{recipe.name}.loss makes no use of {option}. Call super().loss(batch) in it."
                )
        return loss if model.stacked or loss.ndim == 0 else loss.sum()

    def validate(self) -> dict[str, list[float]]:
        rows = self.team.join([job.subset.val for job in self.jobs]).to(self.device)
        network = self.team.network if self.fused is None else self.fused.predict
        output, logits = self.predict(network, self.val_part, rows)
        targets = self.val_part.targets[rows]
        scores = {"val_loss": target_loss(output, targets, self.schema, self.val_class_weights)}
        if self.regime == ENCODER and logits is not None:
            scores["val_loss"] = self.val_concept_loss(logits, rows)
        elif self.schema.regression:
            scores["val_rmse"] = (output - targets).square().mean(-1).sqrt()
        else:
            right = (output.argmax(-1) == targets).cpu().double()
            first = targets.view(-1, targets.shape[-1])[0]  # all members have the same counts
            weights, counts = class_weights(first, self.schema.outputs), first.cpu().bincount()
            scores["val_accuracy"] = right.mean(-1)
            found = (right / counts[targets.cpu()]).sum(-1)
            scores["val_balanced_accuracy"] = found / (counts > 0).sum()
            scores["val_balanced_loss"] = target_loss(output, targets, self.schema, weights)
        return {name: values.reshape(-1).tolist() for name, values in scores.items()}

    def test(self, results: Sequence[Trained]) -> None:
        """Give each complete run the test predictions of the weights that it kept."""
        complete = [index for index, result in enumerate(results) if result.status == "complete"]
        if not complete:
            return
        for index in complete:
            self.team.load(index, results[index].state)
        rows = torch.arange(len(self.test_part.targets), device=self.device)
        rows = self.team.join([rows] * self.team.size)
        target, concepts = self.predict(self.team.network, self.test_part, rows)
        for index in complete:
            results[index].predictions = Output(
                self.team.member(target, index).cpu().clone(),
                None if concepts is None else self.team.member(concepts, index).cpu().clone(),
            )

    @torch.no_grad()
    def predict(self, network: Callable[[Any], Output], part: Part, rows: Tensor) -> Output:
        self.team.network.eval()
        batches = rows.split(self.evaluation_batch, -1)
        inputs = (moved(part.feed(batch, None), self.device) for batch in batches)
        targets, concepts = zip(*map(network, inputs), strict=True)
        axis = rows.ndim - 1
        return Output(
            torch.cat(targets, axis), None if concepts[0] is None else torch.cat(concepts, axis)
        )


def _record(job: Job, result: Trained, row: dict[str, float], team: Team, index: int) -> None:
    """Add an epoch to a run's history, keep its weights if they are the best, and end it if due."""
    history, recipe = result.history, job.recipe
    history.append(row)
    worst = max(row["train_loss"], row.get("train_concept_loss", 0))
    if worst > EXPLODED or not all(map(math.isfinite, row.values())) or not team.is_finite(index):
        result.status, result.state = "diverged", {}
        return
    if job.prune is not None and job.prune(history):
        result.status, result.state = "pruned", {}
        return

    lowest_loss = min(history, key=lambda past: past["val_loss"])
    stalled = recipe.patience is not None and row["epoch"] - lowest_loss["epoch"] >= recipe.patience
    if stalled or row["epoch"] == recipe.epochs:
        result.status = "complete"
    if recipe.keep == "last":
        keep = result.status == "complete"
    elif recipe.keep == "best_loss":
        keep = row is lowest_loss
    else:
        score = "val_balanced_accuracy" if recipe.balance_classes else "val_accuracy"
        keep = row is max(history, key=lambda past: past[score])
    if keep:
        result.state, result.kept_epoch = team.state(index), len(history)


def _shuffle(rows: Tensor, source: torch.Generator) -> tuple[Tensor, Tensor]:
    """An epoch's order, and for each image the random number that picks its augmentation."""
    order = rows[torch.randperm(len(rows), generator=source)]
    return order, torch.randint(2**31, order.shape, generator=source)


def _on(device: torch.device, part: Part) -> Part:
    feed = (
        TensorFeed(part.feed.values.to(device)) if isinstance(part.feed, TensorFeed) else part.feed
    )
    return replace(part, feed=feed, targets=part.targets.to(device))


def _learns(layer: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _may_fuse(problem: Problem, jobs: Sequence[Job], device: torch.device) -> bool:
    """Only a model as it was released is known to do the same at every step."""
    recipe = jobs[0].recipe
    extras = recipe.correction_rate, recipe.sis_weight, recipe.balance_classes
    if len(jobs) > 1 or device.type != "cpu" or not dispatch.enabled() or any(extras):
        return False
    if problem.schema.regression or _is_large(problem):
        return False
    own_training = any(overrides(recipe.kind, method) for method in TRAINING_METHODS)
    return not own_training and recipe_code(recipe, problem.backbone).hash is None


def _is_large(problem: Problem) -> bool:
    return getattr(problem.backbone, "large", False)


@contextmanager
def _repeatable(problem: Problem, job: Job, device: torch.device) -> Iterator[None]:
    """The same arithmetic and random draws in a worker as in the caller's process."""
    threads = backbone_threads() if _is_large(problem) else 1
    torch.set_flush_denormal(True)  # Adam's averages for a dead unit decay into slow denormals
    try:
        with torch_threads(threads), full_precision(), seeded(job.seed, "training", device):
            yield
    finally:
        torch.set_flush_denormal(False)
