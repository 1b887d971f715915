import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import hcbm
from hcbm.runs.origin import data_of
from hcbm.sources.load import reopen
from hcbm.sources.shapes import definition

CODES = np.array(list(product((0, 1), repeat=5)))
HALF = np.full((10, 5), 0.5)


def brightest(split, masks):
    """Each image's background at the top and at the bottom, away from stripes and the frame."""
    halves = (split.pixels[:, None] * masks[..., None]).flatten(2, 3)
    return halves.amax(dim=2).float()


def shown_classes(split, plain, classes):
    """Whose colour each background has, worked out from the pixels of a set with none."""
    free = ~plain.masks()[:, [1]]
    free[..., 32:, :] = False
    tint = 3 * brightest(split, free)[:, 0] - 2 * brightest(plain, free)[:, 0]
    distances = torch.cdist(tint, torch.tensor(definition.CLASS_COLOURS[:classes]).float())
    assert distances.amin(dim=1).max() < 3
    return distances.argmin(dim=1)


def test_the_default_set_keeps_its_name_and_source_and_its_own_matrix_draws_it():
    data = hcbm.concept_shapes(per_class=5)
    assert data.name == "ConceptShapes (10 classes, 9 concepts, s = 0.98)"
    assert data.source["concept_shapes"] == [10, 9, 0.98, 5, 0]
    same = hcbm.concept_shapes(per_class=5, probabilities=data.concept_rates)
    assert same.fingerprint() == data.fingerprint()


def test_own_probabilities_set_the_shape_the_labels_and_the_ceiling():
    data = hcbm.concept_shapes(probabilities=CODES[:15], per_class=5)
    assert (len(data.class_names), len(data.concepts)) == (15, 5)
    assert data.train.concepts.tolist() == CODES[data.train.targets].tolist()
    assert hcbm.bayes_ceiling(data) == pytest.approx(1)

    named = pd.DataFrame(HALF, columns=data.concept_names)
    named.iloc[0, 0] = 0.9  # class 0 wins where the concept is present, and any other elsewhere
    data = hcbm.concept_shapes(probabilities=named, per_class=5)
    assert hcbm.bayes_ceiling(data) == pytest.approx((0.9 + 0.5) / 10)


def test_noise_flips_that_share_of_training_and_validation_labels_and_nothing_else():
    clean, noisy = (hcbm.concept_shapes(per_class=10, label_noise=share) for share in (0, 0.2))
    for name, share in {"train": 0.2, "val": 0.2, "test": 0}.items():
        before, after = clean.splits[name], noisy.splits[name]
        assert (before.concepts != after.concepts).double().mean() == pytest.approx(share)
        assert torch.equal(before.pixels, after.pixels)
        assert torch.equal(before.masks(), after.masks())
    assert hcbm.bayes_ceiling(noisy) == hcbm.bayes_ceiling(clean)


@pytest.mark.parametrize(("classes", "concepts"), [(10, 9), (21, 5)])
def test_a_shortcut_has_its_chance_in_each_split_and_changes_only_the_background(classes, concepts):
    plain = hcbm.concept_shapes(classes, concepts, per_class=30)
    data = hcbm.concept_shapes(classes, concepts, per_class=30, shortcut=(0.7, 1, 0))
    for name, slack, chance in (("train", 0.1, 0.7), ("val", 0, 1), ("test", 0, 0)):
        before, after = plain.splits[name], data.splits[name]
        own = shown_classes(after, before, classes) == after.targets
        assert own.double().mean() == pytest.approx(chance, abs=slack)
        assert torch.equal(before.concepts, after.concepts)
        assert torch.equal(masks := before.masks(), after.masks())
        assert torch.equal(before.pixels[masks[:, 2]], after.pixels[masks[:, 2]])  # the faces


def test_under_any_tint_the_background_concepts_show_and_top_differs_from_bottom():
    coin = np.full((21, 9), 0.5)
    train = hcbm.concept_shapes(probabilities=coin, per_class=30, shortcut=1).train
    halves = brightest(train, train.masks()[:, 5:7])
    assert torch.equal(halves[..., 1] < 100, train.concepts[:, 5:7] == 1)  # little green
    upright, turned = halves.flatten(1), halves.flip(1).flatten(1)
    assert torch.cdist(upright, turned).min() > 20


def test_sets_that_differ_in_the_test_shortcut_pair():
    kept = hcbm.concept_shapes(per_class=10, label_noise=0.1, shortcut=1)
    chances = {"test": 0, "train": 1, "val": 1}
    other = hcbm.concept_shapes(per_class=10, label_noise=0.1, shortcut=chances)
    for name in ("train", "val"):
        assert torch.equal(kept.splits[name].pixels, other.splits[name].pixels)
        assert torch.equal(kept.splits[name].concepts, other.splits[name].concepts)
    assert torch.equal(kept.test.masks(), other.test.masks())
    assert not set(kept.test.digests()) & set(other.test.digests())


def test_each_set_has_its_own_name_and_is_drawn_again_from_its_source():
    changes = [
        {},
        {"probabilities": torch.tensor(HALF, requires_grad=True)},
        {"probabilities": CODES[:10]},
        {"label_noise": np.float32(0.25)},
        {"shortcut": 0},
        {"shortcut": np.array([0, 0, 1])},
    ]
    sets = [hcbm.concept_shapes(per_class=5, **change) for change in changes]
    assert len({data.name for data in sets}) == len(sets)
    for data in sets:
        again = reopen(json.loads(json.dumps(data.source)))
        assert (again.name, again.source) == (data.name, data.source)
        assert again.fingerprint() == data.fingerprint()


def test_a_stored_run_finds_such_data_again_and_size_keeps_its_meaning():
    data = hcbm.concept_shapes(per_class=10, probabilities=HALF, label_noise=0.2, shortcut=0.9)
    run = hcbm.load_run(hcbm.fit(data, hcbm.Recipe("oracle", epochs=1), size=5).key)
    assert data_of(run).fingerprint() == data.fingerprint()
    assert (run.details["train_images"], run.details["val_images"]) == (30, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probabilities": HALF, "signal": 0.9}, "signal or probabilities, not both"),
        ({"probabilities": HALF, "classes": 15}, "probabilities has 10 classes"),
        ({"probabilities": HALF, "concepts": 9}, "and 5 concepts"),
        ({"probabilities": HALF.T}, "rows of probabilities.* 10, 15, 21, not 5"),
        ({"probabilities": HALF[:, :4]}, "columns of probabilities.* 5, 9, not 4"),
        ({"probabilities": 0.5}, "probabilities must be a matrix"),
        ({"probabilities": [[0.5], [0.5, 0.5]]}, "probabilities must be a matrix"),
        ({"probabilities": 100 * HALF}, r"probabilities must be a number in \[0, 1\], not 50"),
        ({"probabilities": np.nan * HALF}, "probabilities must be a number .* not nan"),
        ({"probabilities": pd.DataFrame(HALF).iloc[::-1]}, "in order: triangle-triangle"),
        ({"probabilities": pd.DataFrame(HALF, columns=[*"abcde"])}, "in order: thick outline"),
        ({"label_noise": 20}, r"label_noise must be a number in \[0, 1\], not 20"),
        ({"shortcut": 1.5}, r"shortcut must be a number in \[0, 1\], not 1.5"),
        ({"shortcut": False}, "shortcut must be a number .* not False"),
        ({"shortcut": (0.9, 0.1)}, "one each for train, val and test"),
        ({"shortcut": {0.9, 0.5, 0.1}}, "one each for train, val and test"),
        ({"shortcut": {"train": 1, "valid": 1, "test": 0}}, "one each for train, val and test"),
    ],
)
def test_bad_changes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        hcbm.concept_shapes(per_class=5, **arguments)
