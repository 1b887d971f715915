"""The findings in the README and on the front page are typed, so hold them to the tables."""

import re
from pathlib import Path

import pytest

import hcbm
from hcbm.report.findings import by_seed

ROOT = Path(__file__).parents[2]


def mean(table, column="accuracy", scale=100, **where):
    return by_seed(hcbm.recorded(table).rows, column, scale, **where).mean()


def lead(table, **where):
    hybrids = mean(table, model=["cbm_res", "cbm_skip", "scm"], **where)
    return hybrids - mean(table, model="standard", **where)


def fooled(level):
    rows = hcbm.recorded("attack_ceiling").rows
    rows = rows[(rows["method"] == "planned") & ((255 * rows["epsilon"]).round() == level)]
    return rows["success"].sum() / rows["attacked"].sum()


@pytest.mark.parametrize("page", ["README.md", "book/index.md"])
def test_the_findings_are_those_of_the_recorded_tables(page):
    few = {"classes": 21, "size": 50, "model": "cbm_res", "seed": [*range(5)]}
    leaky = hcbm.concept_shapes(21, 5, per_class=5)
    birds, listed = {"case": "CUB, DINOv2"}, {"model": "list 0.01"}
    cost = mean("shortlist_cub", model="free", **birds) - mean("shortlist_cub", **listed, **birds)
    phrases = [
        f"by {lead('data_efficiency'):.1f} points",
        f"by {lead('cub', bottleneck='soft'):.1f} on CUB",
        f"hybrid scores {mean('data_efficiency', **few):.1f}%",
        f"that to {mean('efficient_ablation', change='Nor the four wide blocks'):.1f}%",
        f"images to {mean('efficient', **few):.1f}%",
        f"network reaches {mean('efficient_training', classes=21, size=250):.1f}%",
        f"allow {hcbm.bayes_ceiling(leaky):.0%}",
        f"model scores {mean('reliance', model='joint', data=leaky.name):.0f}%",
        f"fools {fooled(64):.0%} of the images if a pixel may move by 64",
        f"and {fooled(8):.0%} if by 8",
        f"features, {mean('shortlist_cub', 'certified', **listed, **birds):.0f}% of",
        f"for {cost:.1f} points",
        f"it is {mean('shortlist_cub', 'certified', **listed, case='CUB, ResNet-18'):.0f}%",
    ]
    text = re.sub(r"\s+", " ", (ROOT / page).read_text("utf-8"))
    assert [phrase for phrase in phrases if phrase not in text] == []
