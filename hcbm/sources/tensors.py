"""A data set from tensors that are already in memory."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hcbm.data.checks import checked
from hcbm.data.dataset import SPLITS, Concept, Dataset, Split
from hcbm.support.checks import LIMITS, unit_images

Parts = tuple[Tensor, Tensor, Tensor]


def from_tensors(
    train: Any,
    val: Any,
    test: Any,
    *,
    class_names: Sequence[str] | None = None,
    concept_names: Sequence[str] | None = None,
    name: str = "Tensors",
    overlap: str = "remove",
    symmetry: str | None = None,
) -> Dataset:
    """Make a data set from three splits, which are copied into memory.

    Args:
        train: A tuple ``(images, targets, concepts)``, or a torch Dataset of such triples.
            *Images* are N x 3 x H x W (or one channel), as floats in [0, 1] or as bytes, and are
            kept at 8 bits; or they are N x d ready features. *Targets* are N class numbers from
            0, or N floats for regression. *Concepts* are N x k, with NaN for a missing label, and
            may be left out. A column of 0 and 1 is a yes-or-no concept, and any other a number.
        val: The same, for choosing epochs and settings.
        test: The same, for the scores.
        class_names: One for each class; by default their numbers.
        concept_names: One for each column. One-hot columns with names like ``colour: red`` and
            ``colour: blue`` are the levels of one attribute.
        name: For reports.
        overlap: As for ``load``, like ``symmetry``.
    """
    parts = {key: _parts(key, given) for key, given in zip(SPLITS, (train, val, test), strict=True)}
    for index, what in ((0, "images"), (2, "concepts")):
        shapes = {split: tuple(part[index].shape[1:]) for split, part in parts.items()}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"The splits' {what} must have one shape, not {shapes}.")
    classes = _classes(torch.cat([targets for _, targets, _ in parts.values()]), class_names)
    concepts = _concepts(torch.cat([labels for *_, labels in parts.values()]), concept_names)
    train, val, test = (
        Split(inputs, targets.to(torch.long if classes else torch.float32, copy=True), labels)
        for inputs, targets, labels in parts.values()
    )
    return checked(Dataset(name, train, val, test, classes, concepts), overlap, symmetry)


def _parts(split: str, given: Any) -> Parts:
    try:
        columns = given if isinstance(given, tuple | list) and len(given) <= 3 else _stacked(given)
        inputs, targets, *rest = (
            torch.as_tensor(c).detach().cpu() for c in columns if c is not None
        )
        labels = rest[0] if rest else torch.zeros(len(targets), 0)
        labels = (labels[:, None] if labels.ndim == 1 else labels).to(torch.float32, copy=True)
        targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
        if targets.ndim != 1 or labels.ndim != 2 or not len(inputs) == len(targets) == len(labels):
            shapes = ", ".join(str(tuple(part.shape)) for part in (inputs, targets, labels))
            raise ValueError(f"it needs N images, N targets and N x k concepts, not {shapes}.")
        if len(targets) == 0 or not targets.isfinite().all() or labels.isinf().any():
            raise ValueError("it is empty, or a target is missing, or a label is infinite.")
        return _inputs(inputs), targets, labels
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{split} cannot be read as (images, targets, concepts): {error}"
        ) from error


def _stacked(source: Any) -> list[Tensor]:
    if isinstance(source, Tensor | torch.utils.data.DataLoader):
        raise TypeError(f"give a tuple or a Dataset, not a {type(source).__name__}.")
    iterable = isinstance(source, torch.utils.data.IterableDataset)
    rows = list(source) if iterable else [source[row] for row in range(len(source))]
    columns = list(zip(*rows, strict=True))
    if len(columns) not in (2, 3):
        raise ValueError(f"its items have {len(columns)} parts.")
    return [torch.stack([torch.as_tensor(item) for item in column]) for column in columns]


def _inputs(values: Tensor) -> Tensor:
    """Features as they are, and images as N x H x W x 3 bytes."""
    if values.ndim == 2:
        if not values.float().isfinite().all():
            raise ValueError("some of its features are NaN or infinite.")
        return values.to(torch.float32, copy=True)
    if values.ndim != 4 or values.shape[1] not in (1, 3):
        raise ValueError(f"images must be N x 3 x H x W, or N x d, not {tuple(values.shape)}.")
    if values.dtype != torch.uint8:
        values = torch.cat(
            [(255 * unit_images(x).float()).round().byte() for x in values.split(256)]
        )
    return values.expand(-1, 3, -1, -1).movedim(1, -1).clone(memory_format=torch.contiguous_format)


def _classes(targets: Tensor, names: Sequence[str] | None) -> list[str]:
    whole = bool((targets.double() % 1 == 0).all())
    if targets.is_floating_point() and names is None:
        if whole:
            _warn("Float targets mean regression. If they are classes, give class_names=.")
        return []
    low, high = targets.min().item(), targets.max().item()
    most = LIMITS["classes"] if names is None else len(names)
    if not whole or low < 0 or high >= most:
        raise ValueError(
            f"Classes must be whole numbers from 0 to {most - 1}, not {low} to {high}."
        )
    if len(targets.unique()) < 2:
        raise ValueError(f"Every target is {low}, so there is nothing to learn.")
    return _names("class_names", range(int(high) + 1) if names is None else names, None)


def _concepts(labels: Tensor, given: Sequence[str] | None) -> list[Concept]:
    count = labels.shape[1]
    usual = [f"concept {column}" for column in range(count)]
    names = _names("concept_names", usual if given is None else given, count)
    groups = [name.rpartition(": ")[0] for name in names]
    concepts = []
    for name, group, column in zip(names, groups, labels.T, strict=True):
        values = set(column[~column.isnan()].unique().tolist())
        levels = labels[:, [other == group for other in groups]].sum(dim=1)
        if not values <= {0, 1}:
            concepts.append(
                Concept(name, "continuous" if any(v % 1 for v in values) else "ordinal")
            )
        elif group and groups.count(group) > 1 and (levels[~levels.isnan()] == 1).all():
            concepts.append(Concept(name, "categorical", group))
        else:
            concepts.append(Concept(name, group=group or None))
        if -1 in values and values <= {-1, 0, 1}:
            _warn(f"{name!r} holds -1, so it is a number. Write no as 0, and missing as NaN.")
    return concepts


def _names(what: str, given: Any, count: int | None) -> list[str]:
    names = [str(name) for name in given]
    if isinstance(given, str) or len(set(names)) != len(names) or count not in (None, len(names)):
        raise ValueError(f"{what} must be a list of {count or len(names)} different names.")
    return names


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=4)
