from functools import partial

import pytest

import hcbm
from hcbm.experiments import spaces
from hcbm.studies import sweeps, tables

BASE, ORACLE = hcbm.Recipe("cbm", epochs=2), hcbm.Recipe("oracle", epochs=2)


@pytest.fixture(autouse=True)
def small_grid(monkeypatch):
    monkeypatch.setattr(spaces, "preset", lambda *_: {"lr": [1e-6, 0.01], "dropout": [0, 0.2]})
    monkeypatch.setattr(sweeps, "tune", partial(hcbm.tune, workers=1))


def test_a_recorded_search_gives_back_its_winner(shapes, tmp_path):
    tables.record("search", [sweeps.search_step(lambda: shapes, BASE, 10)], {}, tmp_path)
    trials = tables.recorded("search", tmp_path).runs
    assert sweeps.winner(BASE, trials) == hcbm.tune(shapes, BASE, 10, prune=True).best["cbm"]


@pytest.mark.parametrize(("tuning", "searches"), [("defaults", 0), ("once", 1), ("each", 2)])
def test_tuning_searches_at_no_size_one_size_or_each(shapes, store, tuning, searches):
    table = sweeps.tuned_rows(shapes, [BASE, ORACLE], [5, 10], 1, tuning, usual_size=100)
    assert len(list(store.glob("searches/*"))) == searches
    assert table["recipe"].str.contains("lr=").sum() == (2 if searches else 0)
    assert len(table) == 4
