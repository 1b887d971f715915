import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import hcbm
from hcbm.book.experiment import chapters_by_table, find_experiment
from hcbm.book.record import check_rows, record
from hcbm.report.findings import curves
from hcbm.store.tables import default_folder
from hcbm.sweeps import spaces

TABLES = sorted(path.stem for path in default_folder().glob("*.csv"))


def test_recording_trains_only_the_rows_that_a_table_lacks(shapes, tmp_path, monkeypatch):
    @hcbm.experiment("tiny")
    def tiny(plan, data):
        plan.sweep(data, hcbm.Recipe("cbm", epochs=1), "all", range(3))

    path = record("tiny", tiny.steps(shapes), shapes, tmp_path)
    whole = hcbm.recorded("tiny", tmp_path).rows
    pd.read_csv(path, dtype=str)[:2].to_csv(path, index=False)

    monkeypatch.setenv("HCBM_HOME", str(tmp_path / "empty"))
    record("tiny", tiny.steps(shapes), shapes, tmp_path)
    again = hcbm.recorded("tiny", tmp_path).rows
    pd.testing.assert_frame_equal(again.drop(columns="seconds"), whole.drop(columns="seconds"))
    [run] = map(hcbm.load_run, (tmp_path / "empty" / "runs").iterdir())
    curve = hcbm.mpo(run.predictions.concepts, shapes.test.concepts).tolist()
    assert curves(again, 9)["cbm"][2] == pytest.approx(curve, abs=1e-4)

    other = hcbm.concept_shapes(per_class=5)
    with pytest.raises(ValueError, match="3 rows from other data"):
        record("tiny", tiny.steps(other), other, tmp_path)


def test_a_recorded_search_gives_back_its_winner(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(spaces, "preset", lambda *_: {"lr": [1e-6, 0.01], "dropout": [0, 0.2]})
    base = hcbm.Recipe("cbm", epochs=2)
    search = hcbm.tune(shapes, base, 10, prune=True, workers=1)
    define = hcbm.experiment("search")(lambda plan: plan.add(lambda: search.trials, size=10))
    record("search", define.steps(None), None, tmp_path)
    results = hcbm.recorded("search", tmp_path)
    assert results.winners([base, "oracle"]) == search.best | {"oracle": hcbm.Recipe("oracle")}
    with pytest.raises(ValueError, match="no search for cbm"):
        results.winners(base, size=20)


@pytest.mark.parametrize("sample", ["table-v1", "table-v2"])
def test_a_table_of_each_format_opens_and_a_newer_one_is_refused(sample, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples" / sample, tmp_path / "old")
    results = hcbm.recorded("hard_bottleneck", folder)
    recipe = hcbm.Recipe.paper("cbm", lr=0.01, dropout=0.4, bottleneck="hard")
    assert results.rows["recipe"][0] == str(recipe)
    assert results.rows.loc[0, ["model", "size", "accuracy"]].tolist() == ["cbm", 50, 0.9245]
    assert curves(results.rows, 9)["cbm"][0][:2].tolist() == [0.1695, 0.064]

    (folder / "hard_bottleneck.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99; upgrade hcbm"):
        hcbm.recorded("hard_bottleneck", folder)


def test_every_table_is_defined_in_a_chapter():
    assert sorted(chapters_by_table()) == TABLES


@pytest.mark.parametrize("name", TABLES)
def test_a_table_holds_its_steps_and_no_others(name, monkeypatch):
    monkeypatch.setattr(hcbm, "concept_shapes", partial(hcbm.concept_shapes, per_class=5))
    monkeypatch.setattr("hcbm.book.experiment.check_size", lambda _, size: size)
    results, experiment, data = hcbm.recorded(name), find_experiment(name), None
    if experiment.takes_data:  # listing the steps needs no images
        title = results.rows["data"][0] if "data" in results.rows else ""
        data = SimpleNamespace(
            name=title, class_names=["a"], concept_names=range(results.data["concepts"])
        )
    steps = [part for step in experiment.steps(data) for part in step.parts or [step]]
    found = [step.rows_in(results.rows) for step in steps]
    assert all(rows.any() for rows in found)
    assert (sum(found) == 1).all()


@pytest.mark.parametrize("name", TABLES)
def test_every_row_says_where_it_came_from(name):
    runs = hcbm.recorded(name).rows
    pruned = runs.reindex(columns=["status"])["status"] == "pruned"  # and so never stored
    assert runs[["commit", "hardware"]].notna().all(axis=None)
    assert (runs["key"].notna() | pruned).all()
