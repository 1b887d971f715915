"""The report's figures. None holds an image of the user's."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import confusion_matrix, roc_curve

from hcbm.analysis.intervals import share_interval
from hcbm.analysis.scores import Array, share
from hcbm.report.audit.advice import TITLES, Finding, Tables, choose
from hcbm.report.findings import upper_first
from hcbm.report.style import ACCENT, INK, MUTED, canvas
from hcbm.runs.evaluation import Evaluation

MOST_LABELLED = 15  # classes whose cells hold a number


def scores(tables: Tables) -> Figure:
    """Each model's score and its interval, beside guessing."""
    models, (best, _) = tables.models.index, choose(tables.models)
    figure, ax = canvas(6.4, 1.1 + 0.3 * len(models))
    for row, model in enumerate(models):
        value, low, high, _ = tables.get(model, "score")
        colour = MUTED if tables.models.loc[model, "kind"] == "oracle" else INK
        ax.plot([low, high], [row, row], color=colour)
        ax.plot(value, row, "o", color=colour)
    ax.axvline(tables.get(best, "guess").value, color=ACCENT, ls=":", label="Guessing")
    ax.set_yticks(range(len(models)), models)
    title = f"{upper_first(TITLES[tables.metric])}, with its 95% interval"
    ax.set(xlabel=title, ylim=(len(models) - 0.5, -0.5))
    if tables.metric != "rmse":
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center")
    return figure


def confusion(found: Evaluation) -> Figure:
    """Each true class's images, by the class that they are given."""
    names = [cut(name, 24) for name in found.schema.class_names]
    count = len(names)
    images = confusion_matrix(found.targets, found.answers, labels=range(count))
    shares = 100 * images / images.sum(axis=1, keepdims=True).clip(min=1)
    side = min(7.6, 2.2 + 0.35 * count)
    figure, ax = canvas(side + 0.8, side)
    picture = ax.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(picture, label="Share of the true class (%)", shrink=0.7)
    if count <= 4 * MOST_LABELLED:
        size = 9 if count <= MOST_LABELLED else 5.5
        ax.set_xticks(range(count), names, rotation=40, ha="right", fontsize=size)
        ax.set_yticks(range(count), names, fontsize=size)
    for row, column in np.argwhere(images) if count <= MOST_LABELLED else ():
        colour = "white" if shares[row, column] > 50 else INK
        ax.text(column, row, images[row, column], ha="center", va="center", color=colour, size=9)
    ax.set(xlabel="Predicted class", ylabel="True class")
    ax.grid(False)
    return figure


def class_of_interest(found: Evaluation) -> int:
    """The one that a threshold seeks; or the rarer of two; or the one most often missed."""
    for name in found.runs[0].recipe.sensitivity or ():
        return found.schema.class_names.index(name)
    classes, counts = np.unique(found.targets, return_counts=True)
    recalls = [(found.answers[found.targets == each] == each).mean() for each in classes]
    return int(classes[np.argmin(counts if len(classes) == 2 else recalls)])


def margins(outputs: Array, classes: Array | int) -> Array:
    """How far a class's logit leads all others. It is the answer if that is above zero."""
    own = np.arange(outputs.shape[1]) == np.reshape(classes, (-1, 1))
    return np.where(own, outputs, -np.inf).max(axis=1) - np.where(own, -np.inf, outputs).max(axis=1)


def probabilities(found: Evaluation) -> Array:
    """Images x classes, as ``predict`` gives them."""
    return np.vstack([p.run.calibration.probabilities(p.output.target) for p in found.parts])


def roc(found: Evaluation) -> Figure:
    """One class against the rest. Every fold's threshold is at a margin of zero."""
    sought = class_of_interest(found)
    positive, named = found.targets == sought, found.answers == sought
    figure, ax = _unit_square()
    ax.plot(*roc_curve(positive, margins(found.outputs, sought))[:2], color=INK)
    x, y = (share(named, among, found.groups).interval() for among in (~positive, positive))
    ax.plot([x.low, x.high], [y.mean] * 2, [x.mean] * 2, [y.low, y.high], color=ACCENT)
    ax.plot(x.mean, y.mean, "o", color=ACCENT)
    title = cut(found.schema.class_names[sought], 24)
    ax.set_xlabel(f"False alarms among the {(~positive).sum():,} others")
    ax.set_ylabel(f"Found among {positive.sum():,} {title}")
    return figure


def calibration_groups(found: Evaluation) -> pd.DataFrame:
    """Images grouped by the probability ``said``, with intervals that all hold 95% of the time.

    With two classes, it is the probability of one of them; with more, that of the answer.
    """
    if found.schema.regression or any(run.calibration.missing for run in found.runs):
        return pd.DataFrame()
    names = found.schema.class_names
    chances = probabilities(found)
    classes, what = found.answers, "the answer"
    if len(names) == 2:
        classes = np.full(len(chances), class_of_interest(found))
        what = cut(names[classes[0]], 24)
    said, true = chances[np.arange(len(chances)), classes], found.targets == classes
    edges = np.quantile(said, np.linspace(0, 1, 6 if len(said) < 1000 else 11)[1:-1])
    images = pd.DataFrame({"said": said, "true": true, "group": found.groups})
    bins, rows = images.groupby(np.searchsorted(edges, said)), []
    for _, own in bins:
        mean, count = own["said"].mean(), own["group"].nunique()  # a patient's images count as one
        real = share_interval(own["true"].mean() * count, count, 1 - 0.05 / len(bins))
        rows.append((what, mean, *real, len(own), not real.low <= mean <= real.high))
    return pd.DataFrame(rows, columns=["what", "said", *Finding._fields, "misleads"])


def calibration(groups: pd.DataFrame) -> Figure:
    figure, ax = _unit_square()
    colours = [ACCENT if misleads else INK for misleads in groups["misleads"]]
    ax.vlines(groups["said"], groups["low"], groups["high"], colours)
    ax.scatter(groups["said"], groups["value"], color=colours)
    ax.set(xlabel=f"Probability given to {groups['what'][0]}", ylabel="How often it was so")
    return figure


def _unit_square() -> tuple[Figure, Any]:
    figure, ax = canvas(4, 3.8)
    ax.plot([0, 1], [0, 1], ":", color=MUTED)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure, ax


def cut(text: object, width: int) -> str:
    return str(text) if len(str(text)) <= width else f"{str(text)[: width - 1]}…"
