import io

import numpy as np
import pytest
import torch
from PIL import Image

from hcbm.data import likeness
from hcbm.data.groups import linked, numbered
from hcbm.data.likeness import compare, thumbnails
from hcbm.sources.shapes.generate import concept_shapes


def scenes(count, seed=0):
    noise = torch.rand(count, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
    return (255 * torch.nn.functional.interpolate(noise, 48, mode="bilinear")).byte().movedim(1, 3)


def judged(images):
    return compare(thumbnails(images), [f"{row:06}" for row in range(len(images))])


def copies(images):
    return {tuple(sorted(pair)) for pair in judged(images).copies.tolist()}


def saved_again(image):
    Image.fromarray(image.numpy()).save(file := io.BytesIO(), "JPEG", quality=80)
    return torch.from_numpy(np.array(Image.open(file)))


@pytest.mark.parametrize(
    "change", [saved_again, lambda x: (0.7 * x).byte(), lambda x: x.flip(1), lambda x: x.rot90()]
)
def test_a_copy_is_found_and_nothing_else(change):
    images = scenes(60)
    images[41] = change(images[7])
    assert copies(images) == {(7, 41)}


def test_copies_are_found_though_few_pairs_are_compared(monkeypatch):
    monkeypatch.setattr(likeness, "LEAF", 32)
    images = scenes(600)
    images[-20:] = (0.9 * images[:20]).byte()
    assert copies(images) == {(row, 580 + row) for row in range(20)}


def test_a_small_set_has_its_true_neighbours():
    images = scenes(40)
    plain = likeness._standard(thumbnails(images))
    views = [likeness._coarse(view) for view in (plain, likeness._upright(plain))]
    distances = torch.minimum(*(torch.cdist(v.double(), v.double()) for v in views))
    expected = distances.fill_diagonal_(torch.inf).sort().values[:, : likeness.NEIGHBOURS]
    assert torch.allclose(distances.gather(1, judged(images).nearest), expected)


@pytest.mark.parametrize(("concepts", "per_class"), [(5, 5), (9, 5), (5, 60), (9, 60)])
def test_shapes_on_one_background_are_not_copies(concepts, per_class):
    data = concept_shapes(concepts=concepts, per_class=per_class)
    assert not copies(torch.cat([split.pixels for split in data.splits.values()]))


@pytest.mark.parametrize(("count", "marks"), [(40, 3), (80, 3), (200, 5)])
def test_a_few_patterns_under_fresh_noise_are_not_copies(count, marks):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 60, (count, 32, 32, 3), dtype=np.uint8)
    for row, mark in np.argwhere(rng.random((count, marks)) < 0.5):
        images[row, 2 + 6 * mark : 6 + 6 * mark, 4:14, mark % 3] = 255
    assert not copies(torch.from_numpy(images))


@pytest.mark.parametrize("count", [1, 3, 30])
def test_blank_images_are_like_nothing(count):
    found = judged(torch.arange(count).byte().view(-1, 1, 1, 1).expand(-1, 4, 4, 3))
    assert (found.nearest == -1).all()
    assert not len(found.copies)


def test_links_chain():
    patients, lesions = numbered(["a", "a", "", "", "b", ""]), numbered(["", "x", "x", "", "", ""])
    assert linked(patients, lesions, pairs=[(3, 4)]).tolist() == [0, 0, 0, 1, 1, 2]
