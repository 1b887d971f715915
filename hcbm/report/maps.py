"""Saliency maps, and their scores."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from hcbm.analysis.saliency import combine
from hcbm.report.findings import estimate, span
from hcbm.report.pictures import draw
from hcbm.report.plots import interval_rows
from hcbm.report.style import LOOKS, MUTED, canvas, with_legend
from hcbm.studies.examples import Example
from hcbm.studies.regions import MASKING
from hcbm.support.text import plain

METHODS = {
    "gradients": "Gradients",
    "smoothgrad": "SmoothGrad",
    "ig_zero": "IG from black",
    "ig_noise": "IG from noise",
}
OUTLINE = "#00E5FF"


def by_concept(examples: Sequence[Example], model: str) -> Figure:
    """A row for each example's first concept, and a column for each method."""
    methods = list(examples[0].maps[model])
    rows = [(e.names[0], e, [e.maps[model][method][0] for method in methods]) for e in examples]
    return _grid(rows, [METHODS[method] for method in methods])


def by_model(example: Example, method: str) -> Figure:
    """The layout of the paper's Figure 2."""
    return _group(example, {LOOKS[model].name: (model, method) for model in example.maps})


def by_method(example: Example, model: str) -> Figure:
    """The layout of its Figures 3 to 8."""
    return _group(example, {METHODS[method]: (model, method) for method in example.maps[model]})


def choice_note(*examples: Example) -> str:
    if all(example.right for example in examples):
        return "Shown on training images where the models get these concepts right."
    return "Not every concept here is in view and predicted rightly: no such image was found."


def scores(table: pd.DataFrame) -> Figure:
    """Each method's two scores at the usual radius, as means over the attributes."""
    means = _per_seed(table)
    methods, models = list(means["method"].unique()), list(means.groupby("model", sort=False))
    figure, axes = canvas(7.6, 1.4 + 0.45 * len(methods), 1, 2, sharey=True)
    labels = {"share": "Attribution inside the region (%)", "pointing": "Highest pixel inside (%)"}
    for ax, (column, label) in zip(axes, labels.items(), strict=True):
        values = {
            str(model): [100 * runs.loc[runs["method"] == method, column] for method in methods]
            for model, runs in models
        }
        interval_rows(ax, values, [METHODS[method] for method in methods])
        ax.axvline(100 * means["uniform"].mean(), color=MUTED, ls=":", label="A uniform map")
        ax.set(xlabel=label, xlim=(0, min(100, ax.get_xlim()[1])))
    return with_legend(figure)


def reading(table: pd.DataFrame) -> str:
    """The range of the trained models' shares, beside the two baselines."""
    means = _per_seed(table)
    shares = means.groupby(["model", "method"], sort=False)["share"].mean()
    trained = shares.drop("untrained")
    ahead = trained.sub(shares["untrained"], level="method") > 0
    return (
        f"The trained models put {span(trained)} of their attribution inside the region, and a "
        f"uniform map puts {means['uniform'].mean():.0%}. They are ahead of the untrained network "
        f"in {ahead.sum()} of {len(ahead)} pairs of a model and a method."
    )


def radius_table(table: pd.DataFrame) -> pd.DataFrame:
    """The share inside, as a mean over methods, for smaller and larger discs."""
    means = table[table["method"] != MASKING].groupby(["radius", "model", "seed"], sort=False)
    seeds = means[["share", "uniform"]].mean().reset_index()
    return pd.DataFrame(
        {"Radius": f"× {radius:g}", "Uniform map": f"{100 * rows['uniform'].mean():.1f}"}
        | {LOOKS[str(m)].name: estimate(r["share"]) for m, r in rows.groupby("model", sort=False)}
        for radius, rows in seeds.groupby("radius")
    )


def masking_table(table: pd.DataFrame) -> pd.DataFrame:
    """For each attribute and trained model, the change from filling its region and another."""
    masking = _masking(table)
    rows = []
    for attribute, runs in masking.groupby("attribute", sort=False):
        row = {"Concept": attribute, "Area": _pair(runs, "uniform", "other_area", ".0%")}
        for model, own in runs.groupby("model", sort=False):
            row[LOOKS[str(model)].name] = _pair(own, "own_change", "other_change", ".2f")
        rows.append(row)
    return pd.DataFrame(rows)


def masking_reading(table: pd.DataFrame) -> str:
    means = _masking(table).groupby("attribute", sort=False)[["own_change", "other_change"]].mean()
    local = means["own_change"] > means["other_change"]
    groups = {"Its own matters more for": local, "The other matters as much or more for": ~local}
    return (
        f"Over the trained models, hiding a concept's own region moves it by "
        f"{means['own_change'].mean():.2f}, and hiding another by "
        f"{means['other_change'].mean():.2f}."
    ) + "".join(
        f" {opening} {', '.join(f'*{plain(concept)}*' for concept in means.index[chosen])}."
        for opening, chosen in groups.items()
        if chosen.any()
    )


def _masking(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["method"] == MASKING) & (table["model"] != "untrained")]


def _pair(runs: pd.DataFrame, own: str, other: str, form: str) -> str:
    return f"{runs[own].mean():{form}} / {runs[other].mean():{form}}"


def _per_seed(table: pd.DataFrame) -> pd.DataFrame:
    usual = table[(table["radius"] == 1) & (table["method"] != MASKING)]
    seeds = usual.groupby(["model", "method", "seed"], sort=False)
    return seeds[["share", "pointing", "uniform"]].mean().reset_index()


def _group(example: Example, choices: Mapping[str, tuple[str, str]]) -> Figure:
    rows = []
    for label, (model, method) in choices.items():
        maps, logits = example.maps[model][method], example.logits[model]
        rows.append(
            (label, example, [*maps, *(combine(maps, logits, h) for h in ("mean", "softmax"))])
        )
    members = [member.rpartition(": ")[2] for member in example.names]
    return _grid(rows, [*members, "Mean", "Softmax-weighted"])


def _grid(rows: Sequence[tuple[str, Example, list[Tensor]]], titles: Sequence[str]) -> Figure:
    side = min(1.4, 7.3 / (len(titles) + 1))
    size = side * (len(titles) + 1) + 0.3, side * len(rows) + 0.3
    figure, axes = canvas(*size, len(rows), len(titles) + 1, squeeze=False)
    font: dict[str, Any] = {"fontsize": 8.5 if side > 0.9 else 7}
    for line, (label, example, maps) in zip(axes, rows, strict=True):
        draw(line[0], example.image)
        line[0].set_ylabel(
            textwrap.fill(label.replace("_", " "), round(15 * side), max_lines=3), **font
        )
        for ax, values in zip(line[1:], maps, strict=True):
            ax.imshow(values, cmap="magma", vmin=0, vmax=float(values.quantile(0.995)) or 1)
            ax.set(xticks=[], yticks=[])
        if (regions := example.regions) is not None:
            for number, ax in enumerate(line[1:]):  # a member's own, or else the whole group's
                _outline(ax, regions[number] if number < len(regions) else regions.any(dim=0))
    for ax, title in zip(axes[0], ["Image", *titles], strict=True):
        ax.set_title(textwrap.fill(title, round(15 * side)), **font)
    return figure


def _outline(ax: Axes, region: Tensor) -> None:
    if region.any() and not region.all():
        ax.contour(region.float(), [0.5], colors=OUTLINE, linewidths=0.6)
