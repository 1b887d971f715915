import re
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import hcbm
from hcbm.cli import main
from hcbm.data.schema import Schema
from hcbm.models.base import Output
from hcbm.report import findings
from hcbm.report.audit import advice, sections
from hcbm.report.audit import measures as audit
from hcbm.report.audit.document import checked_pages
from hcbm.runs.origin import data_of
from hcbm.sources.export import export

HOSTILE = "<script>alert(1)</script> ![x](//example.invalid/x) {x}"


def report(tmp_path, *arguments, figures=3):
    assert main(["audit", *map(str, arguments), "--out", str(tmp_path / "audit.html")]) == 0
    return checked(tmp_path / "audit.html", figures)


def checked(path, figures):
    page = path.read_text("utf-8")
    assert page.count("<img") == page.count('src="data:image/png') == figures
    assert not re.search(r"<script|<link|href=", page)
    page = re.sub(r'src="[^"]*"', "", page)
    assert not re.search(r"\bnan\b", page)
    return page


@pytest.fixture
def lesions(tmp_path):
    """A table whose folder, files and patients are all called Roe."""
    (folder := tmp_path / "Roe, clinic").mkdir()
    source, rows = torch.Generator().manual_seed(0), []
    for row in range(30):
        pixels = torch.randint(128, (8, 8, 3), generator=source) + 127 * (row % 2)
        Image.fromarray(pixels.byte().numpy()).save(folder / f"Roe-{row}.png")
        labels = {"label": "ab"[row % 2], HOSTILE: int(row % 3 == 0), "ringed": int(row % 5 < 2)}
        split = ("train", "val", "test")[row // 10]
        rows.append({"image": f"Roe-{row}.png", "patient": f"Roe {row}", "split": split} | labels)
    pd.DataFrame(rows).to_csv(folder / "Roe.csv", index=False)
    return folder / "Roe.csv"


def small_backbone(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten())


def test_the_report_holds_nothing_of_the_users_and_the_second_page_does(lesions, tmp_path):
    data = hcbm.load(lesions)
    data = replace(data, warnings=["Jane Roe has two ages."], notes=["Left out: John Roe."])
    recipe = hcbm.Recipe("cbm", backbone=small_backbone(), image_size=32, epochs=2)
    path = hcbm.audit(data, [hcbm.fit(data, recipe)], tmp_path / "a.html", images=1)
    page, second = checked(path, 3), checked(tmp_path / "a-examples.html", 2)
    assert "Roe" not in page
    assert re.findall('alt="([^"]*)"', page) == [
        "Scores", "Confusion matrix", "Error against the number of corrections",
    ]  # fmt: skip
    assert "warnings from reading the data (1)" in page
    assert "Mend" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; ![x](//example.invalid/x) {x}</td>" in page
    for phrase in ("better than guessing", "correcting every concept", "SIS", "Proved"):
        assert phrase in page
    for phrase in ("holds images from your data", "Jane Roe", "John Roe", "Saliency maps"):
        assert phrase in second
    assert checked_pages(path, []) == [path, tmp_path / "a-examples.html"]  # so it can be repeated


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"backbone": "resnet18", "weights": "/Roe/a, b.pt"}, "backbone=resnet18, weights=…"),
        ({"backbone": "/Roe/encoder"}, "backbone=…"),
        ({"backbone": "facebook/dinov2-small"}, "backbone=facebook/dinov2-small"),
    ],
)
def test_a_recipe_is_listed_without_its_paths(fields, text):
    assert sections._without_paths(hcbm.Recipe("cbm", **fields)) == f"cbm({text})"


@pytest.mark.parametrize("name", ["a.html", "a-examples.html"])
def test_neither_page_replaces_a_users_file(name, shapes, tmp_path, store):
    (tmp_path / name).write_text("Mine")
    with pytest.raises(ValueError, match=f"{name} exists"):
        hcbm.audit(shapes, out=tmp_path / "a.html")
    assert not list(store.iterdir())


def test_a_module_is_trained_on_files_and_too_few_images_leave_out_the_short_list(lesions):
    options = {"backbone": small_backbone(), "weights": None}
    named, note = audit.train_models(hcbm.load(lesions), None, 1, 1, **options)
    assert [model for model, _ in named] == [
        "Standard", "CBM", "CBM-Res", "CBM-Skip", "Independent CBM", "Independent hard CBM",
    ]  # fmt: skip
    assert "short list is left out. A short list needs 100 validation images" in note


@pytest.mark.parametrize("finetune", [False, True])
def test_backbones_that_differ_only_in_their_weights_get_two_names(lesions, finetune):
    data = hcbm.load(lesions)

    def fit(weights, seed):
        fields = {"backbone": small_backbone(weights), "image_size": 32, "finetune": finetune}
        return hcbm.fit(data, hcbm.Recipe("cbm", epochs=1, **fields), seed=seed)

    runs = [fit(0, seed=0), fit(1, seed=1), fit(1, seed=0), fit(0, seed=1)]
    named, _ = audit.name_runs([*runs, runs[0]], data)
    assert [model for model, _ in named] == ["CBM", "CBM #2", "CBM #2", "CBM"]
    assert [run.key for _, run in named] == [run.key for run in runs]


@pytest.mark.parametrize(("wrong", "better"), [(15, False), (4, True)])
def test_a_concept_beats_guessing_only_beyond_the_luck_of_the_test_images(wrong, better):
    source, labels = torch.Generator().manual_seed(0), (torch.arange(32) // 2 % 2.0)[:, None]
    splits = [(torch.randn(32, 2, generator=source), torch.arange(32) % 2, labels) for _ in "abc"]
    data, logits = hcbm.from_tensors(*splits), 2 * labels - 1
    logits[:wrong] *= -1
    run = SimpleNamespace(schema=Schema.of(data), predictions=Output(None, logits))
    [row] = audit.concept_errors([run], data).to_dict("records")
    assert (row["error"], row["guess"], row["better"]) == (wrong / 32, 0.5, better)


def test_one_seed_with_an_rmse_just_under_guessing_is_not_ready(graded):
    table = scores(val_error=[0.2, 0.1, 0.4, 0.3], accuracy=[0] * 4, rmse=0.99)
    [sentence] = advice.on_models(table.assign(beats_guessing=False), graded, {"rmse": 1.0})
    assert sentence.startswith("**No model is ready")
    assert (
        "use CBM-Res" in advice.on_models(table.assign(beats_guessing=True), graded, {"rmse": 1})[0]
    )


@pytest.fixture(scope="module")
def graded():
    return hcbm.graded_shapes(100)


@pytest.mark.slow
def test_the_command_trains_and_audits_every_model(lesions, tmp_path):
    page = report(tmp_path, lesions, "--epochs", 1, "--seeds", 1, "--images", 1)
    assert "Roe" not in page
    assert "The model with a short list is left out" in page
    assert page.count("(complete)") == 7


@pytest.mark.slow
def test_stored_runs_on_a_numeric_target_are_audited_without_training(graded, tmp_path, store):
    keys = [hcbm.fit(graded, hcbm.Recipe("cbm", epochs=epochs)).key for epochs in (1, 2)]
    page = report(tmp_path, "--runs", *keys, figures=2)
    assert len(list(store.glob("runs/*"))) == 2
    for phrase in ("CBM #2", "an RMSE of", "left out for a numeric target"):
        assert phrase in page


def test_moved_data_is_read_with_its_runs_options(tmp_path):
    export(hcbm.concept_shapes(concepts=5, per_class=5), tmp_path / "old")
    data = hcbm.load(tmp_path / "old" / "labels.csv", concepts=["stripes"])
    run = hcbm.fit(data, hcbm.Recipe("oracle", epochs=1))
    moved = (tmp_path / "old").rename(tmp_path / "new") / "labels.csv"
    assert data_of(run, moved).fingerprint() == data.fingerprint()


def test_generated_pixels_may_differ_only_if_another_processor_drew_them(monkeypatch):
    data = hcbm.concept_shapes(concepts=5, per_class=5)
    data.train.pixels[0, 9, 9, 0] ^= 1  # as another processor might round it
    run = hcbm.fit(data, hcbm.Recipe("cbm", epochs=1))
    with pytest.raises(ValueError, match="differ from these"):
        hcbm.intervene(run, data_of(run))

    monkeypatch.setattr("hcbm.sources.shapes.generate.hardware", lambda _: "Another processor")
    with pytest.warns(RuntimeWarning, match="another processor"):
        curve = hcbm.intervene(run, data_of(run))
    pd.testing.assert_frame_equal(curve, hcbm.intervene(run, data))
    with pytest.raises(ValueError, match="differ from these"):
        hcbm.intervene(run, hcbm.concept_shapes(concepts=5, per_class=5, seed=1))
    edited = data_of(run)
    edited.test.concepts[0] = 1 - edited.test.concepts[0]
    with pytest.raises(ValueError, match="differ from these"):
        hcbm.intervene(run, edited)


def test_bad_input_gets_one_line(tmp_path, capsys, fitted):
    run = str(fitted("cbm", epochs=1).path)
    assert main(["audit", "--runs", run, "--epochs", "3", "--out", str(tmp_path / "a")]) == 1
    assert "hcbm: error: epochs is for training" in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


def test_data_and_runs_without_concepts_are_refused(shapes, fitted):
    with pytest.raises(ValueError, match="no concepts to audit"):
        audit.train_models(shapes.with_concepts([]), None, 1, 1)
    with pytest.raises(ValueError, match="needs a run of a model with concepts"):
        audit.name_runs([fitted("standard", epochs=1)], shapes)


def test_a_diverged_run_is_counted_and_never_advised(shapes, fitted):
    with pytest.warns(RuntimeWarning, match="diverged"):
        runs = [fitted("cbm", epochs=1), fitted("cbm_res", epochs=1, lr=1e6)]
    with pytest.warns(RuntimeWarning, match="oracles or bare encoders: 1"):
        by_seed, _ = audit.name_runs([*runs, fitted("oracle", epochs=1)], shapes)
    table = audit.measure_runs(by_seed, shapes)
    assert advice.choose(table) == ("CBM", "CBM")
    assert "because they diverged: 1" in findings.seeds_note(table)


def test_guessing_gives_the_commonest_values(shapes):
    train = replace(shapes.train, targets=shapes.train.targets.clamp(min=3))
    guess = audit.guessing(replace(shapes, train=train))
    commonest = (train.concepts.mean(dim=0) > 0.5).float()
    right = (shapes.test.concepts == commonest).float().mean().item()
    assert (guess["accuracy"], guess["concept_accuracy"]) == pytest.approx((0.1, right))


def scores(**columns):
    models = ["standard", "cbm_res", "cbm", "independent"]
    table = pd.DataFrame({"model": models, "seed": 0, "status": "complete"} | columns)
    table["recalls"] = [[accuracy] * 10 for accuracy in table["accuracy"]]
    return table.assign(explains=[False, True, True, True], hybrid=[False, True, False, False])


def test_the_advice_is_chosen_on_validation_images_alone(shapes):
    table = scores(val_error=[0.2, 0.1, 0.4, 0.3], accuracy=[0.9, 0.8, 0.7, 0.6])
    first, _, second = advice.on_models(table, shapes, {"accuracy": 0.1})
    assert "use CBM-Res" in first
    assert "80.0% (69.6 to 88.1)" in first  # Clopper and Pearson's, for 64 of 80
    assert "the independent CBM is the best" in second
    assert advice.on_models(table, shapes, {"accuracy": 0.75})[0].startswith("**No model is ready")


@pytest.mark.parametrize(
    ("error", "share", "phrase"),
    [
        (0.11, 0.9, "binds, use CBM-Res.** On 50% of the test images"),
        (0.11, 0.7, "binding explanation: its list has one class on only 70%"),
        (0.15, 0.9, "binding explanation: it trails the best model by 5.0"),
    ],
)
def test_a_short_list_is_advised_only_if_it_binds_and_costs_little(shapes, error, share, phrase):
    table = scores(val_error=[0.1, error, 0.4, 0.3], accuracy=[0.9, 0.8, 0.7, 0.6])
    table.loc[1, ["val_certified", "certified"]] = share, 0.5
    [sentence] = advice.on_short_lists(table, shapes)
    assert phrase in sentence


def rare_class():
    """Features in which the rare class overlaps the common one."""
    source, splits = torch.Generator().manual_seed(0), []
    for count in (600, 300, 300):
        targets = (torch.arange(count) % 10 == 0).long()
        features = torch.randn(count, 4, generator=source) + targets[:, None]
        splits.append((features, targets, (features[:, :2] > 0.5).float()))
    return hcbm.from_tensors(*splits, class_names=["nevus", "melanoma"])


@pytest.mark.slow
def test_uneven_classes_are_trained_with_balance_and_a_missed_class_is_named(tmp_path):
    data = rare_class()
    plain = hcbm.fit(data, hcbm.Recipe("cbm", epochs=2, balance_classes=False))
    opening = checked(hcbm.audit(data, [plain], tmp_path / "a.html"), 3).partition("<h2>")[0]
    assert "No model is ready" in opening
    assert "often misses melanoma" in opening

    page = checked(hcbm.audit(data, out=tmp_path / "b.html", seeds=1, epochs=3), 3)
    assert "a balanced accuracy of" in page
    assert page.count("balance_classes=True") == 7
    assert "<td>melanoma</td>\n<td>60 (10.0%)</td>" in page
