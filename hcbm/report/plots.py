"""Plots of sweeps and searches. Error bars and bands are 95% Student's t intervals over seeds."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from hcbm.analysis.intervals import paired_difference, summarise, t_interval
from hcbm.report.style import LOOKS, MUTED, canvas, shifts, with_legend

X_LABELS = {
    "size": "Training and validation images per class",
    "signal": "s, how closely the concepts follow the class",
}
ACCURACY_LABEL = "Test accuracy (%)"
CEILING_LABEL = "Bayes ceiling of the concepts"


def accuracy_by_size(
    tables: Mapping[str, pd.DataFrame],
    ceiling: float | None = None,
    shared_scale: bool = False,
    by: str = "size",
) -> Figure:
    """A panel for each titled table. ``by="signal"`` puts s in the size's place."""
    figure, axes = canvas(7.6, 3.7, 1, len(tables), squeeze=False, sharey=shared_scale)
    for ax, (title, table) in zip(axes[0], tables.items(), strict=True):
        models = table.assign(size=table[by]).groupby("model", sort=False)
        _lines(ax, {model: summarise(runs, by=["size"]) for model, runs in models})
        ax.set(title=title)
        if ceiling is not None:
            ax.axhline(100 * ceiling, color=MUTED, ls=":", label=CEILING_LABEL)
    for ax in axes[0]:
        bottom, top = ax.get_ylim()
        ax.set_ylim(max(bottom, 0), min(top, 100.5))
    return _labelled(figure, by, ACCURACY_LABEL)


def advantage_by_size(
    tables: Mapping[str, pd.DataFrame], models: Sequence[str], baseline: str, by: str = "size"
) -> Figure:
    """Like ``accuracy_by_size``, but less a baseline's accuracy at the same seed."""
    figure, axes = canvas(7.6, 3.4, 1, len(tables), squeeze=False, sharey=True)
    for ax, (title, table) in zip(axes[0], tables.items(), strict=True):
        ax.axhline(0, color=LOOKS[baseline].colour, lw=1, label=LOOKS[baseline].name)
        table = table.assign(size=table[by])
        _lines(ax, {model: paired_difference(table, model, baseline) for model in models})
        ax.set(title=title)
    return _labelled(figure, by, "Difference in test accuracy (points)")


def efficient_against_usual(
    usual: Mapping[str, pd.DataFrame], efficient: Mapping[str, pd.DataFrame]
) -> Figure:
    """The usual curves, with a star for each efficient model at its one size."""
    figure = accuracy_by_size(usual)
    for ax, table in zip(figure.axes, efficient.values(), strict=True):
        rows = summarise(table, by=["model", "size"]).to_dict("records")
        for row, shift in zip(rows, shifts(len(rows), 16), strict=True):
            (label, colour, _), mean = LOOKS[row["model"]], 100 * row["mean"]
            x, half = row["size"] + shift, 50 * (row["high"] - row["low"])
            ax.errorbar(x, mean, half, color=colour, elinewidth=0.8)
            ax.plot(x, mean, "*", color=colour, ms=11, label=f"{label}, efficient")
            ax.axhline(mean, color=colour, ls=":", lw=0.8)
        bottom, top = ax.dataLim.intervaly
        ax.set_ylim(max(bottom - 0.5, 0), min(top + 1, 100.5))
    figure.legends.clear()
    return with_legend(figure)


def accuracy_by_run(table: pd.DataFrame, ceiling: float | None = None, by: str = "model") -> Figure:
    return scores_by_run(table, {"accuracy": ACCURACY_LABEL}, {CEILING_LABEL: ceiling}, by)


def scores_by_run(
    table: pd.DataFrame,
    panels: Mapping[str, str],
    marks: Mapping[str, float | None] | None = None,
    by: str = "model",
) -> Figure:
    """Every run as a dot, beside the mean and interval of its row.

    ``panels`` gives each column's axis label, and shares are shown as percentages where that says
    so. ``marks`` are named values to draw in the first panel.
    """
    groups = list(table.groupby(by, sort=False))
    height = 1.0 + (0.45 if len(groups) < 7 else 0.3) * len(groups)
    figure, axes = canvas(7.6, height, 1, len(panels), squeeze=False, sharey=True)
    for ax, (column, label) in zip(axes[0], panels.items(), strict=True):
        scale = 100 if "%" in label else 1
        for row, (_, runs) in enumerate(groups):
            (_, colour, marker), scores = LOOKS[runs["model"].iloc[0]], runs[column].dropna()
            mean, low, high = t_interval(scale * scores)
            ax.plot(scale * scores, np.full(len(scores), row + 0.25), ".", color=colour, alpha=0.6)
            ax.errorbar(mean, row, xerr=(high - low) / 2, color=colour, marker=marker, capsize=3)
        for mark, value in (marks or {}).items():
            if value is not None and ax is axes[0, 0]:
                ax.axvline(scale * value, color=MUTED, ls=":", label=mark)
        left, right = ax.get_xlim()
        margin = 0.03 * min(right - left, scale)
        ax.set_xlim(max(left, -margin), min(right, 100 + margin) if scale == 100 else right)
        ax.set(xlabel=label, ylim=(len(groups) - 0.4, -0.6))
    labels = [LOOKS[str(label)].name if by == "model" else label for label, _ in groups]
    axes[0, 0].set_yticks(range(len(groups)), labels)
    return with_legend(figure)


def learning_curves(histories: Mapping[str, pd.DataFrame]) -> Figure:
    figure, (loss, accuracy) = canvas(7.6, 3.2, 1, 2)
    for model, history in histories.items():
        label, colour, _ = LOOKS[model]
        loss.plot(history["epoch"], history["train_loss"], color=colour, label=label)
        accuracy.plot(history["epoch"], 100 * history["val_accuracy"], color=colour)
    loss.set(xlabel="Epoch", ylabel="Class loss on training images")
    accuracy.set(xlabel="Epoch", ylabel="Validation accuracy (%)")
    return with_legend(figure)


def mpo_curves(
    panels: Mapping[str, Mapping[str, Sequence[ArrayLike]]], absent: ArrayLike | None, largest: int
) -> Figure:
    """In each titled panel, each model's curves (one a seed) and the 'all absent' baseline."""
    figure, axes = canvas(7.6, 3.6, 1, len(panels), squeeze=False, sharey=True)
    m = np.arange(1, largest + 1)
    for ax, (title, curves) in zip(axes[0], panels.items(), strict=True):
        for model, runs in curves.items():
            label, colour, marker = LOOKS[model]
            shares = 100 * np.stack([np.asarray(run)[:largest] for run in runs])
            mean, low, high = np.array([t_interval(column) for column in shares.T]).T
            ax.plot(
                m, mean, color=colour, marker=marker, ms=4, markevery=1 + largest // 12, label=label
            )
            ax.fill_between(m, low, high, color=colour, alpha=0.15, lw=0)
        if absent is not None:
            ax.plot(m, 100 * np.asarray(absent)[:largest], "--", color=MUTED, label="All absent")
            ax.set(ylim=(-2, 102))
        ax.set(title=title, xlabel="m, the number of wrong concepts")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0, 0].set(ylabel="Test images with at least m wrong (%)")
    return with_legend(figure)


def errors_by_concept(errors: Mapping[str, Sequence[ArrayLike]], names: Sequence[str]) -> Figure:
    """Each model's error rates (one array a seed) for each concept."""
    figure, ax = canvas(7.6, 1.2 + 0.36 * len(names))
    interval_rows(ax, {m: 100 * np.stack(list(runs)).T for m, runs in errors.items()}, names)
    ax.set(xlabel="Test images on which the concept is wrong (%)")
    ax.set_xlim(left=-0.02 * ax.get_xlim()[1])
    return with_legend(figure)


def interval_rows(
    ax: Axes, values: Mapping[str, Iterable[Iterable[float]]], labels: Sequence[str]
) -> None:
    """A bar for each model in each labelled row, from its values there at each seed."""
    for (model, samples), shift in zip(values.items(), shifts(len(values), 0.18), strict=True):
        title, colour, marker = LOOKS[model]
        mean, low, high = np.array([t_interval(sample) for sample in samples]).T
        rows = np.arange(len(labels)) + shift
        ax.errorbar(mean, rows, xerr=(high - low) / 2, fmt=marker, ms=5, color=colour, label=title)
    ax.set_yticks(range(len(labels)), labels)
    ax.set(ylim=(len(labels) - 0.5, -0.5))


def trials_by_setting(trials: pd.DataFrame, settings: Mapping[str, str]) -> Figure:
    """Each trial's loss against each of its settings, which map columns to axis labels."""
    figure, axes = canvas(7.6, 5.4, 2, (len(settings) + 1) // 2, sharey=True, squeeze=False)
    for ax, (column, label) in zip(axes.flat, settings.items(), strict=False):
        levels = sorted(trials[column].dropna().unique())
        models = list(trials.dropna(subset=column).groupby("model", sort=False))
        for (model, rows), shift in zip(models, shifts(len(models), 0.16), strict=True):
            title, colour, marker = LOOKS[str(model)]
            x = np.array([levels.index(value) for value in rows[column]]) + shift
            fills = [colour if status == "complete" else "none" for status in rows["status"]]
            ax.scatter(x, rows["val_loss"], 22, fills, marker=marker, edgecolors=colour)
            ax.plot([], [], marker, color=colour, label=title)
        ax.set_xticks(range(len(levels)), [v if isinstance(v, str) else f"{v:g}" for v in levels])
        ax.set(xlabel=label, yscale="log", xlim=(-0.5, len(levels) - 0.5))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    for ax in axes[:, 0]:
        ax.set(ylabel="Lowest validation loss")
    for ax in axes.flat[len(settings) :]:
        ax.remove()
    return with_legend(figure)


def rates_by_class(rates: ArrayLike, classes: Sequence[str], concepts: Sequence[str]) -> Figure:
    import seaborn as sns  # a second that the other chapters need not wait

    figure, ax = canvas(7.6, 1.6 + 0.26 * len(classes))
    shares = pd.DataFrame(100 * np.asarray(rates), list(classes), list(concepts))
    legend = {"label": "Images with the concept (%)"}
    sns.heatmap(
        shares, vmin=0, vmax=100, cmap="Greys", annot=True, fmt=".0f", cbar_kws=legend, ax=ax
    )
    ax.set_xticks(ax.get_xticks(), concepts, rotation=30, ha="right")
    ax.set(xlabel="Concept", ylabel="Class")
    ax.grid(False)
    return figure


def _labelled(figure: Figure, by: str, y_label: str) -> Figure:
    figure.axes[0].set(ylabel=y_label)
    figure.supxlabel(X_LABELS[by], fontsize="medium")
    return with_legend(figure)


def _lines(ax: Axes, summaries: Mapping[object, pd.DataFrame]) -> None:
    sizes = list(dict.fromkeys(size for summary in summaries.values() for size in summary["size"]))
    numbers = [size for size in sizes if size != "all"] or [1]
    gap = float(np.diff([0, *sorted(numbers)]).min())
    places = {size: max(numbers) + gap if size == "all" else size for size in sizes}
    step = 0.012 if max(numbers) > 1 else 0.003  # curves over s are steep, so a shift would mislead
    spread = step * max(gap, max(places.values()) - min(places.values()))
    for (model, rows), shift in zip(summaries.items(), shifts(len(summaries), spread), strict=True):
        label, colour, marker = LOOKS[str(model)]
        x, half = rows["size"].map(places) + shift, 50 * (rows["high"] - rows["low"])
        ax.errorbar(
            x,
            100 * rows["mean"],
            half,
            color=colour,
            marker=marker,
            ms=4,
            elinewidth=0.8,
            label=label,
        )
    ax.set_xticks(list(places.values()), [str(size) for size in places])
    ax.set(xlim=(min(places.values()) - gap / 2, max(places.values()) + gap / 2))
