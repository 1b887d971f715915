"""The audit's own figures: which classes are confused, and some of the user's images."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure

from hcbm.data.attributes import in_words
from hcbm.data.dataset import Dataset
from hcbm.report.pictures import draw
from hcbm.report.style import ACCENT, INK, canvas
from hcbm.runs.attacks import framed
from hcbm.runs.explain import explain
from hcbm.store.run import Run
from hcbm.support.seeds import generator

MOST_LABELLED = 15  # classes whose cells hold a number
EXAMPLES, MOST_ATTRIBUTES = 3, 6


def confusion(runs: Sequence[Run], data: Dataset) -> Figure:
    """Each true class's test images, by the class that they are given, as a mean over the runs."""
    count, names = len(data.class_names), [_cut(name, 24) for name in data.class_names]
    pairs = torch.cat([count * data.test.targets + r.predictions.target.argmax(1) for r in runs])
    images = pairs.bincount(minlength=count**2).view(count, count) / len(runs)
    shares = 100 * images / images.sum(dim=1, keepdim=True)
    side = min(7.6, 3 + 0.35 * count)
    figure, ax = canvas(side + 0.8, side)
    picture = ax.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(picture, label="Share of the true class (%)", shrink=0.7)
    if count <= 4 * MOST_LABELLED:
        size = 9 if count <= MOST_LABELLED else 5.5
        ax.set_xticks(range(count), names, rotation=40, ha="right", fontsize=size)
        ax.set_yticks(range(count), names, fontsize=size)
    for row, column in images.nonzero().tolist() if count <= MOST_LABELLED else ():
        colour = "white" if shares[row, column] > 50 else INK
        text = f"{images[row, column]:.1f}".removesuffix(".0")
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    ax.set(xlabel="Predicted class", ylabel="True class")
    ax.grid(False)
    return figure


def examples(run: Run, data: Dataset) -> Figure:
    """A row of right predictions above a row of wrong ones, each with its weightiest attributes."""
    figure, axes = canvas(7.6, 6.4, 4, EXAMPLES, height_ratios=[1, 0.8] * 2)
    for ax in axes.flat:
        ax.axis("off")
    for line, rows in enumerate(_chosen(run, data)):
        for above, below, row in zip(axes[2 * line], axes[2 * line + 1], rows, strict=False):
            image = framed(run.model, data.test, torch.tensor([row]))[0]
            why, target = explain(run, image), data.test.targets[row].item()
            draw(above, image)
            given = f"{why.prediction:.3g}" if data.regression else _cut(why.prediction, 26)
            true = f"{target:.3g}" if data.regression else _cut(data.class_names[int(target)], 26)
            above.set_title(f"Said: {given}\nTrue: {true}", fontsize=8.5, color=(INK, ACCENT)[line])
            labels = data.test.concepts[row : row + 1]
            truth = {
                each.name: each.words(labels)[0]
                for each in run.schema.attributes
                if not labels[0, each.columns].isnan().any()
                and (each.levels or each.kind == "binary")
            }
            weightiest = why.concepts["effect"].abs().nlargest(MOST_ATTRIBUTES).index
            for place, (name, word) in enumerate(why.concepts.loc[weightiest, "shown"].items()):
                wrong = truth.get(str(name), word) != word
                text = f"{'✗ ' * wrong}{_cut(name, 25)}: {_cut(in_words(word), 18)}"
                style = {"fontsize": 7.5, "color": ACCENT if wrong else INK, "in_layout": False}
                below.text(
                    0.5, 1 - place / (MOST_ATTRIBUTES + 1), text, ha="center", va="top", **style
                )
    return figure


def _chosen(run: Run, data: Dataset) -> tuple[list[int], list[int]]:
    """Random test images, of as many classes as can be, the rarest first."""
    output, targets = run.predictions.target, data.test.targets
    if data.regression:
        ranking = (output - targets).abs().argsort().tolist()
        return ranking[:EXAMPLES], ranking[-EXAMPLES:]
    order = torch.randperm(len(targets), generator=generator(0, "examples"))
    right = (output.argmax(dim=1) == targets)[order]

    def spread(rows: torch.Tensor) -> list[int]:
        classes, sizes = targets[rows].tolist(), targets.bincount().tolist()
        turns = [(classes[:place].count(c), sizes[c]) for place, c in enumerate(classes)]
        return [row for _, row in sorted(zip(turns, rows.tolist(), strict=True))[:EXAMPLES]]

    return spread(order[right][:5000]), spread(order[~right][:5000])


def _cut(text: object, width: int) -> str:
    return str(text) if len(str(text)) <= width else f"{str(text)[: width - 1]}…"
