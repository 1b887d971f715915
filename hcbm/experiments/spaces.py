"""Search spaces: the paper's grids, and the checking of a user's own."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, Self, get_args

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)

from hcbm.models.architectures import MODELS
from hcbm.support.checks import listed, number, one_of
from hcbm.training.recipe import DEFAULTS, Recipe

PRESETS = ("paper", "conceptshapes", "cub")
WHOLE_FIELDS = [
    field.name for field in fields(Recipe) if int in (field.type, *get_args(field.type))
]


def preset(name: str, recipe: Recipe) -> dict[str, list[Any]]:
    """Appendix D of Opsahl and Antun: 48 points a model for ConceptShapes, and 6 for CUB."""
    if name == "cub" or (name == "paper" and recipe.backbone is not None):
        shared: dict[str, list[Any]] = {"lr": [0.001, 0.0005, 0.0001]}
        if recipe.model == "standard":
            return shared | {"lr_decay": [0.1, 0.7]}
        return shared | {"concept_weight": [10, 15]}
    shared = {"lr": [0.05, 0.01, 0.005, 0.001], "dropout": [0, 0.2, 0.4]}
    if recipe.model == "standard":
        return shared | {"lr_decay": [0.1, 0.5, 0.7, 1]}
    return shared | {"concept_weight,concept_decay": [(100, 0.8), (100, 0.9), (5, 1), (10, 1)]}


def _check_has_preset(recipe: Recipe) -> None:
    if recipe.model == "oracle":
        raise ValueError("The paper does not tune the oracle. Leave it out, or give it a space.")
    if recipe.model == "standard" and recipe.schedule == "cosine":
        raise ValueError(
            "The paper's grid searches the standard model's lr_decay, which a cosine schedule, as "
            "in the efficient recipe, ignores. Give a space, such as {'lr': [0.001, 0.003]}."
        )


@dataclass(frozen=True)
class Space:
    """Optuna's distributions over a recipe's fields.

    An axis named ``"a,b"`` sets two fields together. Optuna wants plain choices, so that axis's
    pairs are held as JSON text.
    """

    base: Recipe
    axes: dict[str, BaseDistribution]

    @classmethod
    def of(cls, space: str | Mapping[str, Any], base: Recipe) -> Self:
        if isinstance(space, str):
            _check_has_preset(base)
            space = preset(one_of("space", space, PRESETS), base)
        if not isinstance(space, Mapping) or not space:
            raise ValueError(f"space must be a preset or map fields to values, not {space!r}.")
        if set(space) <= set(MODELS):
            return cls.of(space[one_of("The space's model", base.model, list(space))], base)
        made = cls(base, {axis: _distribution(axis, values) for axis, values in space.items()})
        made._check()
        return made

    def settings(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that a point sets."""
        settings: dict[str, Any] = {}
        for axis, value in point.items():
            names = _fields(axis)
            settings.update(
                zip(names, json.loads(value) if len(names) > 1 else [value], strict=True)
            )
        return settings

    def recipe(self, point: Mapping[str, Any]) -> Recipe:
        return replace(self.base, **self.settings(point))

    def grid(self) -> list[dict[str, Any]] | None:
        """Every point, if all the axes are lists."""
        if not all(isinstance(axis, CategoricalDistribution) for axis in self.axes.values()):
            return None
        if (count := math.prod(len(_extremes(axis)) for axis in self.axes.values())) > 10**6:
            raise ValueError(f"A grid of {count:,} points is too large; give ranges, not lists.")
        points = product(*map(_extremes, self.axes.values()))
        return [dict(zip(self.axes, point, strict=True)) for point in points]

    def description(self) -> list[tuple[str, str]]:
        return [(name, distribution_to_json(axis)) for name, axis in self.axes.items()]

    def _check(self) -> None:
        """Every value is valid, and every axis matters to this model."""
        for name, axis in self.axes.items():
            recipes = [self.recipe({name: value}).resolved() for value in _extremes(axis)]
            if len(set(_extremes(axis))) > 1 and len(set(recipes)) == 1:
                raise ValueError(
                    f"{self.base.model} ignores {name}, so searching it would waste part of its "
                    "budget. Give each model a space: {'standard': {...}, 'cbm': {...}}."
                )


def _fields(axis: str) -> list[str]:
    return [one_of("A searched field", name.strip(), list(DEFAULTS)) for name in axis.split(",")]


def _distribution(axis: str, values: Any) -> BaseDistribution:
    names = _fields(axis)
    if isinstance(values, BaseDistribution):
        return values
    if isinstance(values, Mapping):
        if not {"low", "high"} <= set(values) <= {"low", "high", "log"}:
            raise ValueError(f"The range of {axis} takes low, high and log, not {dict(values)}.")
        for end in ("low", "high"):
            number(f"The {end} end of {axis}", values[end], 0)
        return (IntDistribution if axis in WHOLE_FIELDS else FloatDistribution)(**values)
    choices = listed(
        f"The list for {axis}", values.tolist() if hasattr(values, "tolist") else values
    )
    if len(names) > 1:
        if any(len(listed(axis, choice)) != len(names) for choice in choices):
            raise ValueError(f"Each choice for {axis} needs {len(names)} values: {choices}.")
        choices = [json.dumps(list(choice)) for choice in choices]
    return CategoricalDistribution(list(dict.fromkeys(choices)))


def _extremes(axis: Any) -> tuple[Any, ...]:
    return axis.choices if isinstance(axis, CategoricalDistribution) else (axis.low, axis.high)
