"""Sentences and tables about learning from few images."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from hcbm.analysis.intervals import t_interval
from hcbm.report.claims.efficient import best_network
from hcbm.report.claims.measures import by_seed
from hcbm.report.findings import comparison, estimate
from hcbm.report.recorded import by_classes
from hcbm.report.style import HYBRIDS, LOOKS, name
from hcbm.studies.replication import FEW, MANY

TRAININGS = {"paper": "the paper's network", "efficient": "efficient"}


def baselines_table(tuned: pd.DataFrame, untuned: pd.DataFrame) -> pd.DataFrame:
    """On each set, the standard model with and without tuning, and the hybrids' lead over it."""
    rows = []
    for title, runs in by_classes(tuned[tuned["size"] == FEW]).items():
        hybrids = by_seed(runs, scale=1, model=HYBRIDS)
        for kind, rivals in (("Tuned", runs), ("Defaults", by_classes(untuned)[title])):
            standard = by_seed(rivals, scale=1, model="standard")
            rows.append([title, kind, estimate(standard), estimate(hybrids - standard)])
    columns = ["Set", "Standard model", "Its accuracy (%)", "The hybrids' lead (points)"]
    return pd.DataFrame(rows, columns=columns)


def against_best(ours: pd.DataFrame, paper: pd.DataFrame) -> Iterator[str]:
    """On each set, the efficient CBM-Res on few images against the best network on many."""
    many = by_classes(paper[paper["size"] == MANY])
    for title, few in by_classes(ours[ours["model"] == "cbm_res"]).items():
        best = best_network(many[title])
        rival = f"{name(best)} at size {MANY}, the best of the paper's on validation images"
        names = f"With {title}, the efficient CBM-Res ({few['accuracy'].mean():.1%})", rival
        yield _across_sizes(few, many[title][many[title]["model"] == best], names)


def against_many(runs: pd.DataFrame, title: str) -> str:
    hybrid = runs[runs["model"] == "cbm_res"]
    names = f"{title}: the efficient CBM-Res at size {FEW}", f"the paper's at {MANY}"
    return _across_sizes(
        hybrid[hybrid["training"] == "efficient"], hybrid[hybrid["size"] == MANY], names
    )


def ablation_table(whole: pd.DataFrame, ablated: pd.DataFrame) -> pd.DataFrame:
    full = whole.set_index("seed")["accuracy"]
    rows = [["The whole recipe", estimate(full), ""]]
    for change, runs in ablated.groupby("change", sort=False):
        scores = runs.set_index("seed")["accuracy"]
        rows.append([str(change), estimate(scores), estimate(scores - full)])
    return pd.DataFrame(rows, columns=["Recipe", "Test accuracy (%)", "Change (points)"])


def ablation_reading(whole: pd.DataFrame, ablated: pd.DataFrame) -> str:
    full = whole.set_index("seed")["accuracy"]
    clear = [
        f"“{change}”"
        for change, runs in ablated.groupby("change", sort=False)
        if t_interval((runs.set_index("seed")["accuracy"] - full).dropna()).high < 0
    ]
    return f"The rows that lose more than seed noise: {', '.join(clear) or 'none'}."


def elsewhere_table(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    rows: dict[Any, dict[str, str]] = {}
    for title, table in tables.items():
        for case, runs in table.groupby(["training", "size", "model"], sort=False):
            training, size, model = map(str, case)
            about = {"Model": f"{LOOKS[model].name}, {TRAININGS[training]}", "Size": size}
            rows.setdefault(case, dict(about))[title] = estimate(runs["accuracy"])
    return pd.DataFrame([rows[case] for case in sorted(rows)])


def _across_sizes(first: pd.DataFrame, second: pd.DataFrame, names: tuple[str, str]) -> str:
    """Subsets nest, so runs of different sizes still pair by seed."""
    both = pd.concat([first.assign(recipe="first"), second.assign(recipe="second")])
    return comparison(both.assign(size=0), "first", "second", names)
