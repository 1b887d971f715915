import csv
import io
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image

import hcbm
from hcbm.cli import main
from hcbm.data.dataset import Concept

SMALL = ["--per-class", "20", "--epochs", "1", "--workers", "1"]


def test_from_export_to_prediction(tmp_path, capsys, store):
    data, out = tmp_path / "data", tmp_path / "runs.csv"
    assert main(["shapes", str(data), "--per-class", "5", "--concepts", "5"]) == 0
    assert main(["inspect", str(data), "--load", "ignore=stripes"]) == 0
    assert "Concepts (4)" in capsys.readouterr().out
    assert (
        main(
            [
                "sweep",
                str(data),
                "--models",
                "cbm_res",
                "--seeds",
                "1",
                "--set",
                "lr=5e-3",
                "--epochs",
                "9",
                "--out",
                str(out),
            ]
        )
        == 0
    )
    run = hcbm.load_run(pd.read_csv(out, dtype=str)["key"][0])
    assert run.recipe.lr == 0.005
    expected = run.predictions

    shutil.copytree(run.path, tmp_path / "run")
    shutil.rmtree(store)
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), str(data / "test")]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert table["class"].tolist() == [run.schema.class_names[i] for i in expected.target.argmax(1)]
    assert table["big shapes"].tolist() == (expected.concepts[:, 1] > 0).tolist()


def test_predictions_name_levels_and_keep_text_as_text(shapes, tmp_path, capsys):
    concepts = [
        *(
            Concept(f"colour: {level}", "categorical", "colour")
            for level in ("red", "blue", "pink")
        ),
        Concept("=1+1"),
        Concept("class"),
        *(Concept(name, "continuous") for name in "wx"),
        Concept("y", "ordinal", levels=("low", "high")),
        Concept("z: small", levels=("big", "small")),
    ]
    data = replace(shapes, class_names=[f'=cmd("{i}",\n1)' for i in range(10)], concepts=concepts)
    run = hcbm.fit(data, hcbm.Recipe("cbm", epochs=1), 2)
    Image.new("L", (90, 40)).save(tmp_path / "grey.png")
    assert main(["predict", run.key, str(tmp_path / "grey.png")]) == 0
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert list(row) == [
        "image",
        "class",
        "probability",
        "colour",
        "'=1+1",
        "concept: class",
        *"wxyz",
    ]
    assert row["class"][1:] in data.class_names
    assert row["y"] in ("low", "high")
    assert row["z"] in ("big", "small")
    assert row["colour"] in ("red", "blue", "pink")


def test_tune_takes_a_space_as_yaml(capsys, tmp_path):
    (tmp_path / "space.yml").write_text("lr: [1e-9, 1e-1]")
    for space in ("{lr: [1e-9, 1e-1]}", str(tmp_path / "space.yml")):
        assert main(["tune", *SMALL, "--models", "oracle", "--space", space]) == 0
        assert "oracle(epochs=1, lr=0.1)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", *SMALL, "--sizes", "5,999"], "size 999 is larger"),
        (["sweep", *SMALL, "--signal", "2"], "[0.5, 1], not 2"),
        (["sweep", *SMALL, "--models", "cbmres"], "Did you mean 'cbm_res'"),
        (["sweep", *SMALL, "--set", "dropuot=0.1"], "Did you mean 'dropout'"),
        (["sweep", *SMALL, "--out", "no/such/folder.csv"], "--out must be"),
        (["inspect", "no-such-table.csv"], "no-such-table.csv does not exist"),
        (["predict", "no-such-run", "a.png"], "neither a run's folder nor a key"),
        (["book", "--profile", "fast"], "smoke, quick, paper, not 'fast'"),
        (["book", "-p", "subset_size", "50"], "Did you mean 'subset_sizes'"),
        (["book", "-p", "per_class", "200"], "size 250 is larger"),
        (["book", "-p", "trials", "100"], "[1, 48], not 100"),
        (["book", "-p", "subset_sizes", "50,5000"], "size 5000 is larger"),
    ],
)
def test_bad_input_gets_one_line_and_no_training(arguments, message, capsys, store):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(store.glob("runs/*"))


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["shapes", str(tmp_path / "Zoë"), "--per-class", "5"]) == 0
    assert rb"Zo\xeb" in terminal.buffer.getvalue()
