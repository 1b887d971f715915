"""The data is drawn from normal distributions, so each image's true probabilities are known."""

import shutil
from pathlib import Path

import pytest
import torch

import hcbm
from hcbm.runs.predict import _named
from hcbm.store.migration import FORMAT
from hcbm.support import memory

SAMPLES = Path(__file__).parents[1] / "samples"
QUICK = {"epochs": 6, "lr": 0.01, "batch_size": 64, "dropout": 0}
EVEN, UNEVEN = torch.tensor([1, 1, 1]) / 3, torch.tensor([0.8, 0.15, 0.05])
CENTRES = 1.5 * torch.eye(3)


def drawn(shares, sizes=(1000, 500, 1500), seed=0):
    """Three features tell the class. Each concept is a noisy sign of one of them."""
    source = torch.Generator().manual_seed(seed)
    targets = shares.multinomial(sum(sizes), True, generator=source)
    features = CENTRES[targets] + torch.randn(len(targets), 3, generator=source)
    concepts = true_presences(features).bernoulli(generator=source)
    columns = (column.split(sizes) for column in (features, targets, concepts))
    return hcbm.from_tensors(*zip(*columns, strict=True))


def true_probabilities(features, shares):
    return (features @ CENTRES.T + shares.log()).softmax(dim=1)


def true_presences(features):
    return (3 * features - 3).sigmoid()


@pytest.mark.parametrize(
    ("fields", "size"), [({}, None), ({}, 150), ({"balance_classes": False}, 60)]
)
def test_balanced_training_gets_back_how_common_each_class_is(fields, size):
    data = drawn(UNEVEN, (2000, 1000, 1500))
    run = hcbm.fit(data, hcbm.Recipe("standard", **QUICK | fields), size=size)
    truth, logits = true_probabilities(data.test.images(), UNEVEN), run.predictions.target
    assert (logits.softmax(dim=1) - truth).abs().mean() > 0.1
    assert (run.calibration.probabilities(logits) - truth).abs().mean() < 0.04


def test_a_list_of_one_class_is_as_sure_as_it_is_right():
    data = drawn(EVEN, (500, 3000, 3000))
    run = hcbm.fit(data, hcbm.Recipe("cbm_res", shortlist=1, **QUICK))
    table = _named(run.predictions, run.model, run.calibration)
    answers = run.predictions.target.argmax(dim=1)
    right = (answers == data.test.targets).double().mean().item()
    assert run.predictions.target.softmax(dim=1).amax(dim=1).mean() > right + 0.2
    assert table["probability"].mean() == pytest.approx(right, abs=0.04)
    assert table["class"].tolist() == [data.class_names[answer] for answer in answers]
    why = hcbm.explain(run, data.test.images()[0])
    assert why.probabilities[why.prediction] == pytest.approx(table["probability"][0], abs=1e-4)


def test_a_pcbm_is_as_confident_of_a_concept_as_the_truth_is():
    data = drawn(EVEN)
    run = hcbm.fit(data, hcbm.Recipe("pcbm", **QUICK | {"lr": 0.05}))
    margins, truth = run.predictions.concepts, true_presences(data.test.images())
    assert (margins.sigmoid() - truth).abs().mean() > 0.1
    presences = run.calibration.presences(margins)
    assert (presences - truth).abs().mean() < 0.04

    row = ((margins > 0) & (presences < 0.5)).any(dim=1).nonzero()[0, 0]
    concepts, present = hcbm.explain(run, data.test.images()[row]).concepts, margins[row] > 0
    assert concepts["shown"].tolist() == present.tolist()
    expected = torch.where(present, presences[row], 1 - presences[row])
    assert concepts["confidence"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_another_run_keeps_its_own_probabilities():
    run = hcbm.fit(drawn(EVEN, (100, 10, 10)), hcbm.Recipe("cbm", **QUICK))
    target, concepts = (part.double() for part in run.predictions)
    assert torch.equal(run.calibration.probabilities(target), target.softmax(dim=1))
    assert torch.equal(run.calibration.presences(concepts), concepts.sigmoid())


def test_with_too_few_validation_images_none_is_shown():
    data = drawn(EVEN, (100, 19, 10))
    why = hcbm.explain(hcbm.fit(data, hcbm.Recipe("pcbm", **QUICK)), data.test.images()[0])
    assert why.probabilities.isna().all()
    assert why.concepts["confidence"].isna().all()
    assert str(why).startswith(f"Prediction: {why.prediction}\nNo probability is shown")
    assert "20 validation images" in str(why)


def test_a_subset_calibrates_a_concept_for_the_shares_of_the_whole_data():
    """The concept marks the rarest class, which is a third of a subset."""
    parts = [(part.images(), part.targets) for part in drawn(UNEVEN, (2000,) * 3).splits.values()]
    data = hcbm.from_tensors(*((x, y, (y == 2).float()[:, None]) for x, y in parts))
    run = hcbm.fit(data, hcbm.Recipe("pcbm", **QUICK | {"lr": 0.05}), size=100)
    presences = run.calibration.presences(run.predictions.concepts)
    assert presences.mean().item() == pytest.approx(0.05, abs=0.03)


def test_a_stored_threshold_and_calibration_open_as_they_were():
    run = hcbm.load_run(SAMPLES / "run-v3-threshold")
    assert run.recipe.sensitivity == {"0": 0.9}
    assert run.model.class_shift.nonzero().tolist() == [[0]]
    found = run.calibration.probabilities(run.predictions.target)[0]
    assert found.tolist() == pytest.approx([0.8783, 0.0638, 0.0578], abs=1e-4)


def test_an_older_run_with_a_list_shows_none_and_says_why():
    run = hcbm.load_run(SAMPLES / "run-v2-list")
    assert run.calibration.probabilities(run.predictions.target).isnan().all()
    assert "with a short list it must be calibrated, and an older hcbm" in run.calibration.missing


def test_predict_warns_where_it_leaves_the_probability_blank(tmp_path):
    folder = shutil.copytree(SAMPLES / "run-v3", tmp_path / "run")
    record, _ = memory.read_with_format(folder / "run.json", FORMAT, needs_checksum=True)
    record["recipe"]["balance_classes"] = True
    record["details"].pop("calibration", None)
    memory.keep(folder / "run.json", record, FORMAT)
    with pytest.warns(RuntimeWarning, match="with balanced training it must be calibrated"):
        table = hcbm.predict(folder, SAMPLES / "export-v1" / "test")
    assert table["probability"].isna().all()
    assert table["class"].notna().all()
