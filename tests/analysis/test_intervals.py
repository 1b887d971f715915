import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hcbm
from hcbm.analysis.intervals import recall_interval, share_interval, t_interval
from hcbm.report import findings


def runs(**scores):
    return pd.DataFrame(
        {
            "model": model,
            "size": 50,
            "seed": seed,
            "accuracy": value,
            "status": "diverged" if math.isnan(value) else "complete",
        }
        for model, values in scores.items()
        for seed, value in enumerate(values)
    )


def test_t_interval_by_hand():
    half = 4.302653 / math.sqrt(3)
    assert t_interval([1, 2, 3]) == pytest.approx((2, 2 - half, 2 + half))
    assert t_interval([5]) == pytest.approx((5, math.nan, math.nan), nan_ok=True)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_share_interval_is_exact(hits):
    expected = stats.binomtest(hits, 20).proportion_ci()
    assert share_interval(hits, 20) == pytest.approx((hits / 20, *expected))


def test_differences_are_paired_by_seed_and_not_by_row():
    a, b = [0.5, 0.7, 0.9], [0.49, 0.68, 0.885]
    table = runs(cbm_res=a, standard=b).iloc[[0, 1, 2, 5, 3, 4]]
    [row] = hcbm.paired_difference(table, "cbm_res", "standard").to_dict("records")
    assert (row["low"], row["high"]) == pytest.approx(stats.ttest_rel(a, b).confidence_interval())


def test_a_diverged_run_is_counted_and_announced():
    table = runs(cbm=[0.5, math.nan, 0.7], standard=[0.5, 0.5, 0.5])
    with pytest.warns(RuntimeWarning, match="1 of 6 rows diverged"):
        summary = hcbm.summarise(table)
    assert summary.loc[0, ["mean", "runs", "diverged"]].tolist() == [0.6, 2, 1]
    assert "diverged: 1" in findings.comparison(table, "standard", "cbm")
    assert "(1 diverged)" in findings.accuracy_table(table).iloc[0, 1]


def test_overlapping_sweeps_count_each_run_once_and_a_misspelt_column_is_refused():
    table = runs(cbm=[0.1, 0.2]).assign(key=["a", "b"])
    assert hcbm.summarise(pd.concat([table, table]), by="model")["runs"].tolist() == [2]
    with pytest.raises(ValueError, match="Did you mean 'size'"):
        hcbm.summarise(table, by=["model", "sizes"])


def test_two_recipes_of_a_model_are_never_mixed():
    table = pd.concat([runs(cbm=[0.1, 0.2]).assign(recipe=f"cbm(lr={lr})") for lr in (1, 2)])
    assert len(hcbm.summarise(table)) == 2
    with pytest.raises(ValueError, match=r"Name one of: cbm\(lr=1\), cbm\(lr=2\)"):
        hcbm.paired_difference(table, "cbm", "cbm(lr=2)")


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ([0.60, 0.61, 0.62], r"11.0 points above.*more than seed noise"),
        ([0.40, 0.39, 0.38], r"11.0 points below.*8.5 to 13.5.*more than seed noise"),
        ([0.40, 0.50, 0.63], r"1.0 points above.*within seed noise"),
        ([0.60], "one seed cannot tell"),
    ],
)
def test_the_prose_follows_the_numbers(scores, words):
    sentence = findings.comparison(runs(scm=scores, cbm=[0.5] * 3), "scm", "cbm")
    assert pd.Series([sentence]).str.contains(words).all(), sentence


def test_a_recalls_interval_allows_for_both_the_test_set_and_the_seeds():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):  # three seeds are scored on one test set of 30 and 300 images
        ease = [rng.random(count) for count in (30, 300)]
        skill = np.array([0.6, 0.9]) + rng.normal(0, 0.02, (3, 1))
        recalls = [[(e < s).mean() for e, s in zip(ease, row, strict=True)] for row in skill]
        _, low, high = recall_interval(recalls, [30, 300])
        _, seeds_low, seeds_high = t_interval(np.mean(recalls, axis=1))
        covered.append([low < 0.75 < high, seeds_low < 0.75 < seeds_high])
    both, seeds_only = np.mean(covered, axis=0)
    assert seeds_only < 0.8 < 0.95 <= both < 1


def test_choosing_on_validation_does_not_mix_two_data_sets():
    table = pd.DataFrame(
        {"data": [*"aabb"], "recipe": [*"xyxy"], "val_accuracy": [0.9, 0.1, 0.1, 0.9]}
    ).assign(model="cbm", size=50, seed=0, key=[*"1234"])
    with pytest.raises(ValueError, match="several runs with one seed"):
        hcbm.best_on_validation(table)
    assert hcbm.best_on_validation(table, by="data")["key"].tolist() == ["1", "4"]
    with pytest.raises(ValueError, match="no val_accuracy column"):
        hcbm.best_on_validation(table.drop(columns="val_accuracy"))
