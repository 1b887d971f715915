"""Sentences and tables worked out from results, so that the prose follows a reader's run."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcbm.analysis.intervals import Interval, paired_difference, summarise, t_interval
from hcbm.report.style import LOOKS, name

TUNING_NOTES = {
    "defaults": "Every model has its default settings.",
    "once": "Each model is tuned at one size.",
    "each": "Each model is tuned at each size.",
}


def plus_minus(interval: Iterable[float], digits: int = 1, scale: float = 100) -> str:
    """A mean with the half-width of its interval."""
    mean, low, high = (scale * value for value in interval)
    half = "" if math.isnan(low) else f" ± {(high - low) / 2:.{digits}f}"
    return "–" if math.isnan(mean) else f"{mean:.{digits}f}{half}".replace("-", "−")


def estimate(values: Iterable[float], digits: int = 1, scale: float = 100) -> str:
    """``plus_minus`` for the values that are known."""
    return plus_minus(t_interval(v for v in values if not math.isnan(v)), digits, scale)


def score_table(table: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    """Models by titled columns. A title with a percent sign gets percentages."""
    return pd.DataFrame(
        {"Model": LOOKS[str(model)].name}
        | {
            title: estimate(runs[column]) if "%" in title else estimate(runs[column], 3, 1)
            for column, title in columns.items()
        }
        for model, runs in table.groupby("model", sort=False)
    )


def seeds_note(table: pd.DataFrame) -> str:
    """For a caption: what the means are over, and what they leave out."""
    cells = [name for name in ("classes", "concepts", "signal", "size") if name in table]
    counts = table.groupby(["model", *cells], dropna=False)["seed"].nunique()
    count = " to ".join(map(str, dict.fromkeys([counts.min(), counts.max()])))
    note = "One seed." if count == "1" else f"Means of {count} seeds, with 95% intervals."
    lost = len(table) - len(completed(table)) if "status" in table else 0
    return note + (f" Runs left out because they diverged: {lost}." if lost else "")


def span(shares: ArrayLike, digits: int = 0) -> str:
    """The lowest and the highest of some shares, or one if they read the same."""
    ends = (f"{end(np.asarray(shares)):.{digits}%}" for end in (np.min, np.max))
    return " to ".join(dict.fromkeys(ends))


def upper_first(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


def accuracy_table(table: pd.DataFrame, metric: str = "accuracy") -> pd.DataFrame:
    """Models by sizes. A cell says how many of its runs diverged, if any did."""
    rows: dict[str, dict[str, str]] = {}
    for row in summarise(table, metric, by=["model", "size"]).to_dict("records"):
        cell = plus_minus(row[end] for end in Interval._fields)
        note = f" ({row['diverged']} diverged)" if row["diverged"] else ""
        column = "All images" if row["size"] == "all" else f"Size {row['size']}"
        rows.setdefault(row["model"], {"Model": LOOKS[row["model"]].name})[column] = cell + note
    return pd.DataFrame(list(rows.values())).fillna("")


def accuracy_grid(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Models by the values of a column, for one size."""
    cells = table.groupby(["model", column], sort=False)["accuracy"].agg(estimate)
    grid = cells.unstack().loc[table["model"].unique(), table[column].unique()]
    return grid.rename(index=lambda model: LOOKS[model].name).reset_index(names="Model")


def comparison(
    table: pd.DataFrame, first: str, second: str, names: tuple[str, str] | None = None
) -> str:
    """What runs at one size, paired by seed, say of two models."""
    [row] = paired_difference(table, first, second).to_dict("records")
    a, b = names or (name(first), name(second))
    a = upper_first(a)
    if row["runs"] == 0:
        return f"{a} cannot be compared with {b}: a run diverged at every seed."
    sign = 100 if row["mean"] >= 0 else -100
    low, high = sorted((sign * row["low"], sign * row["high"]))
    side, other = ("above", "below") if sign > 0 else ("below", "above")
    gap = f"{a} scores {sign * row['mean']:.1f} points {side} {b}"
    lost = f" Seeds left out because a run diverged: {row['diverged']}." if row["diverged"] else ""
    if math.isnan(low):
        return f"{gap}, but one seed cannot tell that from chance.{lost}"
    verdict = "**more than seed noise**" if low > 0 else "which is within seed noise"
    start = f"{abs(low):.{2 if abs(low) < 0.1 else 1}f}"
    interval = f"{start} {other} to {high:.1f} {side}" if low < 0 else f"{start} to {high:.1f}"
    return f"{gap} (95% interval {interval}), {verdict}.{lost}"


def tally(table: pd.DataFrame, models: Sequence[str], baseline: str) -> str:
    """How many of the comparisons with a baseline, over all sizes, are clear either way."""
    sets = [rows for _, rows in table.groupby("classes")] if "classes" in table else [table]
    differences = pd.concat(paired_difference(t, model, baseline) for t in sets for model in models)
    if differences["low"].isna().all():
        return f"One seed gives no intervals, so no comparison with {name(baseline)} is settled."
    ahead, behind = (differences["low"] > 0).sum(), (differences["high"] < 0).sum()
    return (
        f"Against {name(baseline)}, the hybrids have the higher mean in "
        f"{(differences['mean'] > 0).sum()} of {len(differences)} comparisons. The 95% interval "
        f"puts them ahead in {ahead} and behind in {behind}, and includes zero in "
        f"{len(differences) - ahead - behind}."
    )


def mean_leads(table: pd.DataFrame, models: Sequence[str], baseline: str) -> str:
    """Each model's lead over a baseline, which a tally of them all would hide."""
    leads = {m: 100 * paired_difference(table, m, baseline)["mean"].mean() for m in models}
    parts = (f"{lead:.1f}".replace("-", "−") + f" for {name(m)}" for m, lead in leads.items())
    return f"Over all the sizes, the lead on {name(baseline)} in points is {', '.join(parts)}."


def concept_quality(curves: Mapping[str, Sequence[ArrayLike]], all_absent: ArrayLike) -> str:
    """What MPO curves say. A curve's sum is the mean number of wrong concepts in an image."""
    means = np.array(
        [np.mean([np.asarray(run) for run in runs], axis=0) for runs in curves.values()]
    )
    wrong, guess = means.sum(axis=1), float(np.asarray(all_absent).sum())
    better = int((wrong < guess).sum())
    spelt = {0: "None of them does", 1: "Only one does"} | {len(wrong): "Every one does"}
    who = spelt.get(better, f"Only {better} do")
    return (
        f"The models get {wrong.min():.2f} to {wrong.max():.2f} of an image's {means.shape[1]} "
        f"concepts wrong on average, and *all absent* gets {guess:.2f} wrong. {who} better than "
        f"that guess. Of their explanations, {span(means[:, 0])} have at least one error."
    )


def cost_table(table: pd.DataFrame) -> pd.DataFrame:
    """For each recipe, its accuracy on classes and on concepts, and its training time."""
    rows = [
        {
            "Network": recipe,
            "Class accuracy (%)": estimate(completed(runs)["accuracy"]),
            "Concept accuracy (%)": estimate(completed(runs).get("concept_accuracy", [])),
            "Seconds": f"{runs['seconds'].median():.0f}",
        }
        for recipe, runs in table.groupby("recipe", sort=False)
    ]
    return pd.DataFrame(rows)


def completed(table: pd.DataFrame, model: str | None = None) -> pd.DataFrame:
    """The runs, of one model or of all, that did not diverge."""
    runs = table if model is None else table[table["model"] == model]
    return runs[runs["status"] == "complete"]


def variants(tables: Mapping[str, pd.DataFrame], models: Sequence[str]) -> pd.DataFrame:
    """One table from several kinds of run, with recipes named like ``CBM, hard``."""
    parts = [
        table[table["model"] == model].assign(recipe=f"{LOOKS[model].name}, {kind}")
        for model in models
        for kind, table in tables.items()
    ]
    return pd.concat(parts, ignore_index=True)


def changes(table: pd.DataFrame, before: str, after: str) -> list[str]:
    """For each model in a table of ``variants`` at one size, what the second kind changes."""
    return [
        comparison(
            table,
            f"{LOOKS[model].name}, {after}",
            f"{LOOKS[model].name}, {before}",
            (f"the {after} version of {name(model)}", f"the {before} one"),
        )
        for model in table["model"].unique()
    ]


def bullets(*sentences: str) -> str:
    return "\n".join(f"- {sentence}" for sentence in sentences)
