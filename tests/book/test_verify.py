import os
from pathlib import Path

import pandas as pd
import pytest

import hcbm
from hcbm.book import experiment
from hcbm.cli import main


def define(monkeypatch, function):
    monkeypatch.setattr(experiment, "find_experiment", lambda _: hcbm.experiment("tiny")(function))


def record(folder, *data):
    assert main(["record", "tiny", *data, "--out", str(folder)]) == 0
    return folder / "tiny.csv"


@pytest.fixture
def table(shapes, tmp_path, monkeypatch):
    recipes = [hcbm.Recipe(model, epochs=1) for model in ("cbm", "oracle")]
    define(monkeypatch, lambda plan: plan.sweep(shapes, recipes, [5, 10], 0))
    return record(tmp_path)


def verify(table, *options):
    return main(["verify", "tiny", *options, "--results", str(table.parent)])


def alter(table, column, value):
    rows = pd.read_csv(table, dtype=str)
    rows.loc[0, column] = value
    rows.to_csv(table, index=False)


def test_sound_rows_agree_and_are_trained_in_another_store(table, store, capsys):
    for run in (store / "runs").iterdir():
        (run / "run.json").unlink()  # reading one of these would warn
    assert verify(table, "--rows", "9", "--tolerance", "0") == 0
    assert "All 4 agree" in capsys.readouterr().out
    assert os.environ["HCBM_HOME"] == str(store)


@pytest.mark.parametrize(
    ("column", "value"),
    [("accuracy", "0.9"), ("accuracy", ""), ("concept_accuracy", "0"), ("key", "ab")],
)
def test_an_altered_row_is_caught(table, capsys, column, value):
    alter(table, column, value)
    assert verify(table, "--where", "model=cbm") == 1
    assert "1 of 2 rows differ" in capsys.readouterr().err
    assert verify(table, "--where", "size=10") == 0


def test_a_row_from_another_processor_is_held_to_its_scores_and_not_its_key(table, capsys):
    alter(table, "hardware", "Another processor")
    alter(table, "key", "ab")
    assert verify(table, "--where", "model=cbm", "--where", "size=5") == 0
    assert "Only scores were compared for 1," in capsys.readouterr().out
    alter(table, "accuracy", "0.9")
    assert verify(table, "--where", "model=cbm", "--where", "size=5") == 1


def test_a_run_on_real_images_must_have_its_key_on_any_processor(tmp_path, monkeypatch):
    define(monkeypatch, lambda plan, data: plan.sweep(data, hcbm.Recipe("cbm", epochs=1), 2, 0))
    data = str(Path(__file__).parents[1] / "samples" / "export-v1")
    table = record(tmp_path, data)
    alter(table, "hardware", "Another processor")
    assert verify(table, data) == 0
    alter(table, "key", "ab")
    assert verify(table, data) == 1


def test_a_row_of_another_recipe_is_not_passed_over(table, capsys):
    alter(table, "recipe", "cbm(lr=1)")
    assert verify(table) == 1
    assert "1 rows from other data or settings" in capsys.readouterr().err


def test_recording_restores_one_deleted_row(table):
    whole = pd.read_csv(table, dtype=str)
    whole[1:].to_csv(table, index=False)
    record(table.parent)
    assert sorted(pd.read_csv(table, dtype=str)["key"]) == sorted(whole["key"])


def test_rows_can_be_picked_by_a_value_with_a_comma(shapes, tmp_path, monkeypatch, capsys):
    recipe = hcbm.Recipe("oracle", epochs=1, lr=0.1)
    define(monkeypatch, lambda plan: plan.sweep(shapes, recipe, 5, 0, epsilon=0.031373))
    table = record(tmp_path)
    assert verify(table, "--where=recipe=oracle(epochs=1, lr=0.1)", "--where=epsilon=8/255") == 0
    assert "All 1 agree" in capsys.readouterr().out


def test_an_empty_sample_is_no_pass(table, capsys):
    assert verify(table, "--where", "size=7") == 1
    assert "No recorded row has" in capsys.readouterr().err
