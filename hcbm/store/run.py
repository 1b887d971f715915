"""A stored run: a folder of JSON and safetensors that needs nothing outside it."""

import hashlib
import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from torch import Tensor, nn

from hcbm.analysis.metrics import class_scores
from hcbm.data.dataset import Dataset
from hcbm.data.schema import Schema
from hcbm.models.architectures import ARCHITECTURES
from hcbm.models.backbone import Backbone, OwnBackbone, ReadyFeatures
from hcbm.models.base import Model, Output
from hcbm.models.pretrained import blank_backbone
from hcbm.support import memory
from hcbm.support.files import home
from hcbm.support.memory import DamagedError
from hcbm.training.assembly import assemble, recipe_code, seeded
from hcbm.training.recipe import DEFAULTS, ENCODER, AnyRecipe, Recipe

RECORD, WEIGHTS, PREDICTIONS = "run.json", "weights.safetensors", "predictions.safetensors"
BACKBONE = "backbone.safetensors"
_BACKBONE_HASHES: dict[tuple[int, int, int], str] = {}


class Run:
    """A trained model, with what it was trained on and how it scored.

    ``given`` and ``backbone`` supply the code of a user's own model and backbone. ``key`` is
    the one that the folder should hold.
    """

    def __init__(
        self,
        path: Path,
        given: AnyRecipe | None = None,
        backbone: nn.Module | None = None,
        key: str | None = None,
    ) -> None:
        self.path, self._record = path, _read_record(path)
        self.key: str = self._record["key"]
        if key not in (None, self.key):
            raise DamagedError(f"The run {path} is damaged: it holds the run {self.key}.")
        self.size: int | None = self._record["size"]
        self.seed: int = self._record["seed"]
        self.status: str = self._record["status"]
        self.metrics = {name: _number(v) for name, v in self._record["metrics"].items()}
        self.schema = Schema.from_json(self._record["schema"])
        if isinstance(given, Recipe):
            if backbone is None and isinstance(given.backbone, nn.Module):
                backbone = given.backbone
            given = given.model
        self.recipe = self._recipe(given, backbone)

    def __repr__(self) -> str:
        score = self.schema.metric
        scored = self.status == "complete" and score in self.metrics
        result = f"{score} {self.metrics[score]:.3f}" if scored else self.status
        return f"Run({self.recipe.name}, size={self.size}, seed={self.seed}: {result})"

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
    def model(self) -> Model:
        """The model, on the CPU and in evaluation mode."""
        recipe = self.recipe
        if recipe.regime == ENCODER:
            raise ValueError(f"The run {self.key} is only the first stage of others, with no head.")
        state = self._tensors(WEIGHTS)
        if issubclass(recipe.kind, Absent) or isinstance(recipe.backbone, AbsentBackbone):
            own = [f"{f}={name}" + "(...)" * (f == "backbone") for f, name in self._own.items()]
            if self.details["kept_epoch"] == 0:
                raise ValueError(f"The run {self.key} was adopted. Pass its modules to hcbm.adopt.")
            raise ValueError(
                f"The run {self.key} needs your own code, which a stored run never loads by "
                f"itself. In Python, pass it: hcbm.load_run({self.key!r}, {', '.join(own)})."
            )
        if recipe.backbone is not None and not recipe.finetune:
            state |= {f"backbone.network.{k}": v for k, v in self._tensors(BACKBONE).items()}
        with seeded(0):
            backbone = self._backbone()
        model = assemble(recipe, self.schema, self.seed, backbone)
        model.bottleneck.as_shown = "as_shown" in self.details
        edited = recipe_code(recipe, backbone).hash != self.details.get("code")
        changed = f"The code of {recipe.name} has changed since the run {self.key} was trained"
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"{changed}, and its weights no longer fit: {error}") from error
        if edited:
            warnings.warn(f"{changed}, so it may not give that run's predictions.", stacklevel=3)
        return model.eval()

    def complete_metrics(self, data: Dataset) -> None:
        """Add the scores that runs of format 1 lack, from their predictions and their data."""
        if self.status == "complete" and "accuracy" in self.metrics and "auc" not in self.metrics:
            self.metrics.update(class_scores(self.predictions.target, data.test.targets))

    def trained_weights(self) -> dict[str, Tensor]:
        """The model's weights, without a frozen backbone's."""
        return self._tensors(WEIGHTS)

    @property
    def _own(self) -> dict[str, str]:
        """The names of the user's own ``model`` and ``backbone``, where the run has them."""
        return {field: self._record["recipe"][field] for field in self.details.get("own", [])}

    def _recipe(self, model: Any, backbone: nn.Module | None) -> Recipe:
        fields, own = dict(self._record["recipe"]), self._own
        if "model" in own:
            declared = self.details["declared"]
            fields["model"] = model or type(own["model"], (Absent,), declared)
        elif model is not None and Recipe(model).model != fields["model"]:
            raise ValueError(f"The run {self.key} is of {fields['model']}: leave out model=.")
        if "backbone" in own:
            absent = type(own["backbone"], (AbsentBackbone,), {})()
            fields["backbone"] = absent if backbone is None else backbone
        elif backbone is not None:
            raise ValueError(f"The run {self.key} has no backbone of yours: leave out backbone=.")
        return Recipe.paper(**fields)  # a field that it lacks came later

    def _backbone(self) -> Backbone | None:
        recipe, details = self.recipe, self.details
        if isinstance(recipe.backbone, nn.Module):
            return OwnBackbone(recipe.backbone, tuple(details["image_shape"]), recipe.finetune)
        if recipe.backbone and recipe.image_size:
            config = details.get("backbone_config", {})
            return blank_backbone(recipe.backbone, config, recipe.image_size, recipe.finetune)
        return ReadyFeatures(details["features"]) if "features" in details else None

    def _tensors(self, name: str) -> dict[str, Tensor]:
        if self.status != "complete":
            raise ValueError(f"The run {self.key} {self.status}: it has no model or predictions.")
        content = (self.path / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self._record["files"][name]["sha256"]:
            raise DamagedError(f"The run {self.path} is damaged: {name} has changed.")
        return safetensors.torch.load(content)


class Absent(Model):
    """Stands in a stored run's recipe for a class that was not passed to ``load_run``."""

    def __init__(self, design: Any, **options: Any) -> None:
        raise ValueError(f"{type(self).__name__} is only a name here. Give load_run the class.")

    read = decide = lambda *_: None  # type: ignore[assignment]


class AbsentBackbone(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        raise ValueError(f"{type(self).__name__} is only a name here. Give load_run the module.")


def load_run(
    run: str | os.PathLike[str], model: AnyRecipe | None = None, backbone: nn.Module | None = None
) -> Run:
    """Open a stored run by its folder, or by its key in the store.

    A run holds no code. Its metrics and predictions always open, but ``run.model`` needs whatever
    part of it was your own.

    Args:
        run: A key, or a folder.
        model: Your subclass of ``Model``; or the run's recipe, which also gives its backbone.
        backbone: Your module. A copy of it takes the stored weights.
    """
    for path in (Path(run).expanduser(), run_folder(Path(run).name)):
        if path.is_dir():
            return Run(path, model, backbone)
    raise FileNotFoundError(f"{str(run)!r} is neither a run's folder nor a key in {home()}.")


def run_folder(key: str) -> Path:
    return home() / "runs" / key


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = memory.read(path / RECORD, needs_checksum=True)
        for name, expected in record["files"].items():
            file = path / name
            if not file.is_file() or file.stat().st_size != expected["bytes"]:
                raise DamagedError(f"{name} is missing or cut short")
            if _sha256(file) != expected["sha256"]:
                raise DamagedError(f"{name} has changed")
    except DamagedError as error:
        raise DamagedError(f"The run {path} is damaged: {error}.") from error
    unknown = set(record["recipe"]) - {"model", *DEFAULTS}
    if "model" not in record["details"].get("own", []):
        unknown |= {record["recipe"]["model"]} - set(ARCHITECTURES)
    if unknown:
        raise ValueError(f"The run {path} uses {min(unknown)}; upgrade hcbm to open it.")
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
