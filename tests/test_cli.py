import csv
import io
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from PIL import Image

import hcbm
from hcbm.cli import commands, main
from hcbm.cli.parser import make_parser
from hcbm.data.dataset import Concept

SMALL = ["--per-class", "20", "--epochs", "1", "--workers", "1"]


def test_from_export_to_prediction(tmp_path, capsys, store):
    data, out = tmp_path / "data", tmp_path / "runs.csv"
    assert main(["shapes", str(data), "--per-class", "5", "--concepts", "5"]) == 0
    assert main(["inspect", str(data), "--load", "ignore=stripes"]) == 0
    assert "Concepts (4)" in capsys.readouterr().out
    assert main(["inspect", str(data), "--load", "split=False", "--load", "group=False"]) == 0
    assert "No test split is given" in capsys.readouterr().out
    options = ["--models", "cbm_res", "--seeds", "1", "--set", "lr=5e-3", "--epochs", "2"]
    for _ in range(2):  # its own table may be replaced
        assert main(["sweep", str(data), *options, "--out", str(out)]) == 0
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
        options = ["--models", "oracle", "--space", space, "--out", str(tmp_path / "trials.csv")]
        assert main(["tune", *SMALL, *options]) == 0
        assert "oracle(epochs=1, lr=0.1)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", *SMALL, "--sizes", "5,999"], "size 999 is larger"),
        (["sweep", *SMALL, "--signal", "2"], "[0.5, 1], not 2"),
        (["sweep", *SMALL, "--models", "cbmres"], "Did you mean 'cbm_res'"),
        (["sweep", *SMALL, "--set", "dropuot=0.1"], "Did you mean 'dropout'"),
        (["sweep", *SMALL, "--out", "no/such/folder.csv"], "must be a file that can be written to"),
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


@pytest.fixture(scope="module")
def key(fitted):
    return str(fitted("cbm", epochs=1).path)


@pytest.mark.parametrize(
    "command",
    [
        "sweep FILE --out FILE",
        "sweep --out FILE",
        "tune FILE --out FILE",
        "audit FILE --out FILE",
        "predict RUN FOLDER --out FILE",
        "export RUN FILE",
        "record search --out FOLDER",
    ],
)
def test_no_command_replaces_a_label_table(command, key, tmp_path, capsys, store):
    (file := tmp_path / "search.csv").write_text(labels := "image,target,ringed\na.png,1,0")
    names = {"FILE": str(file), "FOLDER": str(tmp_path), "RUN": key}
    assert main([names.get(word, word) for word in command.split()]) == 1
    said = capsys.readouterr().err
    assert ("is also an input" if command.count("FILE") == 2 else "is not replaced") in said
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], labels)
    assert not list(store.glob("runs/*"))


def test_predictions_of_a_number_can_be_told_from_a_label_table(tmp_path):
    run = hcbm.fit(hcbm.graded_shapes(30), hcbm.Recipe("cbm", epochs=1))
    Image.new("RGB", (64, 64)).save(image := tmp_path / "a.png")
    for _ in range(2):
        assert main(["predict", run.key, str(image), "--out", str(tmp_path / "out.csv")]) == 0
    assert pd.read_csv(tmp_path / "out.csv", dtype=str)["predicted_by"].tolist() == [run.key]


@pytest.mark.parametrize("command", ["sweep", "tune"])
def test_paper_gives_the_papers_recipe(command):
    args = make_parser().parse_args([command, "--paper", "--models", "cbm", "--set", "lr=0.1"])
    assert commands._recipes(args) == [hcbm.Recipe.paper("cbm", lr=0.1)]


def test_load_takes_overlap_and_symmetry(tmp_path):
    assert main(["shapes", str(tmp_path), "--per-class", "5"]) == 0
    shutil.copy(tmp_path / "test" / "000000.png", tmp_path / "train" / "000000.png")
    options = ["--load", "overlap=keep", "--load", "symmetry=all"]
    data = commands._data(make_parser().parse_args(["inspect", str(tmp_path), *options]))
    assert data.symmetry == "all"
    assert len(data.train) == len(list(tmp_path.glob("train/*")))


def test_a_sweep_on_uneven_classes_prints_balanced_accuracy(monkeypatch, capsys):
    source, targets = torch.Generator().manual_seed(0), (torch.arange(20) % 5 == 0).long()
    labels = (torch.arange(20) % 2.0)[:, None]
    splits = [(torch.randn(20, 2, generator=source), targets, labels) for _ in range(3)]
    monkeypatch.setattr(hcbm, "load", lambda _: hcbm.from_tensors(*splits))
    assert main(["sweep", "data", "--models", "cbm", "--seeds", "1", "--epochs", "1"]) == 0
    assert "Mean test balanced accuracy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("size>=5mm=yes", ("size>=5mm", "yes")),
        ("size=>=5mm", ("size", ">=5mm")),
        ("size =", ("size", "")),
        ("szie>=5mm=yes", ("szie>=5mm", "yes")),
    ],
)
def test_a_correction_is_cut_after_an_attributes_name(text, expected):
    assert commands._correction(text, {"size", "size>=5mm"}) == expected


def test_explain_corrects_an_attribute_with_an_equals_sign(shapes, tmp_path, capsys):
    data = replace(shapes, concepts=[Concept("size>=5mm"), *shapes.concepts[1:]])
    run = hcbm.fit(data, hcbm.Recipe("cbm", epochs=1), 2)
    Image.new("RGB", (64, 64)).save(image := tmp_path / "a.png")
    assert main(["explain", run.key, str(image), "--correct", "size>=5mm=yes"]) == 0
    assert (
        capsys.readouterr().out.strip() == str(hcbm.explain(run, image, {"size>=5mm": 1})).strip()
    )


def test_the_planned_attack_refuses_algorithm_1s_options(key, tmp_path, capsys):
    arguments = ["attack", key, "--images", "1", "--steps", "1", "--out", str(tmp_path)]
    assert main([*arguments, "--gamma", "0.2"]) == 1
    assert "gamma is an option of Algorithm 1" in capsys.readouterr().err
    assert main([*arguments, "--gamma", "0.2", "--method", "masked"]) == 0
    assert "Attacked 1 " in capsys.readouterr().out


@pytest.mark.parametrize(
    "command", ["sweep SMALL", "tune SMALL --models cbm", "attack RUN", "audit --runs RUN"]
)
def test_a_store_that_takes_nothing_is_refused_before_the_work(
    command, key, tmp_path, monkeypatch, capsys, trained
):
    (tmp_path / "file").touch()  # as the administrator may write to any folder
    monkeypatch.setenv("HCBM_HOME", str(tmp_path / "file" / "store"))
    monkeypatch.chdir(tmp_path)
    words = command.replace("SMALL", " ".join(SMALL)).split()
    assert main([key if word == "RUN" else word for word in words]) == 1
    assert "cannot store results in" in capsys.readouterr().err
    assert not trained


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["shapes", str(tmp_path / "Zoë"), "--per-class", "5"]) == 0
    assert rb"Zo\xeb" in terminal.buffer.getvalue()
