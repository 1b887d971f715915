"""A stored run: a folder of JSON and safetensors that needs nothing outside it."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from torch import Tensor

from hcbm.data.schema import Schema
from hcbm.models.architectures import Oracle
from hcbm.models.base import Model, Output
from hcbm.models.pretrained import RANDOM, TimmBackbone, create_network
from hcbm.support.files import check_format, digest, home
from hcbm.training.assembly import assemble, seeded
from hcbm.training.recipe import DEFAULTS, ENCODER, Recipe

FORMAT = 1
RECORD, WEIGHTS, PREDICTIONS = "run.json", "weights.safetensors", "predictions.safetensors"
BACKBONE = "backbone.safetensors"
_BACKBONE_HASHES: dict[tuple[int, int, int], str] = {}


class DamagedRunError(ValueError):
    """A run's folder does not hold what was written to it."""


class Run:
    """A trained model, with what it was trained on and how it scored."""

    def __init__(self, path: Path) -> None:
        self.path, self._record = path, _read_record(path)
        self.key: str = self._record["key"]
        self.recipe = Recipe(**self._record["recipe"])
        self.size: int | None = self._record["size"]
        self.seed: int = self._record["seed"]
        self.status: str = self._record["status"]
        self.metrics = {name: _number(value) for name, value in self._record["metrics"].items()}
        self.schema = Schema.from_json(self._record["schema"])
        for name, expected in self._record["files"].items():
            file = path / name
            if not file.is_file() or file.stat().st_size != expected["bytes"]:
                raise DamagedRunError(f"The run {path} is damaged: {name} is missing or cut short.")
            if _sha256(file) != expected["sha256"]:
                raise DamagedRunError(f"The run {path} is damaged: {name} has changed.")

    def __repr__(self) -> str:
        score = self.schema.metric
        scored = self.status == "complete" and score in self.metrics
        result = f"{score} {self.metrics[score]:.3f}" if scored else self.status
        return f"Run({self.recipe.model}, size={self.size}, seed={self.seed}: {result})"

    @property
    def history(self) -> pd.DataFrame:
        """The rates, training losses and validation scores of each epoch."""
        rows = self._record["history"] or {"epoch": []}  # none, if its encoder diverged
        return pd.DataFrame(rows, dtype=float).astype({"epoch": int})

    @property
    def details(self) -> dict[str, Any]:
        """The data set's name, image counts, kept epoch, training time and environment."""
        return dict(self._record["details"])

    @property
    def predictions(self) -> Output:
        """The model's output on the test set."""
        stored = self._tensors(PREDICTIONS)
        return Output(stored["target"], stored.get("concepts"))

    @cached_property
    def model(self) -> Model | Oracle:
        """The model, on the CPU and in evaluation mode."""
        if self.recipe.regime == ENCODER:
            raise ValueError(f"The run {self.key} is only the first stage of others, with no head.")
        state, backbone = self._tensors(WEIGHTS), None
        if self.recipe.backbone and self.recipe.image_size:
            with seeded(0):
                network = create_network(self.recipe.backbone, RANDOM)
            backbone = TimmBackbone(network, self.recipe.image_size, self.recipe.finetune)
            if not self.recipe.finetune:
                state |= {f"backbone.network.{k}": v for k, v in self._tensors(BACKBONE).items()}
        model = assemble(self.recipe, self.schema, self.seed, backbone)
        model.load_state_dict(state)
        return model.eval()

    def trained_weights(self) -> dict[str, Tensor]:
        """The model's weights, without a frozen backbone's."""
        return self._tensors(WEIGHTS)

    def _tensors(self, name: str) -> dict[str, Tensor]:
        if self.status != "complete":
            raise ValueError(f"The run {self.key} {self.status}: it has no model or predictions.")
        return safetensors.torch.load((self.path / name).read_bytes())


def load_run(run: str | os.PathLike[str]) -> Run:
    """Open a stored run by its folder, or by its key in the store."""
    for path in (Path(run).expanduser(), run_folder(Path(run).name)):
        if path.is_dir():
            return Run(path)
    raise FileNotFoundError(f"{str(run)!r} is neither a run's folder nor a key in {home()}.")


def run_folder(key: str) -> Path:
    return home() / "runs" / key


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads((path / RECORD).read_bytes())
        version = int(record["format"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedRunError(f"The run {path} is damaged: {RECORD} is unreadable.") from error
    check_format(f"The run {path}", version, FORMAT)
    if record.pop("checksum", None) != digest(record):
        raise DamagedRunError(f"The run {path} is damaged: {RECORD} has changed.")
    if unknown := set(record["recipe"]) - {"model", *DEFAULTS}:
        raise ValueError(f"The run {path} sets {min(unknown)}; upgrade hcbm to open it.")
    return record


def _sha256(file: Path) -> str:
    """The runs on a frozen backbone all link to one large file, which is read only once."""
    status = file.stat()
    identity = status.st_dev, status.st_ino, status.st_mtime_ns
    known = _BACKBONE_HASHES if file.name == BACKBONE else {}
    if identity not in known:
        with file.open("rb") as content:
            known[identity] = hashlib.file_digest(content, "sha256").hexdigest()
    return known[identity]


def _number(value: float | None) -> float:
    return float("nan") if value is None else value
