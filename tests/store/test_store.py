import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import hcbm
from hcbm import Recipe
from hcbm.store import saving as module
from hcbm.store.saving import run_key

QUICK = Recipe("cbm", epochs=1)
SAMPLES = Path(__file__).parents[1] / "samples"


def test_keys_are_stable_and_tell_runs_apart():
    key = run_key("data", Recipe("cbm").resolved(), 50, 0)
    assert key == "9c49b5184daed26a68d3"  # a change here orphans every user's stored runs
    assert key == run_key("data", Recipe("cbm", concept_weight=10, lr=0.001).resolved(), 50, 0)
    others = [
        run_key("other", Recipe("cbm").resolved(), 50, 0),
        run_key("data", Recipe("scm").resolved(), 50, 0),
        run_key("data", Recipe("cbm", keep="best_loss").resolved(), 50, 0),
        run_key("data", Recipe("cbm").resolved(), None, 0),
        run_key("data", Recipe("cbm").resolved(), 50, 1),
    ]
    assert len({key, *others}) == 6


def test_fingerprints_are_stable():
    stored = hcbm.load_run(SAMPLES / "run-v1")
    data = hcbm.load(SAMPLES / "export-v1")
    assert run_key(data.fingerprint(), stored.recipe, stored.size, stored.seed) == stored.key


def test_a_run_of_format_1_opens_and_predicts_as_it_did():
    run = hcbm.load_run(SAMPLES / "run-v1")
    test = hcbm.load(SAMPLES / "export-v1").test
    assert (run.recipe.model, run.status, len(run.history)) == ("cbm_res", "complete", 2)
    torch.testing.assert_close(run.model(test.images()), run.predictions, atol=1e-4, rtol=0)


def test_a_run_of_format_1_gets_the_newer_scores_from_its_predictions(store):
    data = hcbm.load(SAMPLES / "export-v1")
    sample = hcbm.load_run(SAMPLES / "run-v1")
    with pytest.raises(KeyError, match=r"needs this older run's test labels: hcbm.fit"):
        sample.metrics["auc"]  # it does not say where its data is
    shutil.copytree(sample.path, store / "runs" / sample.key)
    run = hcbm.fit(data, sample.recipe, sample.size, sample.seed)
    assert run.details == sample.details
    assert run.metrics["balanced_accuracy"] == pytest.approx(run.metrics["accuracy"])

    found = hcbm.load_run(sample.key)
    found._record["details"]["source"] = data.source
    assert found.metrics["auc"] == run.metrics["auc"]


def test_a_run_of_format_2_opens_and_predicts_as_it_did():
    class Small(hcbm.Model):
        def __init__(self, design, width):
            super().__init__(design)
            self.concept_layer = torch.nn.Linear(design.features, design.concepts + width)
            self.head = torch.nn.Linear(design.concepts + width, design.outputs)

        def read(self, features):
            both = self.concept_layer(features.final)
            return hcbm.Encoding(both[:, :2], both[:, 2:])

        def decide(self, concepts, side):
            return self.head(torch.cat([concepts, side], -1))

    run = hcbm.load_run(SAMPLES / "run-v2", model=Small)
    assert (run.recipe.options, run.status) == ({"width": 1}, "complete")
    torch.testing.assert_close(run.model(torch.eye(4)), run.predictions, atol=1e-5, rtol=0)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors", "predictions.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, flip_a_byte, lambda path: path.write_text("[]")])
def test_a_damaged_run_is_named_and_redone(shapes, name, damage):
    run = hcbm.fit(shapes, QUICK, 2)
    damage(run.path / name)
    with pytest.warns(RuntimeWarning, match=f"{run.key} is damaged: {name}"):
        assert hcbm.fit(shapes, QUICK, 2).metrics == run.metrics


def test_a_run_in_anothers_folder_is_noticed(shapes):
    first, second = (hcbm.fit(shapes, QUICK, 2, seed) for seed in (0, 1))
    shutil.copytree(second.path, first.path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"predictions\.safetensors has changed"):
        _ = first.predictions
    with pytest.warns(RuntimeWarning, match=f"it holds the run {second.key}"):
        assert hcbm.fit(shapes, QUICK, 2).metrics == first.metrics


def test_a_newer_format_is_refused_and_left_alone(shapes):
    file = hcbm.fit(shapes, QUICK, 2).path / "run.json"
    file.write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 99; upgrade"):
        hcbm.fit(shapes, QUICK, 2)
    assert json.loads(file.read_text()) == {"format": 99}


@pytest.mark.parametrize(
    ("error", "message"),
    [(KeyboardInterrupt(), None), (OSError(errno.ENOSPC, "No space"), "the disk is full")],
)
def test_a_write_that_is_cut_off_leaves_nothing(shapes, store, monkeypatch, error, message):
    write = Path.write_bytes

    def failing(path, content):
        if b'"checksum"' in content:
            raise error
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", failing)
    with pytest.raises(type(error), match=message):
        hcbm.fit(shapes, QUICK, 2)
    assert not list((store / "runs").iterdir())


def test_losing_the_race_to_store_a_run_is_harmless(shapes, store, monkeypatch):
    first = hcbm.fit(shapes, QUICK, 2)
    monkeypatch.setattr(module, "find", lambda *_: None)
    assert hcbm.fit(shapes, QUICK, 2).details == first.details
    assert list((store / "runs").iterdir()) == [first.path]


def test_an_unusable_store_is_found_before_training(shapes, tmp_path, monkeypatch, trained):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HCBM_HOME", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"cannot store results in .*HCBM_HOME"):
        hcbm.fit(shapes, QUICK, 2)
    assert not trained
