import pandas as pd
import pytest

from hcbm.analysis.verdicts import FAILS, HOLDS
from hcbm.report import verdicts
from hcbm.report.claims import hybrids
from hcbm.report.claims.measures import by_seed, lead
from hcbm.report.style import HYBRIDS
from hcbm.studies import tables


def test_a_lead_is_paired_by_seed_and_a_diverged_run_takes_its_seed_out():
    scores = {"standard": [0.5, 0.8, 0.6], "scm": [0.53, 0.86, None]}
    scores |= {"cbm_res": [0.5, 0.8, 0.9], "cbm_skip": [0.5, 0.8, 0.9]}
    table = pd.DataFrame(scores).reset_index(names="seed")
    table = table.melt("seed", var_name="model", value_name="accuracy")
    assert lead(table, "standard").dropna().to_dict() == pytest.approx({0: 1, 1: 2})
    assert by_seed(table, model="standard").tolist() == pytest.approx([50, 80, 60])


@pytest.mark.parametrize(("gain", "verdict"), [(0.05, HOLDS), (-0.05, FAILS)])
def test_a_verdict_follows_its_table(monkeypatch, gain, verdict):
    def altered(name):
        results = tables.recorded(name)
        results.runs["accuracy"] = 0.5 + gain * results.runs["model"].isin(HYBRIDS)
        return results

    monkeypatch.setattr(hybrids, "recorded", altered)
    assert next(hybrids.on_accuracy()).verdict(0.95) == verdict


def test_every_effect_finds_its_rows():
    for effect in verdicts.effects_of(verdicts.all_claims()):
        mean, low, high = effect.interval(0.95)
        assert low <= mean <= high, effect.title
