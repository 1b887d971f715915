import pandas as pd

from hcbm.report import scarcity


def runs(model, accuracies, **columns):
    rows = pd.DataFrame({"seed": range(len(accuracies)), "accuracy": accuracies})
    return rows.assign(model=model, **{"classes": 10, "size": 50} | columns)


def test_the_lead_is_paired_by_seed_against_each_baseline():
    hybrids = {"cbm_res": [0.5, 0.7], "cbm_skip": [0.6, 0.8], "scm": [0.7, 0.9]}
    tuned = [runs(model, scores) for model, scores in hybrids.items()]
    tuned += [runs("standard", [0.5, 0.7]), runs("standard", [1, 1], size=250)]
    table = scarcity.baselines_table(pd.concat(tuned), runs("standard", [0.65, 0.85]))
    assert table["Standard model"].tolist() == ["Tuned", "Defaults"]
    assert table["The hybrids' lead (points)"].tolist() == ["10.0 ± 0.0", "−5.0 ± 0.0"]


def test_only_a_clear_loss_counts_as_a_cost():
    changes = {"Loss": [0.7, 0.81, 0.6], "Noise": [0.6, 0.95, 0.6], "Gain": [0.9, 1, 0.8]}
    ablated = pd.concat(runs("cbm_res", scores, change=name) for name, scores in changes.items())
    reading = scarcity.ablation_reading(runs("cbm_res", [0.8, 0.9, 0.7]), ablated)
    assert reading.endswith(": “Loss”.")
