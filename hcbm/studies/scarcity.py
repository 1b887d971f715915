"""Whether ``Recipe.efficient`` needs a fifth of the images, and which of its parts matter."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hcbm.data.dataset import Dataset
from hcbm.experiments.run import Run
from hcbm.experiments.sweep import fit
from hcbm.models.architectures import ARCHITECTURES
from hcbm.studies.replication import CLASSES, ENDS, FEW, shapes, shapes_step, winners
from hcbm.studies.sweeps import sweep_step
from hcbm.studies.tables import Step
from hcbm.support.machine import torch_threads
from hcbm.training.recipe import Recipe

SEEDS, PAIR = 5, ("standard", "cbm_res")
ABLATIONS: dict[str, dict[str, Any]] = {
    "No turned filters": {"network": "pooled"},
    "Nor pooled features": {"network": "deep"},
    "Nor the four wide blocks": {"network": "paper"},
    "No flips": {"flips": False},
    "No shifts": {"shift": 0},
    "Steps, not a cosine": {"schedule": "step"},
}


def efficient(_: Path) -> Iterator[Step]:
    """A hybrid and the standard model on each set, and all five models on the hardest."""
    for seed, classes in product(range(SEEDS), CLASSES):
        models = ARCHITECTURES if classes == max(CLASSES) else PAIR
        yield shapes_step([Recipe.efficient(model) for model in models], FEW, seed, classes)


def ablation(_: Path) -> Iterator[Step]:
    for seed, (title, change) in product(range(SEEDS), ABLATIONS.items()):
        step = shapes_step([Recipe.efficient("cbm_res", **change)], FEW, seed, max(CLASSES))
        yield step.labelled(change=title)


def on_cells(data: Dataset, _: Path) -> Iterator[Step]:
    """The efficient recipe on few images, beside the paper's network on few and on many."""
    for seed in range(SEEDS):
        few = sweep_step(lambda: data, [Recipe.efficient(model) for model in PAIR], [FEW], seed)
        usual = sweep_step(lambda: data, [Recipe(model) for model in PAIR], ENDS, seed)
        yield from (few.labelled(training="efficient"), usual.labelled(training="paper"))


def on_authors_images(theirs: Dataset, folder: Path) -> Iterator[Step]:
    """The same comparison, scored on images from the authors' generator.

    Their sample is too small for size 250, so at that size the paper's network trains on ours.
    """
    tuned = winners(folder)[len(theirs.class_names)]

    def rows(recipe: Recipe, size: int, seed: int) -> pd.DataFrame:
        data = theirs if size == FEW else shapes(len(theirs.class_names), len(theirs.concepts))
        run = fit(data, recipe, size, seed)
        about = {"status": run.status, "key": run.key}
        return pd.DataFrame([{"accuracy": _held_out_accuracy(run, theirs)} | about])

    for seed, model in product(range(SEEDS), PAIR):
        cases = [("efficient", Recipe.efficient(model), FEW)]
        for training, recipe, size in cases + [("paper", tuned[model], size) for size in ENDS]:
            step = Step({}, partial(rows, recipe, size, seed))
            yield step.labelled(
                training=training, model=model, size=size, seed=seed, recipe=str(recipe)
            )


@torch.no_grad()
@torch_threads(1)
def _held_out_accuracy(run: Run, data: Dataset) -> float:
    """On the validation and test images together, since nothing is chosen on either."""
    right = [
        run.model(split.images()).target.argmax(1) == split.targets
        for split in (data.val, data.test)
    ]
    return torch.cat(right).double().mean().item()
