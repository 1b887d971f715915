"""Generate a ConceptShapes data set."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hcbm.data.dataset import SPLITS, Dataset, Split
from hcbm.sources.shapes import definition
from hcbm.sources.shapes.geometry import place_shapes
from hcbm.sources.shapes.raster import SceneRegions, Scenes, render
from hcbm.support.checks import number, one_of, whole
from hcbm.support.machine import hardware
from hcbm.support.seeds import stream

TRAIN_SHARE = 0.6


def concept_shapes(
    classes: int = 10, concepts: int = 9, signal: float = 0.98, per_class: int = 1000, seed: int = 0
) -> Dataset:
    """Draw a ConceptShapes data set: 64 x 64 images of two shapes, whose pair is the class.

    Args:
        classes: 10, 15 or 21.
        concepts: 5 (on a black background) or 9.
        signal: The probability s, from 0.5 to 1, that a concept takes its class's usual value.
        per_class: Images a class, split 50/30/20 into training, validation and test images.
        seed: On one kind of processor, the same seed gives the same images.
    """
    classes = one_of("classes", classes, definition.SHAPES)
    concepts = one_of("concepts", concepts, definition.CONCEPT_COUNTS)
    signal = number("signal", signal, 0.5, 1)
    counts = split_counts(whole("per_class", per_class, low=5))
    seed = whole("seed", seed, low=0)

    rates = definition.concept_rates(classes, concepts, signal)
    splits = {}
    for name, count in zip(SPLITS, counts, strict=True):
        rng = np.random.default_rng(stream(seed, "shapes", name))
        targets = np.tile(np.arange(classes), count)  # so that any stretch of rows is balanced
        present = rng.random((len(targets), concepts)) < rates.numpy()[targets]
        scenes = compose_scenes(classes, targets, present, rng)
        regions = SceneRegions(scenes, definition.REGIONS[:concepts])
        labels = torch.from_numpy(targets), torch.from_numpy(present).float()
        splits[name] = Split(render(scenes), *labels, regions)
    return Dataset(
        f"ConceptShapes ({classes} classes, {concepts} concepts, s = {signal:g})",
        splits["train"],
        splits["val"],
        splits["test"],
        class_names=definition.class_names(classes),
        concepts=definition.first_concepts(concepts),
        train_share=TRAIN_SHARE,
        concept_rates=rates,
        source=source_of("concept_shapes", classes, concepts, signal, int(per_class), seed),
        symmetry=definition.SYMMETRY,
    )


def source_of(generator: str, *arguments: float) -> dict[str, Any]:
    """The call, and the processor that draws it, since another rounds a few pixels differently."""
    return {generator: list(arguments), "processor": hardware(torch.device("cpu"))}


def split_counts(per_class: int) -> tuple[int, int, int]:
    """Training, validation and test images a class."""
    val, test = round(0.3 * per_class), round(0.2 * per_class)
    return per_class - val - test, val, test


def compose_scenes(
    classes: int, targets: NDArray[np.int64], present: NDArray[np.bool_], rng: np.random.Generator
) -> Scenes:
    """The class picks the two shapes, the concepts pick their look, and the rest is chance."""
    kinds = np.array(definition.shape_pairs(classes))[targets]
    if classes == 21:
        kinds = np.sort(kinds, axis=1)  # this set is drawn in alphabetical order
    on = np.pad(present, [(0, 0), (0, 9 - present.shape[1])]).astype(int)
    thick, big, blue, red, stripes, magenta, indigo, top_stripes, bottom_stripes = on.T
    background = present.shape[1] == 9

    edges, rims = place_shapes(kinds, big[:, None].astype(float), rng)
    thinnest, thickest = np.array(definition.OUTLINE_WIDTHS)[thick].T[..., None]
    colours = [
        np.array(definition.FACE_COLOURS)[blue],
        np.array(definition.OUTLINE_COLOURS)[red],
        np.array(definition.TOP_COLOURS)[magenta] * background,
        np.array(definition.BOTTOM_COLOURS)[indigo] * background,
    ]
    return Scenes(
        edges,
        rims,
        widths=torch.tensor(rng.uniform(thinnest, thickest, kinds.shape)).float(),
        colours=torch.tensor(np.stack(colours, axis=1)).float(),
        stripes=torch.tensor(np.stack([stripes, top_stripes, bottom_stripes], axis=1)).float(),
    )
