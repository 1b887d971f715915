"""A long experiment: defined in its chapter as a list of steps, and found there by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from hcbm.analysis.metrics import mpo
from hcbm.book.record import Step, about_data
from hcbm.data.dataset import Dataset
from hcbm.data.subsets import check_size
from hcbm.store.run import Run, load_run
from hcbm.store.tables import Results, recorded
from hcbm.support.checkout import book_root
from hcbm.support.checks import listed, one_of
from hcbm.sweeps.runner import ALL
from hcbm.sweeps.sweep import sweep
from hcbm.training.recipe import Recipe, named_recipes

Measure = Callable[[Run, Dataset], dict[str, Any]]


@dataclass
class Plan:
    """What an experiment will compute. ``labels`` become columns, and tell its steps apart."""

    folder: Path | None = None
    steps: list[Step] = field(default_factory=list)

    def add(self, compute: Callable[..., pd.DataFrame], /, *arguments: Any, **labels: Any) -> None:
        """A step whose rows are ``compute(*arguments)``."""
        self.steps.append(_step(partial(compute, *arguments), labels))

    def sweep(
        self,
        data: Dataset,
        recipes: Any,
        sizes: Any,
        seeds: Any,
        measure: Measure | None = None,
        /,
        **labels: Any,
    ) -> None:
        """A sweep of one seed or a list. A row also gets its MPO curve, and ``measure``'s dict."""
        named, seeds = dict(named_recipes(recipes)), listed("seeds", seeds)
        sizes = [check_size(data, None if n == ALL else n) or ALL for n in listed("sizes", sizes)]

        def step(names: list[str], sizes: list[Any], seeds: list[int]) -> Step:
            some = {name: named[name] for name in names}
            made = _step(partial(_sweep_rows, data, some, sizes, seeds, measure), labels)
            where = {"model": names, "recipe": [*map(str, some.values())], "size": sizes}
            return replace(made, where={**made.where, **where, "seed": seeds})

        runs = [step([name], [size], [seed]) for name, size, seed in product(named, sizes, seeds)]
        self.steps.append(replace(step(list(named), sizes, seeds), parts=runs))

    def recorded(self, name: str) -> Results:
        """Another table that this one builds on, from the folder that is being recorded to."""
        return recorded(name, self.folder)


@dataclass(frozen=True)
class Experiment:
    name: str
    generated: bool
    define: Callable[..., None]

    @property
    def takes_data(self) -> bool:
        return "data" in signature(self.define).parameters

    def steps(self, data: Dataset | None, folder: Path | None = None, **changes: Any) -> list[Step]:
        if self.takes_data != (data is not None):
            raise ValueError(f"The table {self.name} {'takes no' if data else 'needs'} DATA.")
        plan = Plan(folder)
        self.define(plan, **({} if data is None else {"data": data}), **changes)
        return plan.steps

    def run(self, data: Dataset | None = None, **changes: Any) -> Results:
        """Compute every row now, and record none. ``changes`` go to the defining function."""
        tables = [step.compute() for step in self.steps(data, **changes)]
        return Results(pd.concat(tables, ignore_index=True), about_data(data))


def experiment(name: str, generated: bool = False) -> Callable[[Callable[..., None]], Experiment]:
    """Mark a function as the definition of the recorded table ``name``. Nothing is computed yet.

    The function takes a ``plan`` to add its steps to, and ``data`` if it needs real images.

    Args:
        name: What ``hcbm record`` and ``hcbm.recorded`` call the table.
        generated: It takes data but also trains on generated images, whose keys vary by processor.
    """
    return partial(Experiment, name, generated)


def chapters_by_table() -> dict[str, Path]:
    scripts = sorted((book_root() / "notebooks").glob("*.py"))
    pattern = re.compile(r'^@hcbm\.experiment\("([^"]+)"', re.MULTILINE)
    return {name: path for path in scripts for name in pattern.findall(path.read_text("utf-8"))}


def find_experiment(name: str) -> Experiment:
    chapters = chapters_by_table()
    for value in definitions(chapters[one_of("TABLE", name, sorted(chapters))]).values():
        if isinstance(value, Experiment) and value.name == name:
            return value
    raise ValueError(f'In {chapters[name]}, the cell of {name} needs the tag "definitions".')


def definitions(script: Path) -> dict[str, Any]:
    """Run a chapter's set-up and its cells tagged ``definitions``, none of which trains."""
    import jupytext

    cells = [cell for cell in jupytext.read(script).cells if cell.cell_type == "code"]
    names: dict[str, Any] = {"__name__": "__main__"}
    for cell in cells[:2] + [c for c in cells[2:] if "definitions" in c.metadata.get("tags", [])]:
        above = script.read_text("utf-8").partition(cell.source)[0].count("\n")  # for tracebacks
        exec(compile("\n" * above + cell.source, script, "exec"), names)
    return names


def _step(compute: Callable[[], pd.DataFrame], labels: dict[str, Any]) -> Step:
    def labelled() -> pd.DataFrame:
        rows = compute().assign(**labels)
        return rows[list(dict.fromkeys([*labels, *rows.columns]))]

    return Step({name: [value] for name, value in labels.items()}, labelled)


def _sweep_rows(
    data: Dataset,
    recipes: dict[str, Recipe],
    sizes: list[Any],
    seeds: list[int],
    measure: Measure | None,
) -> pd.DataFrame:
    table, more = sweep(data, recipes, sizes, seeds), []
    for name, key in zip(table["model"], table["key"], strict=True):
        run = load_run(key, recipes[name])
        recipe, row = run.recipe.to_json(), {"hardware": run.details["environment"]["hardware"]}
        row["bottleneck"] = recipe["bottleneck"]
        if recipe["backbone"]:
            file = f" with {Path(recipe['weights']).name}" if recipe["weights"] else ""
            row["backbone"] = recipe["backbone"] + file
        if "mpo_1" in run.metrics and (logits := run.predictions.concepts) is not None:
            binary = ~run.schema.numeric
            curve = mpo(logits[:, binary], data.test.concepts[:, binary]).tolist()
            row["mpo"] = [round(share, 4) for share in curve if share]  # cut where it reaches 0
        more.append(row | (measure(run, data) if measure and run.status == "complete" else {}))
    return table.join(pd.DataFrame(more))
