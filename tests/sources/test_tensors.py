import pytest
import torch
from torch.utils.data import TensorDataset

import hcbm

TARGETS, CONCEPTS = torch.arange(6) % 2, torch.eye(6)[:, :2]
IMAGES = torch.rand(6, 3, 4, 5, generator=torch.Generator().manual_seed(0))


def made(*split, **names):
    return hcbm.from_tensors(split, split, split, **names)


def test_tensors_and_datasets_give_back_the_same_images_and_labels(shapes):
    splits = [(s.images(), s.targets, s.concepts) for s in shapes.splits.values()]
    names = {"class_names": shapes.class_names, "concept_names": shapes.concept_names}
    data = hcbm.from_tensors(*splits, **names)
    assert torch.equal(data.val.pixels, shapes.val.pixels)
    assert data.concepts == shapes.concepts
    sets = [TensorDataset((255 * x).round().byte(), y, c.bool()) for x, y, c in splits]
    assert hcbm.from_tensors(*sets, **names).fingerprint() == data.fingerprint()


def test_ready_features_train_and_refuse_what_needs_images():
    features = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
    data = made(features, (features[:, 0] > 0).long(), features[:, :2] > 0)
    run = hcbm.load_run(hcbm.fit(data, hcbm.Recipe("cbm_res", epochs=5)).key)
    assert run.metrics["accuracy"] > 0.9
    torch.testing.assert_close(run.model(features), run.predictions)
    with pytest.raises(ValueError, match=r"reads ready features \(N x 5\), not images"):
        hcbm.attack(run.model, IMAGES, TARGETS)
    with pytest.raises(ValueError, match="holds ready features"):
        hcbm.fit(data, hcbm.Recipe("cbm", backbone="resnet18"))


def test_each_column_gets_its_kind():
    labels = torch.tensor([[1, 0, 1, 2, 0.5], [0, 1, torch.nan, 0, 1]]).repeat(3, 1)
    data = made(IMAGES, TARGETS, labels, concept_names=["a: x", "a: y", "b", "c", "d"])
    kinds = ["categorical", "categorical", "binary", "ordinal", "continuous"]
    assert [concept.kind for concept in data.concepts] == kinds
    assert made(IMAGES[:, :1], TARGETS).train.images().shape == (6, 3, 4, 5)


def test_what_may_be_misread_draws_a_warning():
    with pytest.warns(UserWarning, match="Float targets mean regression"):
        assert made(IMAGES, TARGETS.float(), CONCEPTS).regression
    with pytest.warns(UserWarning, match="holds -1"):
        made(IMAGES, TARGETS, 2 * CONCEPTS - 1)


def test_rounding_may_put_a_pixel_just_outside_its_range():
    images = IMAGES.clone()
    images[0, 0, 0, :2] = torch.tensor([-3e-8, 1 + 1e-7])
    assert made(images, TARGETS).train.pixels[0, 0, :2, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("split", "names", "message"),
    [
        ((IMAGES - 0.5, TARGETS, CONCEPTS), {}, r"floats in \[0, 1\]"),
        ((IMAGES.movedim(1, -1), TARGETS, CONCEPTS), {}, r"not \(6, 4, 5, 3\)"),
        ((IMAGES, TARGETS[:5], CONCEPTS), {}, "N images, N targets"),
        ((IMAGES, CONCEPTS, TARGETS), {}, "N images, N targets"),
        ((IMAGES, TARGETS - 1, CONCEPTS), {}, "from 0 to"),
        ((IMAGES, TARGETS + 1, CONCEPTS), {"class_names": ["a", "b"]}, "from 0 to 1, not 1 to 2"),
        ((IMAGES, TARGETS, CONCEPTS), {"concept_names": ["a"]}, "2 different names"),
        ((torch.full((6, 2), torch.nan), TARGETS, CONCEPTS), {}, "NaN"),
    ],
)
def test_bad_tensors_are_named(split, names, message):
    with pytest.raises(ValueError, match=message):
        made(*split, **names)
