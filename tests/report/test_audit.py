import re
from dataclasses import replace

import pandas as pd
import pytest
import torch

import hcbm
from hcbm.cli import main
from hcbm.report import findings
from hcbm.report.audit import advice
from hcbm.report.audit import measures as audit
from hcbm.runs.origin import data_of
from hcbm.sources.export import export

HOSTILE = "<script>alert(1)</script> ![x](//example.invalid/x) {x}"


def report(tmp_path, *arguments, figures=5):
    assert main(["audit", *map(str, arguments), "--out", str(tmp_path / "audit.html")]) == 0
    return checked(tmp_path / "audit.html", figures)


def checked(path, figures):
    page = path.read_text("utf-8")
    assert page.count("<img") == page.count('src="data:image/png') == figures
    assert not re.search(r"<script|<link|href=", page)
    page = re.sub(r'src="[^"]*"', "", page)
    assert not re.search(r"\bnan\b", page)
    return page


def test_a_users_table_gets_a_whole_report_and_its_text_stays_text(tmp_path):
    export(hcbm.concept_shapes(concepts=5, per_class=20), tmp_path / "my, data")
    (tmp_path / "my, data" / "dataset.json").unlink()
    path = tmp_path / "my, data" / "labels.csv"
    table = pd.read_csv(path).rename(columns={"stripes": HOSTILE})
    table.loc[::7, "big shapes"] = None
    table.to_csv(path, index=False)
    page = report(tmp_path, path, "--epochs", 2, "--seeds", 1, "--images", 4)
    assert "&lt;script&gt;alert(1)&lt;/script&gt; ![x](//example.invalid/x) {x}</td>" in page
    for phrase in ("attributes better than guessing", "correcting every concept", "SIS", "Proved"):
        assert phrase in page


def test_stored_runs_on_a_numeric_target_are_audited_without_training(tmp_path, store):
    data = hcbm.graded_shapes(100)
    keys = [hcbm.fit(data, hcbm.Recipe("cbm", epochs=epochs)).key for epochs in (1, 2)]
    page = report(tmp_path, "--runs", *keys, figures=4)
    assert len(list(store.glob("runs/*"))) == 2
    for phrase in ("synthetic", "CBM #2", "an RMSE of", "left out for a numeric target"):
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
        by_seed = audit.name_runs([*runs, fitted("oracle", epochs=1)], shapes)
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


def test_uneven_classes_are_trained_with_balance_and_a_missed_class_is_named(tmp_path):
    data = replace(rare_class(), warnings=["Give group='lesion_id'."])
    plain = hcbm.fit(data, hcbm.Recipe("cbm", epochs=2, head_width=16))
    opening = checked(hcbm.audit(data, [plain], tmp_path / "a.html"), 3).partition("<h2>")[0]
    assert "No model is ready" in opening
    assert "often misses melanoma" in opening
    assert "Give group='lesion_id'." in opening

    page = checked(hcbm.audit(data, out=tmp_path / "b.html", seeds=1, epochs=10), 3)
    assert "a balanced accuracy of" in page
    assert page.count("balance_classes=True") == 7
    assert "<td>melanoma</td>\n<td>60 (10.0%)</td>" in page
