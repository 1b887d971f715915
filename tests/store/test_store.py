import errno
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import hcbm
from hcbm import Recipe
from hcbm.models.base import Encoding, Output
from hcbm.store import probe
from hcbm.store import saving as module
from hcbm.store.saving import run_key
from hcbm.support import memory
from hcbm.support.files import digest

QUICK = Recipe("cbm", epochs=1)
ROWS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(scope="module")
def data():
    return hcbm.from_tensors(*[(x, (x[:, 0] > 0).long(), x[:, :2] > 0) for x in ROWS.chunk(3)])


def test_keys_are_stable_and_tell_runs_apart():
    def key(data="data", model="cbm", size=50, seed=0, **fields):
        return run_key(data, Recipe.paper(model, **fields).resolved(), size, seed)

    assert key() == "9c49b5184daed26a68d3"  # a change here orphans every user's stored runs
    assert key() == key(concept_weight=10, lr=0.001)
    others = key("other"), key(model="scm"), key(keep="best_loss"), key(size=None), key(seed=1)
    assert len({key(), *others}) == 6


def test_only_the_methods_that_were_revised_have_new_keys():
    def is_as_before(**fields):
        recipe = Recipe.paper("cbm", **fields).resolved()
        return run_key("data", recipe, 50, 0) == digest([1, "data", "cbm", recipe.keyed(), 50, 0])

    assert is_as_before(regime="independent")
    assert is_as_before(bottleneck="logit")
    assert not is_as_before(regime="independent", bottleneck="logit")
    assert not is_as_before(shortlist=0.01)


def test_the_size_of_corrections_is_stored_from_training_images(data):
    run = hcbm.fit(data, Recipe("cbm", bottleneck="logit", epochs=1))
    expected = run.model(data.train.images()).concepts
    torch.testing.assert_close(run.usual.sort(dim=0).values, expected.sort(dim=0).values)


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
    assert "auc" not in sample.metrics
    shutil.copytree(sample.path, store / "runs" / sample.key)
    run = hcbm.fit(data, sample.recipe, sample.size, sample.seed)
    assert run.details == sample.details
    assert run.metrics["balanced_accuracy"] == pytest.approx(run.metrics["accuracy"])
    assert hcbm.load_run(sample.key, data=data).metrics == run.metrics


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


class Reversed(Small):
    def decide(self, concepts, side):
        return -super().decide(concepts, side)


class Penalised(Small):
    def loss(self, batch):
        return super().loss(batch) + self.head.weight.abs().sum()


def small(kind=Small):
    return Recipe(kind, options={"width": 1}, epochs=1)


def test_a_run_of_format_2_opens_and_predicts_as_it_did():
    run = hcbm.load_run(SAMPLES / "run-v2", model=Small)
    assert (run.recipe.options, run.status) == ({"width": 1}, "complete")
    torch.testing.assert_close(run.model(torch.eye(4)), run.predictions, atol=1e-5, rtol=0)


def test_a_run_of_format_3_opens_and_passes_its_probe():
    run, test = hcbm.load_run(SAMPLES / "run-v3"), hcbm.load(SAMPLES / "export-v1").test
    assert (run.path / "probe.safetensors").exists()
    torch.testing.assert_close(run.model(test.images()), run.predictions, atol=1e-4, rtol=0)


def as_format_2(run, **predictions):
    """Without the probe, and without the mark of a hard bottleneck that format 1 also lacks."""
    record, _ = memory.read_with_format(run.path / "run.json", 3)
    del record["files"]["probe.safetensors"]
    if predictions:
        content = safetensors.torch.save(predictions)
        (run.path / "predictions.safetensors").write_bytes(content)
        listing = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        record["files"]["predictions.safetensors"] = listing
    memory.keep(run.path / "run.json", record, 2)


def test_an_old_hard_bottleneck_still_rounds_each_level_by_itself(data):
    run = hcbm.fit(data, Recipe("cbm", bottleneck="hard", epochs=1))
    assert run.model.bottleneck.as_shown
    as_format_2(run)
    assert not hcbm.load_run(run.key).model.bottleneck.as_shown


def test_an_old_run_whose_outputs_are_not_finite_is_not_complete(data):
    as_format_2(hcbm.fit(data, QUICK), target=torch.full((20, 2), torch.nan))
    with pytest.warns(RuntimeWarning, match="diverged"):
        run = hcbm.fit(data, QUICK)
    assert run.status == "diverged"
    assert torch.tensor(list(run.metrics.values())).isnan().all()


class Centred(Small):
    centre = 0

    def before_training(self, batch):
        self.centre = batch.inputs.final.amax(dim=0)

    def read(self, features):
        return super().read(features._replace(final=features.final - self.centre))


class ByBatch(Small):
    def read(self, features):
        return super().read(features._replace(final=features.final - features.final.mean(dim=0)))


@pytest.mark.parametrize("kind", [Centred, ByBatch])
def test_a_run_that_cannot_give_its_predictions_again_is_not_stored(data, store, kind):
    with pytest.raises(ValueError, match=r"does not give its own predictions.*register_buffer"):
        hcbm.fit(data, small(kind))
    assert not list((store / "runs").iterdir())


def test_edited_code_opens_a_run_only_if_it_gives_the_same_outputs(data):
    run = hcbm.fit(data, small())
    assert torch.equal(hcbm.load_run(run.key, Penalised).model(ROWS).target, run.model(ROWS).target)
    with pytest.raises(ValueError, match="does not give the stored outputs"):
        _ = hcbm.load_run(run.key, Reversed).model


def test_with_no_probe_edited_code_is_checked_on_the_runs_data(data):
    as_format_2(run := hcbm.fit(data, small()))
    assert hcbm.load_run(run.key, Small).model
    with pytest.raises(ValueError, match="Give load_run its data="):
        _ = hcbm.load_run(run.key, Penalised).model
    assert hcbm.load_run(run.key, Penalised, data=data).model
    with pytest.raises(ValueError, match="does not give the stored outputs"):
        _ = hcbm.load_run(run.key, Reversed, data=data).model
    with pytest.raises(ValueError, match="other data"):
        hcbm.load_run(run.key, Small, data=data.with_concepts([0]))


def test_rounding_that_flips_a_hard_concept_raises_no_alarm(data):
    model = hcbm.fit(data, Recipe("cbm", bottleneck="hard", epochs=1)).model
    nudge = torch.full((4, 2), 1e-6)
    stored = Output(model.classify(nudge, None), nudge)
    assert not torch.allclose(model(Encoding(-nudge)).target, stored.target, atol=0.01)
    model.read = lambda _: Encoding(-nudge)
    assert probe.gives(model, ROWS[:4], stored, probe.ON_PROBE)
    model.read = lambda _: Encoding(nudge - 0.01)
    assert not probe.gives(model, ROWS[:4], stored, probe.ON_PROBE)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors", "predictions.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, flip_a_byte, lambda path: path.write_text("[]")])
def test_a_damaged_run_is_named_and_redone(data, name, damage):
    run = hcbm.fit(data, QUICK, 2)
    damage(run.path / name)
    with pytest.warns(RuntimeWarning, match=f"{run.key} is damaged: {name}"):
        assert hcbm.fit(data, QUICK, 2).metrics == run.metrics


def test_a_run_in_anothers_folder_is_noticed(data):
    first, second = (hcbm.fit(data, QUICK, 2, seed) for seed in (0, 1))
    shutil.copytree(second.path, first.path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"predictions\.safetensors has changed"):
        _ = first.predictions
    with pytest.warns(RuntimeWarning, match=f"it holds the run {second.key}"):
        assert hcbm.fit(data, QUICK, 2).metrics == first.metrics


def test_a_newer_format_is_refused_and_left_alone(data):
    file = hcbm.fit(data, QUICK, 2).path / "run.json"
    file.write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 99; upgrade"):
        hcbm.fit(data, QUICK, 2)
    assert json.loads(file.read_text()) == {"format": 99}


@pytest.mark.parametrize(
    ("error", "message"),
    [(KeyboardInterrupt(), None), (OSError(errno.ENOSPC, "No space"), "the disk is full")],
)
def test_a_write_that_is_cut_off_leaves_nothing(data, store, monkeypatch, error, message):
    write = Path.write_bytes

    def failing(path, content):
        if b'"checksum"' in content:
            raise error
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", failing)
    with pytest.raises(type(error), match=message):
        hcbm.fit(data, QUICK, 2)
    assert not list((store / "runs").iterdir())


def test_losing_the_race_to_store_a_run_is_harmless(data, store, monkeypatch):
    first = hcbm.fit(data, QUICK, 2)
    monkeypatch.setattr(module, "find", lambda *_: None)
    assert hcbm.fit(data, QUICK, 2).details == first.details
    assert list((store / "runs").iterdir()) == [first.path]


def test_an_unusable_store_is_found_before_training(data, tmp_path, monkeypatch, trained):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HCBM_HOME", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"cannot store results in .*HCBM_HOME"):
        hcbm.fit(data, QUICK, 2)
    assert not trained
