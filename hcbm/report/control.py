"""What the tests of regimes, interventions and leakage show."""

import json
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hcbm.analysis.intervals import t_interval
from hcbm.report.findings import completed, estimate, upper_first
from hcbm.report.plots import interval_rows
from hcbm.report.style import HYBRIDS, LOOKS, by_data, canvas, name, short, with_legend
from hcbm.studies.regimes import ALL_CONCEPTS

ORDERS = {
    "random": "Random",
    "uncertain": "Least certain first",
    "validation": "Chosen on validation",
}


def error_axis(table: pd.DataFrame) -> tuple[str, float]:
    """The label and the scale of a table's errors."""
    regression = "rmse" in table and table["rmse"].notna().any()
    return ("Test RMSE", 1) if regression else ("Test error (%)", 100)


def errors_by_concept(table: pd.DataFrame) -> Figure:
    """The paper's Table 1 as a picture: a row for each choice of concepts."""
    (label, scale), concepts = error_axis(table), list(table["concept"].unique())
    figure, ax = canvas(7.6, 1.2 + 0.42 * len(concepts))
    errors = {
        str(model): [scale * runs.loc[runs["concept"] == concept, "error"] for concept in concepts]
        for model, runs in completed(table).groupby("model", sort=False)
    }
    interval_rows(ax, errors, [_concept_title(concept) for concept in concepts])
    ax.set(xlabel=label)
    return with_legend(figure)


def one_concept_table(table: pd.DataFrame) -> pd.DataFrame:
    scale = error_axis(table)[1]
    return pd.DataFrame(
        {"Concept": _concept_title(str(concept))}
        | {
            LOOKS[str(model)].name: estimate(runs["error"], 3 if scale == 1 else 1, scale)
            for model, runs in rows.groupby("model", sort=False)
        }
        for concept, rows in table.groupby("concept", sort=False)
    )


def against_oracle(table: pd.DataFrame) -> list[str]:
    """For each regime, with how many single concepts it beats the oracle, paired by seed."""
    single = completed(table[table["concept"] != ALL_CONCEPTS])
    errors = single.pivot_table("error", ["concept", "seed"], "model", sort=False)
    scale, sentences = error_axis(table)[1], []
    for model in errors.columns.drop("oracle"):
        gains = (errors["oracle"] - errors[model]).dropna().groupby("concept")
        intervals = [t_interval(gain) for _, gain in gains]
        ahead, clear = sum(i.mean > 0 for i in intervals), sum(i.low > 0 for i in intervals)
        beyond = f" ({clear} beyond seed noise)" if single["seed"].nunique() > 1 else ""
        gain = scale * float(np.mean([i.mean for i in intervals]))
        amount = f"{abs(gain):.3f}" if scale == 1 else f"{abs(gain):.1f} points"
        sentences.append(
            f"{upper_first(name(model))} beats the oracle with {ahead} of {len(intervals)} single "
            f"concepts{beyond}. Its mean error is {amount} {'lower' if gain > 0 else 'higher'}."
        )
    return sentences


def errors_by_weight(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """For each titled table of one concept: the joint CBM's two errors against λ."""
    figure, axes = canvas(7.6, 4.8, 2, len(tables), squeeze=False, sharex=True)
    for (top, bottom), (title, table) in zip(axes.T, tables.items(), strict=True):
        label, scale = error_axis(table)
        numeric = scale == 1
        wrong = table["concept_rmse"] if numeric else 1 - table["concept_accuracy"]
        table = completed(table.assign(wrong=wrong))
        for ax, column, rival in ((top, "error", "oracle"), (bottom, "wrong", "independent")):
            _joint_by_weight(ax, table, column, scale)
            level = scale * table.loc[table["model"] == rival, column].mean()
            ax.axhline(level, color=LOOKS[rival].colour, ls="--", label=LOOKS[rival].name)
        top.set(title=title, ylabel=label)
        bottom.set(xlabel="λ, the weight of the concept loss", xscale="log")
        bottom.set(ylabel="Concept RMSE (SDs)" if numeric else "Concept error (%)")
        bottom.xaxis.set_major_formatter("{x:g}")
    return with_legend(figure)


def agreement_table(table: pd.DataFrame) -> pd.DataFrame:
    """R² between models' attributions, with a pair of columns for each data set."""
    rows: dict[str, dict[str, str]] = {}
    for (data, *pair), runs in table.groupby(["data", "first", "second"], sort=False):
        title = " and ".join(map(str, pair)).capitalize()
        cell = f"{estimate(runs['r2'], 2, 1)} (SD {runs['r2_sd'].mean():.2f})"
        rows.setdefault(title, {"Models": title})[short(str(data))] = cell
    return pd.DataFrame(list(rows.values()))


def agreement_reading(table: pd.DataFrame) -> list[str]:
    sentences = []
    for title, rows in by_data(table).items():
        r2 = rows.groupby(rows["first"] + " and " + rows["second"])["r2"].mean()
        sentences.append(f"{title}: {r2.idxmax()} agree most, and {r2.idxmin()} least.")
    return sentences


def intervention_curves(table: pd.DataFrame, unit: str = "Concepts") -> Figure:
    """A panel for each order, and a line for each model that has concepts."""
    orders = [order for order in ORDERS if order in table and table[order].notna().any()]
    label, scale = error_axis(table)
    figure, axes = canvas(7.6, 3.8, 1, len(orders), squeeze=False, sharey=True)
    for ax, order in zip(axes[0], orders, strict=True):
        for model, runs in table.dropna(subset=order).groupby("model", sort=False):
            title, colour, marker = LOOKS[str(model)]
            errors = scale * np.mean([json.loads(curve) for curve in runs[order]], axis=0)
            every, line = 1 + len(errors) // 11, "--" if str(model).startswith(HYBRIDS) else "-"
            ax.plot(errors, line, color=colour, marker=marker, ms=4, markevery=every, label=title)
        ax.set(title=ORDERS[order], xlabel=f"{unit} corrected")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes[0, 0].set(ylabel=label, ylim=(0, None))
    return with_legend(figure)


def with_corrected(table: pd.DataFrame) -> pd.DataFrame:
    """Add each run's error with every concept corrected."""
    curves = table.get("random", pd.Series(np.nan, table.index))
    return table.assign(
        corrected=[json.loads(c)[-1] if isinstance(c, str) else np.nan for c in curves]
    )


def response(table: pd.DataFrame) -> list[str]:
    """Which CBM gains most from corrections, and how the hybrids compare."""
    means = with_corrected(table).groupby("model")[["error", "corrected"]].mean().dropna()
    hybrid, sentences = means.index.isin(HYBRIDS), []
    for kind, rows in (("pure bottlenecks", means[~hybrid]), ("hybrids", means[hybrid])):
        if len(rows):
            best, worst = (
                rows[rows["corrected"] == rows["corrected"].agg(e)] for e in ("min", "max")
            )
            sentences.append(
                f"Of the {kind}, the error ends lowest for {_movement(best)}. "
                f"It ends highest for {_movement(worst)}."
            )
    return sentences


def above_ceiling(table: pd.DataFrame) -> str:
    """Which CBMs score more than their concepts could give."""
    ceiling, pure = table["ceiling"].iloc[0], ~table["model"].isin(["standard", *HYBRIDS])
    scores = {
        name(str(model)): t_interval(runs["accuracy"])
        for model, runs in completed(table[pure]).groupby("model", sort=False)
    }
    groups = {
        "Clearly above it": (above := [m for m, i in scores.items() if i.low > ceiling]),
        "Clearly below it": (below := [m for m, i in scores.items() if i.high < ceiling]),
        "Within seed noise of it": [m for m in scores if m not in above + below],
    }
    return f"The ceiling is {ceiling:.2%}. " + " ".join(
        f"{title}: {', '.join(f'{m} ({scores[m].mean:.1%})' for m in models)}."
        for title, models in groups.items()
        if models
    )


def _movement(tied: pd.DataFrame) -> str:
    who = " and ".join(name(str(model)) for model in tied.index)
    start = " and ".join(dict.fromkeys(f"{error:.1%}" for error in tied["error"]))
    return f"{who}, going from {start} to {tied['corrected'].iloc[0]:.1%}"


def _joint_by_weight(ax: Axes, table: pd.DataFrame, column: str, scale: float) -> None:
    (title, colour, marker), runs = LOOKS["joint"], table[table["model"] == "joint"]
    weights = sorted(runs["weight"].unique())
    values = [scale * runs.loc[runs["weight"] == weight, column] for weight in weights]
    mean, low, high = np.array([t_interval(each) for each in values]).T
    ax.errorbar(weights, mean, (high - low) / 2, color=colour, marker=marker, label=title)


def _concept_title(concept: str) -> str:
    return "All concepts" if concept == ALL_CONCEPTS else concept
