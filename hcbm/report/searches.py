"""Sentences and tables about a search over the paper's grid."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hcbm.report.style import LOOKS, name
from hcbm.training.recipe import Recipe

SETTINGS = {
    "lr": "Learning rate",
    "dropout": "Dropout",
    "lr_decay": "Learning rate's decay",
    "weighting": "Concept weight, and its decay",
}


def settings_columns(trials: pd.DataFrame) -> pd.DataFrame:
    """Trials with a column for each of ``SETTINGS``, empty where a model has no such setting."""
    table = trials.reindex(
        columns=trials.columns.union(["lr_decay", "concept_weight", "concept_decay"])
    )
    pairs = zip(table["concept_weight"], table["concept_decay"], strict=True)
    labels = [None if np.isnan(weight) else _weighting(weight, decay) for weight, decay in pairs]
    return table.assign(weighting=pd.Series(labels, table.index, dtype=object))


def effort(trials: pd.DataFrame, epochs: int) -> str:
    counts = trials["status"].value_counts()
    return (
        f"Of {len(trials)} trials, {counts.get('pruned', 0)} were pruned and "
        f"{counts.get('diverged', 0)} diverged. Stopping early saved "
        f"{1 - trials['epochs_run'].mean() / epochs:.0%} of the epochs."
    )


def importance(trials: pd.DataFrame) -> pd.DataFrame:
    """For each model and setting, the adjusted share of the log loss's variance it explains."""
    shares = {}
    scored = settings_columns(trials).dropna(subset="val_loss")
    for model, rows in scored.groupby("model", sort=False):
        loss = rows["val_loss"].clip(lower=1e-12).map(np.log)
        shares[model] = {s: _explained(loss, rows[s]) for s in SETTINGS if rows[s].notna().all()}
    return pd.DataFrame(shares).T.reindex(columns=list(SETTINGS))


def importance_table(shares: pd.DataFrame) -> pd.DataFrame:
    cells = shares.map(lambda share: "–" if np.isnan(share) else f"{share:.0%}")
    return cells.rename(index=lambda m: LOOKS[m].name, columns=SETTINGS).reset_index(names="Model")


def leading_settings(shares: pd.DataFrame) -> list[str]:
    return [
        f"For {name(str(model))}, the {SETTINGS[str(row.idxmax())].lower()} explains the most."
        if row.max() > 0
        else f"For {name(str(model))}, no setting stands out in so few trials."
        for model, row in shares.iterrows()
    ]


def winners(best: Mapping[str, Recipe]) -> pd.DataFrame:
    rows = []
    for model, recipe in best.items():
        r = recipe.resolved()
        weighting = "–" if model == "standard" else _weighting(r.concept_weight, r.concept_decay)
        rows.append(
            [LOOKS[model].name, f"{r.lr:g}", f"{r.dropout:g}", f"{r.lr_decay:g}", weighting]
        )
    return pd.DataFrame(rows, columns=["Winner for", *SETTINGS.values()])


def winners_by_classes(best: Mapping[int, Mapping[str, Recipe]]) -> pd.DataFrame:
    tables = {
        classes: winners({model: r for model, r in recipes.items() if model != "oracle"})
        for classes, recipes in best.items()
    }
    return pd.concat(tables, names=["Classes"]).reset_index("Classes")


def _weighting(weight: float, decay: float) -> str:
    return f"{weight:g}, {'none' if decay == 1 else f'{decay:g}'}"


def _explained(values: "pd.Series[float]", levels: "pd.Series[float]") -> float:
    freedom = len(values) - levels.nunique()
    if freedom < 1 or not values.var() > 0:
        return np.nan
    residual = ((values - values.groupby(levels).transform("mean")) ** 2).sum() / freedom
    return max(0.0, 1 - residual / values.var())
