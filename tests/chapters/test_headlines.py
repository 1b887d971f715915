"""The findings in the README and on the front page are typed, so hold them to the tables."""

import re
from pathlib import Path

import pandas as pd
import pytest

import hcbm
from hcbm.report.findings import CANDIDATES, CUB_CANDIDATES, by_seed, retuned, span

ROOT = Path(__file__).parents[2]


def mean(table, column="accuracy", scale=100, **where):
    return by_seed(hcbm.recorded(table).rows, column, scale, **where).mean()


def lead(tables):
    runs, _ = retuned(tables)
    hybrids = by_seed(runs, model=["cbm_res", "cbm_skip", "scm"])
    return (hybrids - by_seed(runs, model="standard")).mean()


def on_parts(own):
    rows = hcbm.recorded("saliency_parts_cub").rows
    return rows.loc[(rows["attribute"] == rows["part"]) == own, "share"].mean()


def fooled(level):
    rows = hcbm.recorded("attack_ceiling").rows
    rows = rows[(rows["method"] == "planned") & ((255 * rows["epsilon"]).round() == level)]
    return rows["success"].sum() / rows["attacked"].sum()


@pytest.mark.parametrize("page", ["README.md", "book/index.md"])
def test_the_findings_are_those_of_the_recorded_tables(page):
    few = {"size": 50, "model": "cbm_res", "seed": [*range(5)]}
    leaky = hcbm.concept_shapes(21, 5, per_class=5)
    birds = hcbm.recorded("attack_cub").rows.query("method == 'planned'")
    tables = (hcbm.recorded(f"shortlist{name}").rows for name in ("", "_wbcatt", "_cub"))
    means = pd.concat(tables).groupby(["model", "case"])[["accuracy", "certified"]].mean()
    cost = (means.loc["free"] - means.loc["list 0.01"])["accuracy"]
    certified = means.loc["list 0.01", "certified"].sort_values()
    phrases = [
        f"by {lead(CANDIDATES):.1f} points",
        f"by {lead(CUB_CANDIDATES):.1f} on the birds",
        f"hybrids scores {by_seed(retuned(CANDIDATES)[0], **few).mean():.1f}%",
        f"that to {mean('efficient_training', **few):.1f}%",
        f"images to {mean('efficient', **few):.1f}%",
        f"network reaches {mean('efficient_training', size=250):.1f}%",
        f"allow {hcbm.bayes_ceiling(leaky):.0%}",
        f"model scores {mean('reliance', model='joint', data=leaky.name):.0f}%",
        f"gets {on_parts(True):.1%} of its own",
        f"and {on_parts(False):.1%} of the other",
        f"fools {fooled(64):.0%} of the images if a pixel may move by 64",
        f"and {fooled(8):.0%} if by 8",
        f"one level fools {span(birds['after_rounding'] / birds['attacked'])}",
        f"In {len(cost)} experiments, the list lowers mean accuracy by "
        f"at most {100 * cost.max():.1f} points",
        f"In four of them, {span(certified.iloc[2:])} of the explanations",
        f"only {certified.iloc[0]:.0%} and {certified.iloc[1]:.0%}",
    ]
    text = re.sub(r"\s+", " ", (ROOT / page).read_text("utf-8"))
    assert [phrase for phrase in phrases if phrase not in text] == []
