import json
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hcbm
from hcbm.analysis.intervals import t_interval
from hcbm.report import findings

HOLDS, FAILS, OPEN, UNTESTED = "Holds", "Does not hold", "Inconclusive", "Not tested here"
DIFFERS, SMALL = "Differs in a stand-in", "No large difference"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def rules(chapter):
    return chapter("verdicts")


@pytest.fixture
def fixed(rules):
    def make(low, high, **region):
        return rules.Effect("", lambda _: ((low + high) / 2, low, high), "", **region)

    return make


@pytest.fixture
def judge(rules):
    def verdict(effects, kind=rules.OWN):
        return rules.Claim("", "", rules.Setting("", kind), "", effects).verdict(0.95)

    return verdict


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (-0.5, 0.5, HOLDS),
        (0.5, 1.5, OPEN),
        (-3, 3, OPEN),
        (1.5, 2, FAILS),
        (-3, -2, FAILS),
        (math.nan, math.nan, OPEN),
    ],
)
def test_an_effect_is_settled_only_by_its_whole_interval(fixed, low, high, verdict):
    assert fixed(low, high, above=-1, below=1).verdict(0.95) == verdict


def test_the_papers_tuning_is_named_only_where_it_changes_the_verdict(rules, fixed):
    holds, unsure = fixed(1, 2, above=0), fixed(-1, 1, above=0)

    def named(ours, theirs):
        effects = [ours, rules.replace(theirs, title=rules.PAPERS_RULE)]
        claim = rules.Claim("", "", rules.Setting("", rules.OWN), "", effects)
        return claim.holds_only_by_the_papers_rule(0.95)

    assert named(unsure, holds)
    assert not any([named(holds, holds), named(unsure, unsure), named(holds, unsure)])


def test_a_claim_is_as_good_as_its_worst_effect(judge, fixed):
    holds, unsure, fails = (fixed(*ends, above=0) for ends in [(1, 2), (-1, 1), (-2, -1)])
    cases = [[holds, holds], [holds, unsure], [holds, unsure, fails], []]
    assert [judge(case) for case in cases] == [HOLDS, OPEN, FAILS, UNTESTED]


def test_only_its_own_setting_can_fail_a_paper(rules, judge, fixed):
    holds, fails = fixed(1, 2, above=0), partial(fixed, -2, -1, above=0)
    assert judge([holds, fails()], rules.STAND_IN) == DIFFERS
    assert judge([holds, fails(kind=rules.STAND_IN)]) == DIFFERS
    assert judge([holds, fails(kind=rules.EXTENSION)]) == HOLDS
    assert judge([fails()], rules.OURS) == FAILS


def test_an_extension_or_a_late_mean_cannot_confirm_a_paper_either(rules, judge, fixed):
    assert judge([fixed(1, 2, above=0)], rules.EXTENSION) == UNTESTED
    assert judge([fixed(-1, 1, above=0), fixed(1, 2, above=0, kind=rules.POOLED)]) == OPEN
    assert rules.POOLED not in {effect.kind for effect in rules.effects}


@pytest.mark.parametrize(
    ("low", "high", "bound", "verdict"),
    [(-1.5, 1, 1.5, SMALL), (-0.5, 1, 1, SMALL), (-1, 3, None, OPEN), (0.5, 1, None, HOLDS)],
)
def test_a_narrow_interval_about_zero_is_an_answer(judge, fixed, low, high, bound, verdict):
    effect = fixed(low, high, above=0, little=2)
    assert (effect.bound(0.95), judge([effect])) == (bound, verdict)


def test_the_widest_gap_is_paired_by_image(rules):
    won = np.zeros((3, 200), bool)
    won[:, :100], won[1, 100:104], won[2, 0] = True, True, False
    mean, low, high = rules.widest_gap(won, 0.95)
    assert mean == pytest.approx(2.5)  # the second attack against the third
    assert high == pytest.approx(100 * stats.binomtest(5, 200).proportion_ci().high)
    assert low < mean


def test_the_interval_of_the_widest_gap_covers_it(rules):
    rng = np.random.default_rng(0)
    draws = rng.random((200, 1, 200)) < np.array([0.2, 0.22, 0.25])[:, None]
    assert np.mean([rules.widest_gap(won, 0.95)[2] > 5 for won in draws]) >= 0.95


def test_an_open_verdict_says_what_would_settle_it(rules):
    assert not [c.statement for c in rules.every if c.verdict(rules.level) == OPEN and not c.settle]


def test_every_tested_claim_links_to_a_section_and_its_tables(rules):
    for claim in rules.every:
        assert claim.see or not claim.effects, claim.statement
        for place in claim.see:
            text = (ROOT / "notebooks" / f"{place.chapter}.py").read_text("utf-8")
            text = text.replace("findings.CANDIDATES", json.dumps(findings.CANDIDATES))
            assert place.heading in re.findall("^# ##+ (.*)", text, re.MULTILINE)
            assert all(f'"{table}"' in text for table in place.tables), place


@pytest.mark.parametrize("seed", range(10))
def test_the_adjusted_intervals_settle_what_benjamini_and_hochberg_reject(rules, seed):
    rng = np.random.default_rng(seed)
    samples = rng.normal(rng.choice([0, 0.3 * seed], (20, 1)), size=(20, 5))
    effects = [rules.Effect("", partial(t_interval, sample), "", above=0) for sample in samples]
    level = rules.adjusted_level(effects)
    rejected = stats.false_discovery_control(stats.ttest_1samp(samples, 0, axis=1).pvalue) <= 0.05
    assert [effect.verdict(level) != OPEN for effect in effects] == rejected.tolist()


def test_the_interval_of_a_difference_of_shares_covers_it(rules):
    rng = np.random.default_rng(0)
    counts = rng.binomial(32, [0.5, 0.2], (400, 2))
    rows = ([{"success": hits, "attacked": 32} for hits in pair] for pair in counts)
    intervals = np.array([rules.difference(*pair, 0.95) for pair in rows])
    assert 0.95 <= np.mean((intervals[:, 1] < 30) & (intervals[:, 2] > 30)) < 0.995


def test_a_lead_is_paired_by_seed_and_a_diverged_run_takes_its_seed_out(rules):
    scores = {"standard": [0.5, 0.8, 0.6], "scm": [0.53, 0.86, None]}
    scores |= {"cbm_res": [0.5, 0.8, 0.9], "cbm_skip": [0.5, 0.8, 0.9]}
    table = pd.DataFrame(scores).reset_index(names="seed")
    table = table.melt("seed", var_name="model", value_name="accuracy")
    assert rules.lead(table, "standard").dropna().to_dict() == pytest.approx({0: 1, 1: 2})
    assert rules.by_seed(table, model="standard").tolist() == pytest.approx([50, 80, 60])


@pytest.mark.parametrize(("gain", "verdict"), [(0.05, HOLDS), (-0.05, FAILS)])
def test_a_verdict_follows_its_table(rules, monkeypatch, gain, verdict):
    def altered(name, recorded=hcbm.recorded):
        results = recorded(name)
        results.rows["accuracy"] = 0.5 + gain * results.rows["model"].isin(rules.HYBRIDS)
        return results

    monkeypatch.setattr(hcbm, "recorded", altered)
    monkeypatch.setattr(findings, "recorded", altered)
    assert next(rules.on_accuracy()).verdict(0.95) == verdict


def test_every_effect_finds_its_rows(rules):
    assert len(rules.effects) > 50
    for effect in rules.effects:
        mean, low, high = effect.interval(0.95)
        assert low <= mean <= high, effect.title
