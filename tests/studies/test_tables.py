import shutil
from pathlib import Path

import pandas as pd
import pytest

import hcbm
from hcbm.report.recorded import curves
from hcbm.studies import catalogue, photographs, scarcity, tables

RESULTS = tables.default_folder()


def test_recording_trains_only_the_rows_that_a_table_lacks(shapes, tmp_path, monkeypatch):
    design = [([hcbm.Recipe("cbm", epochs=1)], ["all"])]
    monkeypatch.setitem(catalogue.REAL, "tiny", lambda d, _: photographs.design_steps(d, design))
    path = catalogue.record("tiny", shapes, tmp_path)
    whole = tables.recorded("tiny", tmp_path).runs
    pd.read_csv(path, dtype=str)[:2].to_csv(path, index=False)

    monkeypatch.setenv("HCBM_HOME", str(tmp_path / "empty"))
    catalogue.record("tiny", shapes, tmp_path)
    again = tables.recorded("tiny", tmp_path).runs
    pd.testing.assert_frame_equal(again.drop(columns="seconds"), whole.drop(columns="seconds"))
    [run] = map(hcbm.load_run, (tmp_path / "empty" / "runs").iterdir())
    curve = hcbm.mpo(run.predictions.concepts, shapes.test.concepts).tolist()
    assert curves(again, 9)["cbm"][2] == pytest.approx(curve, abs=1e-4)

    with pytest.raises(ValueError, match="3 rows from other data"):
        catalogue.record("tiny", hcbm.concept_shapes(per_class=5), tmp_path)


def test_a_table_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples" / "table-v1", tmp_path / "old")
    results = tables.recorded("hard_bottleneck", folder)
    assert results.runs.loc[0, ["model", "size", "accuracy"]].tolist() == ["cbm", 50, 0.9245]
    assert curves(results.runs, 9)["cbm"][0][:2] == [0.1695, 0.064]
    assert not tables.stale_rows(results, catalogue.steps("hard_bottleneck", None, RESULTS), None)

    (folder / "hard_bottleneck.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99; upgrade hcbm"):
        tables.recorded("hard_bottleneck", folder)


@pytest.mark.parametrize("name", ["efficient_authors", "efficient_wbcatt"])
def test_the_efficient_recipe_has_every_seed_on_other_images(name):
    seeds = tables.recorded(name).runs.groupby(["training", "model", "size"])["seed"].agg(sorted)
    assert seeds.tolist() == [list(range(scarcity.SEEDS))] * 6


@pytest.mark.parametrize("name", ["cub", "wbcatt"])
def test_the_sweeps_on_photographs_are_complete(name):
    runs, design = tables.recorded(name).runs, getattr(photographs, f"{name}_design")()
    planned = sum(len(recipes) * len(sizes) for recipes, sizes in design)
    assert len(runs) == runs["key"].nunique() == planned * photographs.SEEDS


@pytest.mark.parametrize("name", catalogue.SYNTHETIC)
def test_the_synthetic_tables_hold_their_steps_and_no_others(name):
    runs = tables.recorded(name).runs
    found = [step.rows_in(runs) for step in catalogue.SYNTHETIC[name](RESULTS)]
    assert all(rows.any() for rows in found)
    assert (sum(found) == 1).all()


@pytest.mark.parametrize("name", [*catalogue.SYNTHETIC, *catalogue.REAL])
def test_every_row_says_where_it_came_from(name):
    runs = tables.recorded(name).runs
    pruned = runs.reindex(columns=["status"])["status"] == "pruned"  # and so never stored
    assert runs[["commit", "hardware"]].notna().all(axis=None)
    assert (runs["key"].notna() | pruned).all()
