"""A sweep's table as a figure and as a table, for the chapters and for a user's own paper."""

import math
import textwrap
from functools import partial, partialmethod
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from hcbm.analysis.summaries import default_metric, summarise
from hcbm.report.style import label, look, save, shifts
from hcbm.support.checks import one_of

SHARES = ("accuracy", "sensitivity", "specificity", "mpo_1")  # these are shown in percent
TITLES = {
    "accuracy": "Test accuracy",
    "balanced_accuracy": "Balanced test accuracy",
    "concept_accuracy": "Concept accuracy",
    "auc": "Test AUC",
    "rmse": "Test RMSE",
    "size": "Images per class",
    "signal": "Signal s",
}


class Table(pd.DataFrame):
    """A DataFrame whose ``to_latex`` escapes names such as ``my_model``, unless told not to."""

    to_latex = partialmethod(pd.DataFrame.to_latex, escape=True)  # type: ignore[assignment]
    _constructor = property(type)  # so a selection of it does too


def plot(
    table: pd.DataFrame,
    metric: str | None = None,
    ax: Axes | None = None,
    *,
    by: str = "size",
    interval: str = "all",
) -> Axes:
    """Draw a line for each model of a sweep, with 95% intervals, and return the axes.

    A model with several data sets, or several recipes at one size, gets a line for each. The
    figure gets a tight layout if it has none, and its ``savefig`` writes no Type 3 fonts.

    Args:
        table: From ``sweep``.
        metric: As for ``summarise``. Accuracies are shown in percent.
        ax: By default, those of a new figure that is 3.25 inches wide.
        by: The column for the horizontal axis, which is logarithmic if sizes differ tenfold.
        interval: As for ``summarise``.
    """
    metric = default_metric(table, metric)
    means, scale = _means(table, metric, by, interval), _scale(metric)
    means = means[means["mean"].notna().groupby(means["line"]).transform("any")]
    ax = ax or pyplot.subplots(figsize=(3.25, 2.8))[1]
    draw(ax, means, by, scale)
    if by == "size" and "rmse" in table:
        ax.set_xlabel("Images")
    ax.set_ylabel(TITLES.get(metric, metric) + (" (%)" if scale == 100 else ""))
    if scale == 100 and means["mean"].between(0, 1).all():  # few seeds give bars that pass the ends
        ax.set_ylim(*np.clip(ax.get_ylim(), -0.5, 100.5), auto=None)
    _legend_below(ax, set(means["line"]))
    figure = ax.figure.figure  # the whole one, if the axes are in a subfigure
    if figure.get_layout_engine() is None and ax.get_subplotspec():
        figure.tight_layout()  # a first pass, which may change the ticks
        figure.set_layout_engine("tight")
    figure.savefig = partial(save, figure)  # type: ignore[method-assign]
    return ax


def tabulate(
    table: pd.DataFrame, metric: str | None = None, *, by: str = "size", interval: str = "all"
) -> pd.DataFrame:
    """Models by sizes, as text such as ``93.1 ± 0.4``, ready for ``to_latex()``.

    The arguments and the rows are ``plot``'s. After the mean comes the longer arm of its 95%
    interval. A cell says how many of its runs diverged, if any did.
    """
    metric = default_metric(table, metric)
    means, scale = _means(table, metric, by, interval), _scale(metric)
    digits = 1 if scale == 100 else 3
    rows: dict[str, dict[object, str]] = {name: {} for name in means["line"]}
    for row in means.to_dict("records"):
        arm = scale * max(row["high"] - row["mean"], row["mean"] - row["low"])
        text = "–" if math.isnan(row["mean"]) else f"{scale * row['mean']:z.{digits}f}"
        text += "" if math.isnan(arm) else f" ± {arm:.{digits}f}"
        text += f" ({row['diverged']} diverged)" if row["diverged"] else ""
        rows[row["line"]][row[by]] = text
    columns = _in_order(means[by]).index.rename(by)
    return Table(list(rows.values()), list(rows), columns).fillna("")


def draw(ax: Axes, means: pd.DataFrame, by: str, scale: float = 100) -> None:
    """Rows of a summary, joined by their ``line``. Text such as "all" comes after the numbers."""
    places = _in_order(means[by])
    logarithmic = by == "size" and places.max() >= 10 * places.min()
    to_data = np.exp if logarithmic else np.asarray
    places = places.map(math.log) if logarithmic else places
    numbers = places.dropna().tolist() or [0]
    gap = (numbers[-1] - numbers[0]) / min(len(numbers) - 1, 5) if len(numbers) > 1 else 1
    places = places.fillna(numbers[-1] + gap * places.isna().cumsum())
    # Curves over other columns can be steep, and then a shift would mislead.
    step = (0.012 if by == "size" else 0.003) * max(gap, places.max() - places.min())
    lines = means.assign(x=means[by].map(places)).groupby(["line", "model"], sort=False)
    for ((line, model), rows), shift in zip(lines, shifts(len(lines), step), strict=True):
        _, colour, marker = look(model if line == label(model) else line)
        rows = rows.sort_values("x")
        arms = scale * rows[["low", "high"]].sub(rows["mean"], axis=0).abs().to_numpy().T
        style: Any = {"color": colour, "marker": marker, "ms": 4, "elinewidth": 0.8, "label": line}
        ax.errorbar(to_data(rows["x"] + shift), scale * rows["mean"], arms, **style)
    ax.set(xscale="log" if logarithmic else "linear", xlabel=TITLES.get(by, by))
    margin = max(gap / 2, step * len(lines) / 2)
    ax.set_xlim(*to_data([places.min() - margin, places.max() + margin]))
    _ticks(ax, dict(zip(to_data(places), map(str, places.index), strict=True)))


def _means(table: pd.DataFrame, metric: str, by: str, interval: str) -> pd.DataFrame:
    """A row a point. Its ``line`` is its model's label, and whatever else tells it apart."""
    table = table.reset_index(drop=True)
    values = table[one_of("by", by, list(table.columns))]
    table[by] = values.map(lambda v: int(v) if str(v).isdigit() else v)  # a CSV file's sizes
    lines = table["model"].map(label)
    for column in (c for c in ("data", "size", "recipe", "setup") if c in table and c != by):
        # A recipe may be tuned from size to size, but a data set stays the same.
        cells = [lines] if (column, by) == ("data", "size") else [lines, table[by]]
        several = table[column].groupby(cells, sort=False).transform("nunique") > 1
        lines = lines.mask(lines.isin(lines[several]), lines + ", " + table[column].map(str))
    return summarise(table.assign(line=lines), metric, ["line", "model", by], interval=interval)


def _scale(metric: str) -> int:
    return 100 if metric.endswith(SHARES) else 1


def _in_order(values: pd.Series) -> "pd.Series[float]":
    """Each value as a number, or else NaN, from low to high."""
    distinct = pd.Series(values.unique(), values.unique())
    return pd.to_numeric(distinct, errors="coerce").astype(float).sort_values(kind="stable")


def _ticks(ax: Axes, labels: dict[float, str]) -> None:
    """A tick at every place, and from the right as many labels as have room."""
    letter = 0.75 * ax.get_xticklabels()[0].get_fontproperties().get_size() * ax.figure.dpi / 72
    shown, edge = {}, math.inf
    for place, text in reversed(labels.items()):
        middle, half = ax.transData.transform((place, 1))[0], letter * len(text) / 2
        if middle + half <= edge:
            shown[place], edge = text, middle - half - letter / 4
    ax.set_xticks(list(shown), list(shown.values()))
    ax.set_xticks(list(labels), [""] * len(labels), minor=True)


def _legend_below(ax: Axes, lines: set[str]) -> None:
    """In as many columns as fit the width of the axes."""
    # Matplotlib would pass over a model whose name begins with an underscore.
    ours = [bars for bars in ax.containers if bars.get_label() in lines]
    handles: list[Any] = list(dict.fromkeys([*ours, *ax.get_legend_handles_labels()[0]]))
    texts = [textwrap.fill(handle.get_label(), 32) for handle in handles]
    ax.legend_ = None
    drop = ax.bbox.y0 - (ax.get_tightbbox() or ax.bbox).y0  # past the ticks and the label
    below = ax.transAxes + ScaledTranslation(0, -drop / ax.figure.dpi, ax.figure.dpi_scale_trans)
    place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    style: Any = {"frameon": False, "fontsize": "small", "columnspacing": 0.8, "handlelength": 1.2}
    style |= {"borderpad": 0, "borderaxespad": 0.4, "labelspacing": 0.3, "handletextpad": 0.4}
    for columns in range(len(texts), 0, -1):
        legend = ax.legend(handles, texts, ncols=columns, **place, **style)
        for text in legend.get_texts():
            text.set_parse_math(False)
        if legend.get_window_extent().width <= ax.bbox.width:
            break
