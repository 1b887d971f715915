import numpy as np
import pytest
import torch

from hcbm.sources.shapes.graded import draw_labels, graded_shapes


@pytest.fixture(scope="module")
def data():
    return graded_shapes(images=400)


def rmse(inputs, grades):
    """Of a linear regression."""
    inputs = np.column_stack([inputs, np.ones(len(grades))])
    return np.std(inputs @ np.linalg.lstsq(inputs, grades)[0] - grades)


def test_form(data):
    assert "synthetic" in data.name
    assert data.regression
    assert data.train_share == 0.6
    assert [len(split) for split in data.splits.values()] == [200, 120, 80]
    assert [concept.kind for concept in data.concepts] == ["ordinal"] * 9
    for labels in (data.train.targets, *data.train.concepts.T):
        torch.testing.assert_close(labels.unique(), torch.arange(4.0))
    assert data.test.masks([0]).shape == (1, 9, 64, 64)


def test_seed():
    first, again, other = (graded_shapes(10, seed).fingerprint() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("arguments", [{"images": 9}, {"images": 1e3}, {"seed": -1}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        graded_shapes(**arguments)


def test_concepts_mostly_determine_the_grade():
    kinds, levels, grades = draw_labels(20000, np.random.default_rng(0))
    assert np.bincount(grades) / len(grades) == pytest.approx([0.25] * 4, abs=0.04)
    assert all(0.58 < rmse(column, grades) < 0.9 for column in levels.T)
    assert 0.25 < rmse(levels, grades) < 0.31
    assert np.corrcoef(levels.T).min() > 0.4

    def outcomes(*columns):
        return len(np.unique(np.column_stack(columns), axis=0))

    total, triangles = levels.sum(axis=1), (kinds == "triangle").sum(axis=1)
    assert outcomes(total, grades) > outcomes(total)
    assert outcomes(total, triangles, grades) == outcomes(total, triangles)


def test_every_level_shows_in_its_region(data):
    images, masks = data.train.images(), data.train.masks()
    red, green, blue = images.unbind(1)
    area = masks.sum((2, 3))

    def mean(values, concept):
        return (values * masks[:, concept]).sum((1, 2)) / area[:, concept]

    def contrast(concept):  # relative, between pixels half a stripe's period apart
        both = masks[:, concept] & masks[:, concept].roll(4, 2)
        steps = (images - images.roll(4, 3)).abs().sum(1)
        return (steps * both).sum((1, 2)) / (images.sum(1) * both).sum((1, 2))

    looks = [
        area[:, 0] / area[:, 1].sqrt(),
        area[:, 1].float(),
        mean(blue - green, 2),
        mean(red - green, 3),
        contrast(4),
        mean(red - green, 5),
        mean(blue - green, 6),
        contrast(7),
        contrast(8),
    ]
    for name, look, levels in zip(data.concept_names, looks, data.train.concepts.T, strict=True):
        typical = torch.stack([look[levels == level].nanmedian() for level in range(4)])
        assert (typical.diff() > 0).all(), name
