from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import hcbm
from hcbm.runs.measure import _copies

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(scope="module")
def sample():
    return hcbm.load_run(SAMPLES / "run-v1"), hcbm.load(SAMPLES / "export-v1")


def test_the_numbers_of_measures_are_pinned(sample):
    """If a change moves these on purpose, raise ``REVISIONS["measure"]``."""
    assert hcbm.leakage(*sample) == pytest.approx({"sis": 1.0, "ctl": 0.0, "icl": 0.119}, abs=0.005)
    assert hcbm.intervene(*sample)["error"].tolist() == pytest.approx(
        [0.9, 0.88, 0.94, 0.92, 0.92, 0.92, 0.92, 0.96, 0.96, 1.0]
    )


def test_copies_of_test_images_do_not_raise_the_leakage():
    source = torch.Generator().manual_seed(0)
    rows = torch.randn(3, 100, 4, generator=source)
    data = hcbm.from_tensors(*[(x, (x[:, 3] > 0).long(), x[:, :2] > 0) for x in rows])
    copied = replace(data, test=data.test.take(torch.arange(100).repeat(4)))
    recipe = hcbm.Recipe("cbm_res", epochs=1)
    plain, found = (hcbm.leakage(hcbm.fit(each, recipe), each) for each in (data, copied))
    assert found == pytest.approx(plain, abs=1e-4)


def test_a_copy_with_a_little_noise_counts_as_a_copy(shapes):
    copies = shapes.test.take(torch.arange(80).repeat(2))
    noise = torch.randint(2, copies.pixels.shape, generator=torch.Generator().manual_seed(0))
    noisy = replace(copies, pixels=copies.pixels ^ noise.byte())
    found = _copies(replace(shapes, test=noisy))
    assert found[80:].all()
    assert found[:80].sum() <= 4  # where copies abound, a few look-alikes go with them
    assert not _copies(shapes).any()


@pytest.fixture(scope="module")
def five():
    return hcbm.concept_shapes(concepts=5, per_class=5)


@pytest.fixture
def linear(five):
    """It always finds the first four concepts, and never the last."""
    layer, head = torch.nn.Conv2d(3, 5, 64), torch.nn.Linear(5, 10)
    for weights in (layer.weight, head.weight, head.bias):
        weights.data = torch.arange(weights.numel()).double().sin().float().view_as(weights) / 100
    layer.bias.data = torch.tensor([2.0, 2, 2, 2, -9])
    return hcbm.adopt(
        five, torch.nn.Sequential(layer, torch.nn.Flatten(), torch.nn.Dropout()), head
    )


def test_locality_has_rows_for_every_attribute(five, linear):
    names = np.array(["big shapes", "stripes"])
    table = hcbm.locality({"a": linear}, five, np.int64(1), steps=np.int64(2), attributes=names)
    assert table.groupby("attribute")["images"].max().to_dict() == {"big shapes": 1, "stripes": 0}
    [masking] = table.query("method == 'masking' and model == 'a' and images > 0").itertuples()
    assert masking.uniform + masking.other_area == pytest.approx(1)


def test_the_numbers_of_locality_are_pinned_even_in_training_mode(five, linear):
    linear.model.train()
    table = hcbm.locality({"a": linear}, five, 2, steps=2, attributes="thick outline")[:5]
    found = [*table["share"][:4], *table.loc[4, ["own_change", "other_change"]]]
    assert found == pytest.approx([0.093, 0.093, 0.383, 0.0803, 0.0068, 0.0014], rel=0.01)
    assert not hcbm.attack_run(linear, five, 1, steps=0).run.model.training
    assert linear.model.training


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.readout.weight.data[0, 0].add_(1e-4),
        lambda model: setattr(model.bottleneck, "kind", "logit"),
    ],
)
def test_an_edited_model_is_not_stored_under_its_run(sample, store, edit):
    run, data = hcbm.load_run(sample[0].path), sample[1]
    edit(run.model)
    with pytest.raises(ValueError, match=r"run\.model has been changed"):
        hcbm.attack_run(run, data, 1)
    with pytest.raises(ValueError, match=r"run\.model has been changed"):
        hcbm.locality({"mine": run}, data)
    assert not list(store.iterdir())
