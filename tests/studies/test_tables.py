import pandas as pd
import pytest

import hcbm
from hcbm.report.recorded import curves
from hcbm.studies import catalogue, photographs, tables

LACKING_SEEDS = {
    "data_efficiency", "signal", "five_concepts", "hard_bottleneck", "efficient",
    "efficient_ablation", "attack_table",
}  # fmt: skip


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


@pytest.mark.parametrize("name", ["cub", "wbcatt"])
def test_the_sweeps_on_photographs_are_complete(name):
    runs, design = tables.recorded(name).runs, getattr(photographs, f"{name}_design")()
    planned = sum(len(recipes) * len(sizes) for recipes, sizes in design)
    assert len(runs) == runs["key"].nunique() == planned * photographs.SEEDS


@pytest.mark.parametrize("name", catalogue.SYNTHETIC)
def test_the_synthetic_tables_hold_their_steps_and_no_others(name):
    runs = tables.recorded(name).runs
    found = [step.rows_in(runs) for step in catalogue.SYNTHETIC[name](tables.default_folder())]
    present = [bool(rows.any()) for rows in found]
    assert present == sorted(present, reverse=True)
    assert all(present) or name in LACKING_SEEDS
    assert (sum(found) == 1).all()


@pytest.mark.parametrize("name", [*catalogue.SYNTHETIC, *catalogue.REAL])
def test_every_row_says_where_it_came_from(name):
    runs = tables.recorded(name).runs
    pruned = runs.reindex(columns=["status"])["status"] == "pruned"  # and so never stored
    assert runs[["commit", "hardware"]].notna().all(axis=None)
    assert (runs["key"].notna() | pruned).all()
