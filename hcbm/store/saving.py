"""Name, write and find runs. There is no index, so any number of sweeps can share a store."""

import errno
import hashlib
import math
import os
import platform
import uuid
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch

from hcbm.analysis.metrics import CLASS_SCORES, score
from hcbm.data.dataset import Dataset
from hcbm.data.schema import Schema
from hcbm.store import run as layout
from hcbm.store.run import Run, run_folder
from hcbm.support.files import digest, home, staged, write_bytes
from hcbm.support.identity import Code
from hcbm.support.memory import DamagedError, keep
from hcbm.support.version import __version__
from hcbm.training.loop import Job, Trained
from hcbm.training.problem import Pretrained
from hcbm.training.recipe import ENCODER, Recipe

# Raise this when a change to the method alters results, so that older runs are not reused.
REVISION = 1


@dataclass(frozen=True)
class PlannedRun:
    """A job, and the key that its run will have."""

    key: str
    size: int | None
    job: Job
    start: Pretrained | None  # its backbone
    code: Code
    base: "PlannedRun | None" = (
        None  # the run that it builds on: a first stage, or one with no list
    )

    def __str__(self) -> str:
        return f"{self.job.recipe.name} at size {self.size or 'all'} with seed {self.job.seed}"


def run_key(
    fingerprint: str,
    recipe: Recipe,
    size: int | None,
    seed: int,
    start: Pretrained | None = None,
    code: str | None = None,
    as_shown: bool = False,
) -> str:
    """Fields at their default are left out, so that adding a field leaves old keys as they are.

    So is ``code``, for the released models. ``as_shown`` sets a hard bottleneck on attributes with
    levels apart from that of format 1.
    """
    settings = recipe.keyed()
    if start is not None:
        settings["weights"] = start.identity  # the content, and never a path
    if code is not None:
        settings["code"] = code
    if as_shown:
        settings["bottleneck"] = "shown"
    return digest([REVISION, fingerprint, recipe.name, settings, size, seed])


def find(plan: PlannedRun, data: Dataset) -> Run | None:
    """The stored run, if there is a sound one. A damaged one is named and set aside."""
    path = run_folder(key := plan.key)
    if not path.exists():
        return None
    try:
        run = Run(path, plan.job.recipe, key=key)
    except DamagedError as error:
        aside = path.with_name(f".damaged-{key}-{uuid.uuid4().hex[:8]}")
        with suppress(FileNotFoundError):  # another sweep got there first
            path.rename(aside)
        warnings.warn(f"{error} It is moved to {aside.name} and redone.", RuntimeWarning, 2)
        return None
    run.complete_metrics(data)
    return run


def save(plan: PlannedRun, trained: Trained, data: Dataset, fingerprint: str) -> Run:
    """Write a finished run beside the store, and rename it into place."""
    recipe, subset, schema = plan.job.recipe, plan.job.subset, Schema.of(data)
    frozen = recipe.backbone is not None and not recipe.finetune
    contents = {}
    if trained.predictions is not None:
        own = {k: v for k, v in trained.state.items() if not (frozen and k.startswith("backbone."))}
        outputs = {k: v for k, v in trained.predictions._asdict().items() if v is not None}
        contents[layout.WEIGHTS] = safetensors.torch.save(own)
        contents[layout.PREDICTIONS] = safetensors.torch.save(outputs)
    files = {name: _listing(c, hashlib.sha256(c).hexdigest()) for name, c in contents.items()}
    start = plan.start if frozen and contents else None
    if start is not None:
        files[layout.BACKBONE] = _listing(start.content, start.digest)

    details: dict[str, Any] = {
        "data": data.name,
        "source": data.source,
        "fingerprint": fingerprint,
        "revision": REVISION,
        "train_images": len(subset.train),
        "val_images": len(subset.val),
        "kept_epoch": trained.kept_epoch,
        "seconds": trained.seconds,
        "environment": {"hcbm": __version__, "python": platform.python_version()}
        | trained.environment,
    } | _to_rebuild(plan, data)
    if plan.base is not None:
        details["encoder" if recipe.shortlist is None else "without_list"] = plan.base.key
    if not data.regression:
        for name, rows in vars(subset).items():
            counts = data.splits[name].targets[rows].bincount(minlength=schema.outputs)
            details[f"{name}_counts"] = counts.tolist()
    metrics = _metrics(trained, data, schema)
    if recipe.regime == ENCODER:  # its head is untrained
        metrics = {
            name: v for name, v in metrics.items() if name not in (schema.metric, *CLASS_SCORES)
        }
    record = {
        "key": plan.key,
        "status": trained.status,
        "recipe": recipe.to_json(),
        "size": plan.size,
        "seed": plan.job.seed,
        "metrics": _finite(metrics),
        "details": details,
        "files": files,
        "schema": asdict(schema),
        "history": [_finite(row) for row in trained.history],
    }

    path = run_folder(plan.key)
    try:
        with staged(path) as draft:
            draft.mkdir()
            for name, content in contents.items():
                (draft / name).write_bytes(content)
            keep(draft / layout.RECORD, record)
            if start is not None:
                _share(start.content, start.digest, draft / layout.BACKBONE)
    except OSError as error:
        if error.errno == errno.ENOSPC or not path.is_dir():  # else another sweep stored it first
            raise
    return Run(path, recipe)


def _to_rebuild(plan: PlannedRun, data: Dataset) -> dict[str, Any]:
    """What ``Run`` needs beside the recipe, in order to make the model again."""
    recipe, backbone = plan.job.recipe, plan.start and plan.start.backbone
    own = [f for f in ("model", "backbone") if not isinstance(getattr(recipe, f), str | None)]
    declared = {"label": recipe.label, "has_concepts": recipe.kind.has_concepts}
    found = {
        "own": own,
        "declared": "model" in own and declared | {"reads": recipe.kind.reads},
        "as_shown": recipe.bottleneck == "hard",
        "code": plan.code.hash,
        "features": data.features,
        "image_shape": backbone and list(backbone.shape),
        "backbone_config": getattr(backbone, "config", None),
    }
    return {name: value for name, value in found.items() if value}


def _metrics(trained: Trained, data: Dataset, schema: Schema) -> dict[str, float]:
    if trained.predictions is None:
        return {schema.metric: math.nan}
    kept = trained.history[trained.kept_epoch - 1]
    validation = {name: value for name, value in kept.items() if name.startswith("val_")}
    validation |= trained.scores
    return score(trained.predictions, data.test.targets, data.test.concepts, schema) | validation


def _share(content: bytes, sha256: str, target: Path) -> None:
    """Runs on one frozen backbone hold hard links to one copy of its weights."""
    source = home() / "cache" / "backbones" / f"{sha256}.safetensors"
    if not source.is_file() or source.read_bytes() != content:
        write_bytes(source, content)
    try:
        os.link(source, target)
    except OSError:
        target.write_bytes(content)


def _listing(content: bytes, sha256: str) -> dict[str, int | str]:
    return {"bytes": len(content), "sha256": sha256}


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
