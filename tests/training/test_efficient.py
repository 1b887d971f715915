from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

import hcbm
from hcbm import Recipe
from hcbm.models.deep import DeepCNN
from hcbm.training.augment import GREY, augment
from hcbm.training.problem import adapt


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    """Compiling a kernel for each new layer would take longer than these tests do."""
    monkeypatch.setenv("HCBM_KERNELS", "off")


@pytest.fixture(scope="module")
def tiny():
    return hcbm.concept_shapes(per_class=5)


@pytest.mark.parametrize(("kind", "same"), [("equivariant", True), ("pooled", False)])
def test_only_the_equivariant_network_ignores_a_quarter_turn(tiny, kind, same):
    network, images = DeepCNN(kind), tiny.train.images(slice(6))
    for turn in (1, 2, 3):
        before, after = network(images), network(images.rot90(turn, (2, 3)))
        for one, other in zip(before.stages, after.stages, strict=True):
            assert torch.allclose(one, other, atol=1e-3) == same


def test_the_pooled_network_equals_a_plain_one(tiny):
    network, x = DeepCNN("pooled"), tiny.train.images(slice(6))
    found, x = network(x).final, 2 * x - 1
    for block in network.blocks:
        x = F.max_pool2d(F.conv2d(x, block.weight, block.bias, padding=1).relu(), 2)
        x = F.group_norm(x, num_groups=1)
    assert torch.allclose(found, torch.cat([x.mean((2, 3)), x.amax((2, 3))], 1), atol=1e-3)


def test_augmenting_gives_every_flip_of_every_shift_and_nothing_else():
    image = torch.arange(48, dtype=torch.uint8).view(3, 4, 4)
    draws = torch.arange(8 * 9)
    found = augment(image.expand(*draws.shape, 3, 4, 4), draws, flips=True, shift=1)
    padded = np.pad(image.numpy(), [(0, 0), (1, 1), (1, 1)], constant_values=GREY)
    crops = [padded[:, y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    expected = {
        np.rot90(view, turn, (1, 2)).tobytes()
        for crop in crops
        for view in (crop, crop[:, ::-1])
        for turn in range(4)
    }
    assert {view.numpy().tobytes() for view in found} == expected
    assert torch.equal(augment(image[None], torch.tensor([77]), flips=False, shift=0)[0], image)


@pytest.mark.parametrize("kernels", ["off", "on"])
def test_mirroring_only_swaps_left_and_right(kernels, monkeypatch):
    monkeypatch.setenv("HCBM_KERNELS", kernels)
    image, draws = torch.arange(48, dtype=torch.uint8).view(3, 4, 4), torch.arange(8)
    found = augment(image.expand(8, 3, 4, 4), draws, flips="mirror", shift=0)
    assert [torch.equal(view, image) for view in found].count(True) == 4
    assert [torch.equal(view, image.flip(-1)) for view in found].count(True) == 4


@pytest.mark.parametrize(
    ("symmetry", "network", "flips"),
    [(None, "pooled", False), ("mirror", "pooled", "mirror"), ("all", "equivariant", True)],
)
def test_the_efficient_recipe_follows_the_datas_symmetry(tiny, symmetry, network, flips):
    recipe = adapt(Recipe.efficient("cbm_res"), replace(tiny, symmetry=symmetry))
    assert {"flips": False} | recipe.keyed() == {
        "network": network, "flips": flips, "shift": 4,
        "schedule": "cosine", "lr": 0.0015, "dropout": 0.1, "epochs": 60,
    }  # fmt: skip


def arrow(draw, rng):
    x, y = rng.integers(28, 37, 2).tolist()
    outline = [(-18, -4), (2, -4), (2, -13), (19, 0), (2, 13), (2, 4), (-18, 4)]
    draw.polygon([(x + a, y + b) for a, b in outline], fill="white")


def dot_on_the_right(draw, rng):
    x, y = rng.integers((34, 4), 52).tolist()
    draw.rectangle((x, y, x + 7, y + 7), fill="white")


@pytest.mark.slow
@pytest.mark.parametrize("paint", [arrow, dot_on_the_right])
def test_the_efficient_recipe_tells_left_from_right(paint):
    rng, images = np.random.default_rng(0), []
    for number in range(120):
        image = Image.fromarray(rng.integers(0, 70, (64, 64, 3), dtype=np.uint8))
        paint(ImageDraw.Draw(image), rng)
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1)
        images.append(pixels if number % 2 else pixels.flip(-1))
    parts = (part.split([72, 8, 40]) for part in (torch.stack(images), torch.arange(120) % 2))
    data = hcbm.from_tensors(*zip(*parts, strict=True), overlap="keep")  # some poses recur
    assert hcbm.fit(data, Recipe.efficient("standard", epochs=20)).metrics["accuracy"] >= 0.95


def test_the_cosine_halves_the_rate_halfway_and_ignores_the_decay():
    recipe = Recipe("cbm", schedule="cosine", lr=0.01, epochs=10)
    assert [recipe.rates(epoch)[0] for epoch in (0, 5)] == pytest.approx([0.01, 0.005])
    assert (
        recipe.resolved()
        == Recipe("cbm", schedule="cosine", lr=0.01, epochs=10, lr_decay=0.1).resolved()
    )


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe.efficient("scm", epochs=1),
        Recipe.efficient("scm", epochs=1, network="deep"),
        Recipe.efficient("cbm", epochs=1, regime="sequential"),
    ],
    ids=lambda recipe: f"{recipe.model}-{recipe.network}-{recipe.regime}",
)
def test_a_stored_run_predicts_as_it_did_when_trained(tiny, recipe):
    run = hcbm.load_run(hcbm.fit(tiny, recipe).key)
    assert torch.allclose(run.model(tiny.test.images()).target, run.predictions.target, atol=1e-4)


@pytest.mark.parametrize("field", [{"flips": "mirror"}, {"shift": 2}])
def test_augmentation_reaches_the_training(tiny, field):
    plain, changed = (hcbm.fit(tiny, Recipe("cbm", epochs=1, **f)) for f in ({}, field))
    assert not torch.equal(plain.predictions.target, changed.predictions.target)


def test_what_the_efficient_recipe_cannot_use_is_refused_or_ignored(tiny):
    assert Recipe.efficient("oracle") == Recipe("oracle")
    with pytest.raises(ValueError, match="network is for training from scratch"):
        Recipe("cbm", network="deep", backbone="resnet18")
    with pytest.raises(ValueError, match="as the efficient recipe does"):
        Recipe.efficient("cbm", backbone="resnet18")
    with pytest.raises(ValueError, match="Give a space"):
        hcbm.tune(tiny, Recipe.efficient("standard"))
    with pytest.raises(ValueError, match="shift"):
        Recipe.efficient("cbm", shift=64)
