import time

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import hcbm
from hcbm.data.dataset import Concept

TARGETS, CONCEPTS = torch.arange(6) % 2, torch.eye(6)[:, :2]
IMAGES = torch.rand(6, 3, 4, 5, generator=torch.Generator().manual_seed(0))


def made(*split, **names):
    return hcbm.from_tensors(split, split, split, overlap="keep", **names)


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
    labels = torch.tensor([[1, 0, 0, 2, 0.5], [0, 1, torch.nan, 0, 1]]).repeat(3, 1)
    data = made(IMAGES, TARGETS, labels, concept_names=["a: x", "a: y", "b", "c", "d"])
    kinds = ["categorical", "categorical", "binary", "ordinal", "continuous"]
    assert [concept.kind for concept in data.concepts] == kinds
    assert made(IMAGES[:, :1], TARGETS).train.images().shape == (6, 3, 4, 5)


def test_other_ways_to_write_yes_and_no():
    given = torch.stack([2 * CONCEPTS[:, 0] - 1, CONCEPTS[:, 1] + 1], dim=1)
    data = made(IMAGES, TARGETS, given, concept_names=["a", "b"])
    assert data.concepts == [Concept("a"), Concept("b: 2", levels=("1", "2"))]
    assert torch.equal(data.train.concepts, CONCEPTS)
    data = made(
        IMAGES, TARGETS, given, concept_names=["a", "b"], kinds=dict.fromkeys("ab", "ordinal")
    )
    assert data.concepts == [Concept("a", "ordinal"), Concept("b", "ordinal")]
    assert torch.equal(data.train.concepts, given)
    assert given.min() == -1


def test_a_concept_that_is_given_stays_though_it_fixes_the_class():
    targets = torch.arange(40) % 2
    assert made(torch.eye(40), targets, targets).concept_names == ["concept 0"]


def test_whole_floats_are_classes_or_amounts_as_told():
    assert made(IMAGES, TARGETS.float(), class_names=[]).regression
    assert made(IMAGES, TARGETS + 0.5).regression
    assert made(IMAGES, TARGETS.float(), class_names=["a", "b"]).train.targets.dtype == torch.long


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "change",
    [
        read_only,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype(np.uint16),
        lambda array: array.astype(object),
        lambda array: array.transpose(0, 2, 3, 1) if array.ndim == 4 else array,
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_any_ordinary_array(change):
    parts = (255 * IMAGES).byte(), TARGETS, CONCEPTS.long()
    assert (
        made(*(change(part.numpy()) for part in parts)).fingerprint() == made(*parts).fingerprint()
    )


def test_grey_arrays_and_masked_labels():
    labels = np.ma.masked_equal([0, 1, 255, 1, 0, 0], 255)
    data = made(IMAGES[:, 0].double().numpy(), TARGETS, labels)
    assert torch.equal(data.train.pixels, made(IMAGES[:, :1], TARGETS).train.pixels)
    assert data.train.concepts.nan_to_num(-9)[:, 0].tolist() == [0, 1, -9, 1, 0, 0]


def test_targets_may_be_names():
    names = pd.Series(["type 10", "type 2"] * 3)
    data = made(IMAGES, names)
    assert (data.class_names, data.val.targets.tolist()) == (["type 2", "type 10"], [1, 0] * 3)
    given = made(IMAGES, names.to_numpy(str), class_names=np.array(["type 10", "type 2"]))
    assert given.val.targets.tolist() == [0, 1] * 3


@pytest.mark.parametrize("text", [False, True])
def test_a_data_frame_of_concepts_is_matched_by_its_columns(text):
    frame = pd.DataFrame({"wet": [True, False] * 3, "n": pd.array([0, 3, None] * 2, "Int64")})
    expected = [Concept("wet"), Concept("n", "ordinal")]
    if text:
        frame["size"] = pd.Categorical(["s", "l", "m"] * 2, ["s", "m", "l"], ordered=True)
        expected.append(Concept("size", "ordinal", levels=("s", "m", "l")))
    splits = [(IMAGES, TARGETS, part) for part in (frame, frame.iloc[:, ::-1], frame)]
    data = hcbm.from_tensors(*splits, overlap="keep")
    assert data.concepts == expected
    rows = [row[: len(expected)] for row in ([1, 0, 0], [0, 3, 2], [1, -9, 1])]
    assert data.val.concepts[:3].nan_to_num(-9).tolist() == rows


def test_a_class_only_in_the_test_split_is_refused():
    usual, test = (IMAGES, TARGETS), (IMAGES, torch.arange(6) % 3)
    with pytest.raises(ValueError, match="class '2' has no training image"):
        hcbm.from_tensors(usual, usual, test, overlap="keep")


def test_a_dataset_with_random_transforms_is_refused():
    chance = np.random.default_rng(0)

    class Flipped(TensorDataset):
        def __getitem__(self, row):
            image, target = super().__getitem__(row)
            return image.flip(-1) if chance.random() < 0.5 else image, target

    with pytest.raises(ValueError, match=r"train cannot .* Take the random transforms out"):
        hcbm.from_tensors(Flipped(IMAGES, TARGETS), (IMAGES, TARGETS), (IMAGES, TARGETS))


def test_the_time_is_about_linear_in_the_concepts():
    def seconds(count):
        labels = torch.rand(300, count, generator=torch.Generator().manual_seed(0)) < 0.5
        start = time.process_time()
        made(torch.arange(300.0)[:, None], torch.arange(300) % 2, labels)
        return time.process_time() - start

    assert min(seconds(2000) for _ in range(2)) < 25 * max(seconds(200) for _ in range(2))


def test_rounding_may_put_a_pixel_just_outside_its_range():
    images = IMAGES.clone()
    images[0, 0, 0, :2] = torch.tensor([-3e-8, 1 + 1e-7])
    assert made(images, TARGETS).train.pixels[0, 0, :2, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("split", "names", "message"),
    [
        ((IMAGES - 0.5, TARGETS, CONCEPTS), {}, r"floats in \[0, 1\]"),
        ((IMAGES[:, :2], TARGETS, CONCEPTS), {}, r"not \(6, 2, 4, 5\)"),
        ((IMAGES, TARGETS + 1), {}, "Subtract 1"),
        ((IMAGES, torch.tensor([0, 1, 255] * 2)), {}, "not 0 to 255.*code for unknown"),
        ((IMAGES, torch.tensor([0, 1, -100] * 2)), {}, "not -100 to 1.*code for unknown"),
        ((IMAGES, torch.tensor([0.5, 2.5, 999] * 2)), {}, "target 999 may be a code"),
        ((IMAGES, ["a", "b", "?"] * 2), {}, "'[?]' may stand for an unknown class"),
        ((IMAGES, TARGETS.float()), {}, r"held as floats.*class_names=\[\]"),
        ((IMAGES, TARGETS, [0, 1, 255] * 2), {}, "holds 255"),
        ((IMAGES, TARGETS, [0, 255, 255] * 2), {}, "holds 255"),
        ((IMAGES, TARGETS, [0, 1, 2, 3, 8, 9]), {}, "holds 8"),
        ((IMAGES, TARGETS, [0, 1, 2, 3, 9998, 9999]), {}, "holds 9998"),
        ((IMAGES, TARGETS, [0, 1, -100] * 2), {}, "holds -100"),
        ((IMAGES, TARGETS, [0, 1, -1] * 2), {}, "holds -1"),
        ((IMAGES, TARGETS, [1, None, 1] * 2), {}, "never no"),
        ((IMAGES, TARGETS), {"class_names": {"a", "b"}}, "in order, not a set"),
        ((IMAGES, TARGETS), {"class_names": {"a": 1, "b": 0}}, "in order, not a dict"),
        ((IMAGES, TARGETS, CONCEPTS), {"concept_names": {"a", "b"}}, "in order, not a set"),
        ((IMAGES, TARGETS, CONCEPTS), {"kinds": {"a": "ordinal"}}, "key of kinds"),
        ((IMAGES, pd.Series(TARGETS)[::-1], pd.DataFrame(CONCEPTS.numpy())), {}, "two orders"),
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
