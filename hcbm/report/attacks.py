"""What attacks show. A table's row sums up one attack on one trained model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hcbm.analysis.intervals import Interval, share_interval, t_interval
from hcbm.report.findings import span
from hcbm.report.plots import ACCURACY_LABEL, scores_by_run
from hcbm.report.style import ACCENT, LOOKS, MUTED, Look, canvas, name, short, with_legend

METHODS = {
    "masked": Look("Algorithm 1", "#333333", "o"),
    "pgd": Look("PGD", MUTED, "s"),
    "planned": Look("Planned", ACCENT, "D"),
}
OUTCOMES = {
    "success": ("Success", ACCENT),
    "concept_changed": ("A concept changed", "#555555"),
    "all_beta_mask": ("All-β mask", MUTED),
    "out_of_steps": ("Out of steps", "#D0D0D0"),
}
EPSILON_LABEL, LIMIT_LABEL = "ε, the largest change to a pixel (of 255)", "Exact upper limit"


def with_birds(shapes: pd.DataFrame, birds: pd.DataFrame) -> pd.DataFrame:
    """One table, in which CUB at each resolution counts as a data set."""
    return pd.concat([shapes, birds.assign(data=birds["pixels"].map("CUB, {} pixels".format))])


def bird_counts(birds: pd.DataFrame) -> str:
    counts = birds.groupby("pixels")["attacked"].max()
    return " and ".join(f"{count} images at {pixels} pixels" for pixels, count in counts.items())


def rate(rows: pd.DataFrame, column: str = "success") -> Interval:
    """The mean over models. Its interval spans Student's t over them, and the pooled binomial."""
    pooled = share_interval(int(rows[column].sum()), int(rows["attacked"].sum()))
    if len(rows) == 1:
        return pooled
    mean, low, high = t_interval(rows[column] / rows["attacked"])
    return Interval(mean, max(min(low, pooled.low), 0), min(max(high, pooled.high), 1))


def with_interval(rows: pd.DataFrame, column: str = "success") -> str:
    mean, low, high = (100 * value for value in rate(rows, column))
    return f"{mean:.1f} ({low:.0f} to {high:.0f})"


def success_table(
    table: pd.DataFrame, published: Mapping[tuple[str, str], float] | None = None
) -> pd.DataFrame:
    """A row for each data set and method. ``published`` gives percentages for some of them."""
    lines = []
    for (data, method), rows in table.groupby(["data", "method"], sort=False):
        key, change = (short(str(data)), str(method)), rows["change"].mean()
        line = {"Data": key[0]} if table["data"].nunique() > 1 else {}
        line |= {"Attack": METHODS[key[1]].name, "Success (%)": with_interval(rows)}
        if published is not None:
            line["The paper"] = f"{published.get(key, '–')}"
        line["After rounding (%)"] = f"{100 * rate(rows, 'after_rounding').mean:.1f}"
        line["Change (levels)"] = (
            "–" if np.isnan(change) else f"{change:.{2 if change < 1 else 0}f}"
        )
        lines.append(line | {"Passes": f"{rows['passes'].mean():.0f}"})
    return pd.DataFrame(lines)


def outcomes(table: pd.DataFrame) -> Figure:
    """How Algorithm 1 and PGD ended, pooled over models."""
    counts = table.groupby(["data", "method"], sort=False)[[*OUTCOMES, "attacked"]].sum()
    several = table["data"].nunique() > 1
    labels = [f"{short(d)}: " * several + METHODS[method].name for d, method in counts.index]
    figure, ax = canvas(7.6, 1.2 + 0.35 * len(counts))
    left = np.zeros(len(counts))
    for outcome, (label, colour) in OUTCOMES.items():
        shares = 100 * (counts[outcome] / counts["attacked"]).to_numpy()
        ax.barh(labels, shares, 0.6, left, color=colour, label=label)
        left += shares
    ax.set(xlabel="Correctly classified test images (%)", xlim=(0, 100))
    ax.invert_yaxis()
    ax.grid(False)
    return with_legend(figure)


def search_figure(trials: pd.DataFrame) -> Figure:
    """For each data set, the grid over α and γ beside the line search over β."""
    figure, axes = canvas(7.6, 4.8, trials["data"].nunique(), 2, squeeze=False, sharey="row")
    trials = trials.assign(rate=100 * trials["success"] / trials["attacked"])
    for (grid, line), (data, rows) in zip(axes, trials.groupby("data", sort=False), strict=True):
        points = rows[rows["stage"] == "grid"].sort_values("alpha").groupby("gamma")
        for (gamma, runs), style in zip(points, ("o-", "s--", "^:"), strict=True):
            steps = [f"{alpha:g}" for alpha in runs["alpha"]]
            grid.plot(steps, runs["rate"], style, color="#333333", mfc="w", label=f"γ = {gamma:g}")
        along = rows[rows["stage"] == "line"]
        line.plot(along["beta"], along["rate"], "o-", color="#333333")
        grid.set(title=f"{short(str(data))}: the grid", xlabel="α", ylabel="Success (%)")
        line.set(title="At the grid's best point", xlabel="β", ylim=(0, 1.15 * rows["rate"].max()))
    return with_legend(figure)


def success_by_epsilon(table: pd.DataFrame) -> Figure:
    """Separate attacks at each ε, as means over models."""
    figure, ax = _epsilon_axes(table)
    for method, runs in table.groupby("method", sort=False):
        label, colour, marker = METHODS[str(method)]
        levels, groups = zip(*runs.groupby((255 * runs["epsilon"]).round()), strict=True)
        mean, low, high = 100 * np.array([rate(rows, "after_rounding") for rows in groups]).T
        ax.plot(levels, mean, color=colour, marker=marker, label=label)
        ax.fill_between(levels, low, high, color=colour, alpha=0.12, lw=0)
        if method != "planned":
            raw = [100 * rate(rows).mean for rows in groups]
            ax.plot(levels, raw, "--", color=colour, label=f"{label}, before rounding")
    return with_legend(figure)


def success_by_change(attacks: Mapping[str, pd.DataFrame], limit: pd.DataFrame) -> Figure:
    """From each method's table of images, the share fooled by a change of at most ε."""
    figure, ax = _epsilon_axes(limit)
    levels = np.arange(1, max(2, round(255 * limit["epsilon"].max())) + 1)
    for method, images in attacks.items():
        change = (255 * images.loc[images["fools_as_png"], "change"]).round().to_numpy()
        shares = 100 * (change <= levels[:, None]).sum(axis=1) / len(images)
        ax.step(
            levels, shares, where="post", color=METHODS[method].colour, label=METHODS[method].name
        )
    return with_legend(figure)


def upper_limit(rows: pd.DataFrame) -> float:
    """The mean share of images that are not proved safe."""
    rows = rows.dropna(subset="safe")
    return float((1 - rows["safe"] / rows["attacked"]).mean())


def within(table: pd.DataFrame, levels: int) -> str:
    """What the attacks achieve with a small change."""
    small = table[(255 * table["epsilon"]).round() == levels].groupby("method")
    shares = {method: f"{rate(rows, 'after_rounding').mean:.0%}" for method, rows in small}
    return (
        f"Within {levels} levels, a change that is hard to see, it fools {shares['planned']} of "
        f"the images, and Algorithm 1 fools {shares['masked']}."
    )


def accuracy_and_success(table: pd.DataFrame) -> Figure:
    shares = table.assign(share=table["after_rounding"] / table["attacked"])
    runs = shares.pivot_table("share", ["model", "seed", "accuracy"], "method", sort=False)
    panels = {method: f"{METHODS[method].name}: success (%)" for method in runs.columns}
    return scores_by_run(runs.reset_index(), {"accuracy": ACCURACY_LABEL} | panels)


def exposure_table(table: pd.DataFrame) -> pd.DataFrame:
    """For each model: the attacks' success, beside what is proved and what is not known."""
    lines = []
    for model, runs in table.groupby("model", sort=False):
        line = {"Model": LOOKS[str(model)].name, "Accuracy": f"{100 * runs['accuracy'].mean():.1f}"}
        for method, rows in runs.groupby("method", sort=False):
            line[METHODS[str(method)].name] = with_interval(rows, "after_rounding")
        solved = runs.reindex(columns=["safe", "unknown", "attacked"]).dropna()
        for title, column in (("Proved safe", "safe"), ("Unknown", "unknown")):
            line[title] = f"{100 * rate(solved, column).mean:.1f}" if len(solved) else "–"
        lines.append(line)
    return pd.DataFrame(lines)


def zero_gradients(table: pd.DataFrame) -> str:
    """Where an attack had nothing to follow, so that its failure is no evidence."""
    sentences = []
    for method, rows in table.groupby("method", sort=False):
        counts = rows.groupby("model", sort=False)[["zero_gradient", "attacked"]].sum()
        shares = counts["zero_gradient"] / counts["attacked"]
        cases = []
        if always := [name(str(model)) for model in shares.index[shares == 1]]:
            cases.append(f"every image of {' and '.join(always)}")
        if len(some := shares[shares.between(0, 1, inclusive="neither")]):
            whose = name(str(some.index[0])) if len(some) == 1 else f"{len(some)} other models"
            cases.append(f"{span(some, 1)} of the images of {whose}")
        if cases:
            attack = "The planned attack" if method == "planned" else METHODS[str(method)].name
            sentences.append(f"{attack} met a zero gradient on {', and on '.join(cases)}.")
    if not sentences:
        return "No attack met a zero gradient."
    return " ".join([*sentences, "Failure there is no sign of safety."])


def _epsilon_axes(table: pd.DataFrame) -> tuple[Figure, Any]:
    figure, ax = canvas(7.6, 3.5)
    ax.axhline(100 * upper_limit(table), color=MUTED, ls=":", lw=2, label=LIMIT_LABEL)
    ax.set_xscale("log", base=2)
    largest = max(2, round(255 * table["epsilon"].max()))
    ax.set_xticks([2**n for n in range(8) if 1.3 * 2**n < largest] + [largest])
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlim=(0.9, 1.1 * largest), xlabel=EPSILON_LABEL, ylabel="Success (%)", ylim=(-3, 103))
    return figure, ax
