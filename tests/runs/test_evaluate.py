import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn

import hcbm
from hcbm.cli import main
from hcbm.data.folds import folds_of
from hcbm.runs.origin import data_of

SAMPLES = Path(__file__).parents[1] / "samples"
GRADES = ["low", "mid", "high"]


class Colours(nn.Module):
    """A backbone with nothing to learn."""

    def forward(self, images):
        return 8 * images.mean(dim=(2, 3)) - 4


def recipe(model="cbm", **fields):
    usual = {"backbone": Colours(), "epochs": 3, "lr": 0.05, "balance_classes": False}
    return hcbm.Recipe(model, **usual | fields)


def hospital(folder, patients, seed):
    """Two scans a patient. Each hospital counts its patients from 0."""
    folder.mkdir(exist_ok=True)
    rng, rows = np.random.default_rng(seed), []
    for number in range(2 * patients):
        ill = number // 2 % 3 == 0
        pixels = rng.integers(0, 150, (20, 24, 3))
        pixels[..., 0] += rng.integers(60) + 40 * ill
        Image.fromarray(pixels.astype("u1")).save(folder / f"{number}.png")
        rows.append(
            {
                "image": f"{number}.png",
                "patient": f"p{number // 2}",
                "diagnosis": "malignant" if ill else "benign",
                "shape": rng.choice(["oval", "round", "spiky"]),
                "side": rng.choice(["left", "right"]),
                "halo": rng.choice(["yes", "no"]),
                "grade": rng.choice(GRADES),
                "signs": rng.choice(["calcium", "cyst", "calcium;cyst"]),
                "width": rng.normal(10, 2),
            }
        )
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return pd.DataFrame(rows).assign(image=[str(folder / row["image"]) for row in rows])


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    table = hospital(folder, 30, seed=0)
    data = hcbm.load(folder / "labels.csv", target="diagnosis", kinds={"grade": GRADES})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HCBM_HOME", str(folder / "store"))
        return table, data, hcbm.fit(data, recipe())


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return hospital(tmp_path_factory.mktemp("theirs"), 12, seed=1)


def test_a_runs_own_test_images_give_its_metrics(ours):
    _, data, run = ours
    found = hcbm.evaluate(run.path)  # with neither its data nor its backbone in hand
    for name in ("accuracy", "balanced_accuracy", "auc"):
        value, low, high = found.scores.loc[name]
        assert low <= value == pytest.approx(run.metrics[name])
        assert value <= high
    assert found.images["file"].tolist() == [str(path) for path in data.test.pixels.paths]
    assert found.images["group"].tolist() == list(data.test.groups)
    assert found.images[["benign", "malignant"]].sum(axis=1).tolist() == pytest.approx([1] * 12)
    assert (found.left_out, found.notes) == (0, [])


def test_every_row_of_another_table_is_scored_though_its_patients_share_our_numbers(ours, theirs):
    found = hcbm.evaluate(ours[2], theirs.assign(split="train"))
    said = hcbm.predict(ours[2], theirs["image"])
    assert found.images["file"].tolist() == said["image"].tolist()
    assert found.images["prediction"].tolist() == said["class"].tolist()
    ill = theirs["diagnosis"] == "malignant"
    expected = metrics.roc_auc_score(ill, found.images["malignant"])
    assert found.scores.loc["auc", "value"] == pytest.approx(expected)
    right = said["shape"][theirs["shape"] == "oval"] == "oval"
    assert found.concepts.loc["shape: oval", "recall"] == pytest.approx(right.mean())
    assert found.groups.max() + 1 == 12


@pytest.mark.filterwarnings("ignore:.*has no image of")
@pytest.mark.parametrize("rows", [[0], [3], [0, 5], [2, 3, 4], range(24)])
def test_labels_are_matched_by_name_however_few_there_are(ours, theirs, rows):
    schema, some = ours[2].schema, theirs.iloc[list(rows), ::-1]
    shouted = some.assign(**{c: some[c].str.upper() for c in ("diagnosis", "shape", "side")})
    found = hcbm.evaluate(ours[2], shouted.rename(columns={"halo": "Halo"}))
    assert found.images["target"].tolist() == some["diagnosis"].tolist()
    words = {each.name: each.words(found.parts[0].split.concepts) for each in schema.attributes}
    assert words.pop("width") == pytest.approx(some["width"].tolist(), abs=1e-3)
    assert words.pop("halo") == (some["halo"] == "yes").tolist()
    assert words.pop("signs") == some["signs"].str.replace(";", "; ").tolist()
    assert words == some[["shape", "side", "grade"]].to_dict("list")


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("diagnosis", "normal", "classes 'normal', but the run knows only 'benign', 'malignant'"),
        ("shape", "square", "'shape: square', but the run knows 'oval', 'round', 'spiky'"),
        ("side", "both", "'side: both', but the run knows 'left', 'right'"),
        ("grade", "extreme", "'extreme' is not a listed level"),
    ],
)
def test_a_word_that_the_run_does_not_know_is_named(ours, theirs, column, value, words):
    odd = theirs.copy()
    odd.loc[:1, column] = value
    with pytest.raises(ValueError, match=words):
        hcbm.evaluate(ours[2], odd)


def test_the_runs_target_finds_the_sheet_of_a_workbook(ours, theirs, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"about": ["scans"]}).to_excel(book, sheet_name="notes", index=False)
        theirs.to_excel(book, sheet_name="scans", index=False)
    assert len(hcbm.evaluate(ours[2], tmp_path / "book.xlsx").images) == 24


def test_what_a_table_lacks_is_named_and_the_rest_is_scored(ours, theirs):
    benign = theirs[theirs["diagnosis"] == "benign"].drop(columns="shape")
    with pytest.warns(UserWarning, match="no labels for 'shape'|no image of 'malignant'"):
        found = hcbm.evaluate(ours[2], benign)
    assert len(found.notes) == 2
    assert found.concepts.loc[["shape: oval", "halo"], "labelled"].tolist() == [0, 16]
    assert found.scores.loc[["auc", "recall: malignant"]].isna().all(axis=None)


def test_images_that_it_trained_on_are_left_out_whatever_they_are_called(ours, theirs, tmp_path):
    _, data, run = ours
    shutil.copy(data.train.pixels.paths[0], tmp_path / "a.png")
    Image.open(data.val.pixels.paths[0]).save(tmp_path / "b.tif")
    copies = theirs[:2].assign(image=[str(tmp_path / name) for name in ("a.png", "b.tif")])
    with pytest.warns(UserWarning, match="4 of 26 images are left out.*for 2 others"):
        found = hcbm.evaluate(run, pd.concat([theirs, copies.assign(patient=["new", "p5"])]))
    assert found.left_out == 4
    assert found.images["file"].tolist() == theirs["image"][theirs["patient"] != "p5"].tolist()


def test_a_run_on_tensors_knows_its_images_as_files_and_the_reverse(ours):
    table, data, run = ours
    splits = [(s.images(), s.targets, s.concepts[:, :0]) for s in (data.train, data.val, data.test)]
    tensors = hcbm.from_tensors(*splits, class_names=data.class_names)
    with pytest.warns(UserWarning, match="48 of 60 images are left out"):
        hcbm.evaluate(hcbm.fit(tensors, recipe("standard")), table, target="diagnosis")
    with pytest.raises(ValueError, match="trained on all"):
        hcbm.evaluate(run, hcbm.from_tensors(*splits[::-1], class_names=data.class_names))


def test_an_old_run_says_that_it_cannot_know_and_a_new_one_knows():
    table = SAMPLES / "export-v1" / "labels.csv"
    with pytest.warns(UserWarning, match="too old to know"):
        assert hcbm.evaluate(SAMPLES / "run-v1", table).left_out is None
    assert hcbm.evaluate(SAMPLES / "run-v1", hcbm.load(table)).left_out == 0
    with pytest.warns(UserWarning, match="40 of 50 images are left out"):
        hcbm.evaluate(SAMPLES / "run-v3", table)


def test_deep_images_are_read_on_the_runs_scale(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(40):
        level = 3000 if number % 2 else 1000
        Image.fromarray((level + rng.integers(0, 200, (8, 8))).astype("u2")).save(
            path := tmp_path / f"{number}.png"
        )
        rows.append({"image": str(path), "label": f"near {level}"})
    run = hcbm.fit(hcbm.load(pd.DataFrame(rows[:30])), recipe("standard"))
    dark = pd.DataFrame(rows[30::2])  # on a scale of their own, these would be half white
    with pytest.warns(UserWarning, match="no image of 'near 3000'"):
        found = hcbm.evaluate(run, dark)
    assert found.parts[0].split.images().max() < 0.1
    assert found.scores.loc["accuracy", "value"] == 1


def features(rng, count, regression=False):
    concepts = rng.integers(2, size=(count, 2))
    inputs = (4 * concepts - 2 + rng.normal(size=(count, 2))).astype("f4")
    return inputs, inputs.sum(axis=1) if regression else concepts[:, 0], concepts


def test_an_adopted_run_is_scored_on_data_with_its_classes_and_concepts_in_another_order():
    rng, head = np.random.default_rng(0), nn.Linear(2, 2)
    head.weight.data, head.bias.data = torch.tensor([[0.0, 0], [9, 0]]), torch.tensor([0, -4.5])
    names = {"class_names": ["a", "b"], "concept_names": ["x", "y"]}
    run = hcbm.adopt(
        hcbm.from_tensors(*[features(rng, 40) for _ in "abc"], **names), nn.Identity(), head
    )
    assert hcbm.evaluate(run).scores.loc["auc", "value"] == pytest.approx(run.metrics["auc"])
    other = [features(rng, 40) for _ in "abc"]
    swapped = [
        (inputs, 1 - targets, concepts[:, ::-1].copy()) for inputs, targets, concepts in other
    ]
    plain = hcbm.evaluate(run, hcbm.from_tensors(*other, **names))
    found = hcbm.evaluate(
        run, hcbm.from_tensors(*swapped, **{k: v[::-1] for k, v in names.items()})
    )
    assert plain.scores.loc["accuracy", "value"] > 0.9
    pd.testing.assert_frame_equal(found.concepts, plain.concepts)
    assert (found.compare(plain)["value"] == 0).all()
    with pytest.raises(ValueError, match=r"same images and labels.*0 in common"):
        found.compare(hcbm.evaluate(run))


def test_folds_hold_each_image_once_and_keep_patients_and_copies_together(ours, tmp_path):
    table = ours[0].copy()
    Image.open(table["image"][0]).save(tmp_path / "again.bmp")
    table.loc[60] = table.loc[0].to_dict() | {"image": str(tmp_path / "again.bmp"), "patient": "q"}
    patients = dict(zip(table["image"], table["patient"].replace("q", "p0"), strict=True))
    data, tested = hcbm.load(table, target="diagnosis"), []
    for fold in folds_of(data, 5):
        each = [{patients[str(p)] for p in s.pixels.paths} for s in fold.splits.values()]
        assert sum(map(len, each)) == len(set.union(*each)) == 30
        assert fold.test.targets.sum() in (4, 5)
        tested += fold.test.pixels.paths
    assert sorted(map(str, tested)) == sorted(table["image"])
    assert folds_of(data, 5, seed=1)[-1].test.pixels.paths != fold.test.pixels.paths
    with pytest.raises(ValueError, match="61 images in 30 groups, too few"):
        folds_of(data, 31)


def test_each_fold_is_a_stored_run_that_finds_its_data_and_a_backbone_sees_each_image_once(
    ours, store, trained
):
    data = ours[1]
    found = hcbm.cross_validate(data, recipe(), folds=3)
    assert len([*store.glob("cache/features-*/*/*")]) == len(found.images) == 60
    for fold, images in found.images.groupby("fold"):
        run = hcbm.load_run(found.runs[fold].key)
        assert data_of(run).fingerprint() == run.details["fingerprint"]
        alone = hcbm.evaluate(run).images.assign(fold=fold)
        pd.testing.assert_frame_equal(alone, images.reset_index(drop=True))
    assert len(hcbm.intervene(found.runs[0], data)) > 1  # the whole data stands for its fold
    pd.testing.assert_frame_equal(hcbm.cross_validate(data, recipe(), 3).scores, found.scores)
    assert len(trained) == 3
    other = hcbm.cross_validate(data, recipe("standard"), folds=2, seed=1)
    gaps = found.compare(other)
    pd.testing.assert_series_equal(gaps["value"], (found.scores - other.scores)["value"])
    pd.testing.assert_series_equal(gaps["low"], -other.compare(found)["high"], check_names=False)


def test_folds_share_one_frame_though_the_images_differ_in_size(tmp_path, store):
    rng, rows = np.random.default_rng(0), []
    for number in range(16):
        pixels = rng.integers(256, size=(32 + number, 32 + number, 3), dtype="u1")
        Image.fromarray(pixels).save(path := tmp_path / f"{number}.png")
        rows.append({"image": str(path), "label": "ab"[number % 2]})
    found = hcbm.cross_validate(hcbm.load(pd.DataFrame(rows)), recipe("standard", epochs=1), 2)
    assert len([*store.glob("cache/features-*/*/*")]) == len(found.images) == 16


def test_a_threshold_says_what_it_reached_and_probabilities_are_those_of_predict():
    rng = np.random.default_rng(0)
    data = hcbm.from_tensors(*[features(rng, 40) for _ in "abc"], class_names=["well", "ill"])
    wanted = hcbm.Recipe("cbm", epochs=2, sensitivity={"ill": 0.9})
    table = hcbm.sweep(data, wanted, seeds=1)
    found = hcbm.evaluate(run := hcbm.load_run(table["key"][0]), data)
    for name in ("sensitivity", "specificity"):
        assert found.scores.loc[name, "value"] == pytest.approx(run.metrics[name])
        summary = hcbm.summarise(table, name).loc[0, "mean":"high"]
        assert summary.tolist() == pytest.approx(found.scores.loc[name].tolist())
    plain = hcbm.evaluate(hcbm.fit(data, hcbm.Recipe("cbm", epochs=2))).images
    assert found.images["ill"].tolist() == pytest.approx(plain["ill"].tolist(), abs=1e-5)


def test_regression_is_cross_validated():
    rng = np.random.default_rng(0)
    data = hcbm.from_tensors(*[features(rng, 20, regression=True) for _ in "abc"])
    found = hcbm.cross_validate(data, hcbm.Recipe("cbm", epochs=2), folds=2)
    value, low, high = found.scores.loc["rmse"]
    errors = found.images["target"] - found.images["prediction"]
    assert low < value == pytest.approx(np.sqrt((errors**2).mean()))
    assert value < high
    assert found.concepts["note"].str.contains("no classes").all()


def test_a_sweeps_interval_covers_its_test_patients_with_or_without_its_store(ours, store):
    table = hcbm.sweep(ours[1], [recipe(), recipe("standard")], seeds=2, workers=1)
    assert table.loc[0, ["test_size", "even_test_size"]].tolist() == [6, 5]

    def widths(function, *arguments, **options):
        row = function(table, *arguments, metric="auc", **options).iloc[0]
        return row["interval"], row["mean"], row["high"] - row["low"]

    seeds, both = widths(hcbm.summarise, interval="seeds"), widths(hcbm.summarise)
    assert (seeds[0], both[0], seeds[1]) == ("seeds", "seeds and test images", both[1])
    one = hcbm.summarise(table[:1], "auc").loc[0, ["mean", "low", "high", "interval"]].tolist()
    alone = hcbm.evaluate(table["key"][0]).scores.loc["auc"]
    assert one == [*map(pytest.approx, alone), "test images"]
    assert widths(hcbm.paired_difference, "cbm", "standard")[0] == "seeds and test images"
    assert hcbm.summarise(table.assign(auc=0.123), "auc")["interval"][0] == "seeds and test size"
    shutil.rmtree(store / "runs")
    assert widths(hcbm.paired_difference, "cbm", "standard")[0] == "seeds and test size"
    assert hcbm.summarise(table, "val_loss")["interval"][0] == "seeds"


def test_the_commands_print_the_scores_and_write_a_row_an_image(ours, tmp_path, capsys):
    table, out = ours[1].source["load"], str(tmp_path / "images.csv")
    options = ["--load", "target=diagnosis", "--folds", "2", "--epochs", "1", "--out", out]
    assert main(["cross-validate", table, "--model", "oracle", *options]) == 0
    printed = capsys.readouterr().out
    assert "60 images in 30 groups, from 2 folds" in printed
    assert main(["evaluate", printed.split()[-1], "--out", out]) == 0  # its own may be replaced
    assert len(pd.read_csv(out)) == 30
    assert main(["evaluate", str(ours[2].path)]) == 0
    assert "auc_within_class_low" in capsys.readouterr().out
    assert main(["evaluate", str(ours[2].path), table, "--out", table]) == 1
