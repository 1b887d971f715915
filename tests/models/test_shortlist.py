"""The short list: its promise, the rule that sets its length, and all that must show it."""

import copy
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from PIL import Image

import hcbm
from hcbm.attacks.success import fooled
from hcbm.data.dataset import Concept
from hcbm.data.schema import Schema
from hcbm.models.architectures import CBMRes
from hcbm.models.base import Output
from hcbm.models.shortlist import ShortList
from hcbm.training.assembly import assemble

SAMPLES = Path(__file__).parents[1] / "samples"


def twins():
    """Four classes, of which the concepts cannot tell 2 from 3. One feature can."""
    source, splits = torch.Generator().manual_seed(0), []
    for _ in range(3):
        targets = torch.arange(400) % 4
        concepts = torch.eye(3)[targets.clamp(max=2)]
        signals = torch.cat([concepts, (targets == 3)[:, None]], dim=1)
        splits.append((signals + 0.1 * torch.randn(400, 4, generator=source), targets, concepts))
    return hcbm.from_tensors(*splits)


def test_a_list_holds_just_the_classes_that_the_concepts_cannot_tell_apart(store):
    data, recipe = twins(), hcbm.Recipe("cbm_res", epochs=5, lr=0.01, shortlist=0.01)
    run = hcbm.fit(data, recipe)
    lists = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]]).bool()
    assert torch.equal(run.model.allowed(data.test.images()), lists[data.test.targets])
    assert [run.metrics[name] for name in ("accuracy", "certified", "list_length")] == [1, 0.5, 1.5]

    free = hcbm.fit(data, replace(recipe, shortlist=None))
    assert (run.details["without_list"], len(list(store.glob("runs/*")))) == (free.key, 2)
    assert free.model.allowed(data.test.images()).all()
    shortest = hcbm.fit(data, replace(recipe, shortlist=1)).metrics
    assert (shortest["certified"], shortest["accuracy"]) == (1, pytest.approx(0.75, abs=0.01))


def test_the_list_does_not_depend_on_the_test_images():
    data, recipe = twins(), hcbm.Recipe("cbm_res", epochs=1, shortlist=0.01)
    other = replace(data, test=replace(data.test, targets=data.test.targets.flip(0)))
    first, second = (hcbm.fit(each, recipe).model.state_dict() for each in (data, other))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_while_the_shown_concepts_stay_no_side_channel_leaves_the_list(seed):
    levels = [Concept(f"streaks: {level}", "categorical", "streaks") for level in "abc"]
    schema = Schema(list("abcdef"), [*levels, Concept("x"), Concept("y")], [(0.4, 0.7)] * 5, (0, 1))
    model = assemble(hcbm.Recipe("cbm_res", shortlist=0.01), schema, seed).eval()
    source = torch.Generator().manual_seed(seed)
    model.shortlist.weight = torch.randint(-512, 512, (6, 5), generator=source) / 256
    model.shortlist.reach.fill_(2)
    model.shortlist.trust.fill_(seed / 4)
    scale = 10.0 ** torch.randint(-3, 20, (4000, 1), generator=source)
    logits, side = (scale * torch.randn(4000, n, generator=source) for n in (5, 64))
    side = side[:, : model.readout.in_features]
    encoding = hcbm.Encoding(logits, side)
    chosen, allowed = model(encoding).target.argmax(dim=1), model.allowed(encoding)
    assert allowed.gather(1, chosen[:, None]).all()
    assert not allowed.gather(1, model.decide(logits.sigmoid(), side).argmax(1, True)).all()
    shown = model.bottleneck.shown(logits)
    assert len(torch.cat([shown, allowed], 1).unique(dim=0)) == len(shown.unique(dim=0)) == 12


@pytest.mark.parametrize(("allowance", "reach"), [(0, 4), (0.05, 2), (0.2, 0)])
def test_the_lists_are_the_shortest_that_the_allowance_pays_for(allowance, reach):
    """The model is always right. Of 100 images, the concepts mislead on 2 by 4 and on 8 by 2."""
    shortlist = ShortList(
        Schema(["a", "b"], [Concept("x"), Concept("y")], [(0.5, 0.5)] * 2, (0, 1))
    )
    shortlist.weight = torch.tensor([[0, 0], [3.0, 1.0]])
    logits = torch.tensor([[1.0, 1]] * 2 + [[1, -1]] * 8 + [[-1, -1]] * 90)
    targets = torch.zeros(100, dtype=torch.long)
    scores = torch.tensor([[9.0, 0]] * 100)
    shortlist._choose(scores, shortlist.gaps(logits), targets, torch.ones(100), allowance)
    assert shortlist.reach == reach


def rare_twin(rare_in_val):
    """As ``twins``, but the last class is rare, and has so many validation images."""
    data = twins()

    def thinned(split, count):
        rare = split.targets == 3
        return split.take((~rare | (rare.cumsum(0) <= count)).nonzero()[:, 0])

    return replace(data, train=thinned(data.train, 8), val=thinned(data.val, rare_in_val))


@pytest.mark.parametrize("balance", [False, True])
def test_a_list_keeps_a_class_that_would_cost_little_to_drop(balance):
    recipe = hcbm.Recipe("cbm_res", epochs=10, lr=0.01, shortlist=0.05, balance_classes=balance)
    found = hcbm.fit(data := rare_twin(2), recipe).predictions.target.argmax(dim=1)
    assert (found[data.test.targets == 3] == 3).double().mean() > 0.95


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (rare_twin(0), None), "needs validation images of the class '3'"),
        (lambda: (rare_twin(2), None), "there are 302, worth 30 since '3' has only 2"),
        (lambda: (twins(), 10), "needs 100 validation images .* there are 8.*shortlist=0.13"),
    ],
)
def test_a_list_is_refused_where_validation_cannot_keep_its_allowance(store, make, message):
    data, size = make()
    with pytest.raises(ValueError, match=message):
        hcbm.fit(data, hcbm.Recipe("cbm_res", epochs=1, shortlist=0.01), size)
    assert not list(store.glob("runs/*"))


@pytest.fixture(scope="module")
def listed(fitted):
    return fitted("cbm_res", shortlist=0.1)


def test_no_attack_succeeds_on_a_certified_image(fitted, listed, shapes):
    images, labels = shapes.test.images(slice(0, 80, 2)), shapes.test.targets[::2]
    safe = torch.tensor([verdict == "safe" for verdict in hcbm.certify(listed.model, images)])
    assert torch.equal(safe, listed.model.allowed(images).sum(dim=1) == 1)

    fakes = hcbm.attack(fitted("cbm_res").model, images, labels, "planned", steps=100)
    assert (fakes.success & safe).any()
    assert not fooled(listed.model, images, fakes.images, labels)[safe].any()
    for method, options in (("planned", {}), ("masked", {"alpha": 0.01})):
        result = hcbm.attack(listed.model, images, labels, method, steps=30, **options)
        assert not result.success[safe].any()


@pytest.mark.slow
def test_the_attack_finds_the_other_classes_in_a_longer_list(listed, shapes):
    model = copy.deepcopy(listed.model)
    model.shortlist.reach.fill_(4)
    images, labels = shapes.test.images(slice(0, 80, 4)), shapes.test.targets[::4]
    result = hcbm.attack(model, images, labels, "planned", steps=100, smallest=True)
    assert result.success.any()
    assert torch.equal(fooled(model, images, result.images, labels), result.success)
    reached = model(result.images).target.argmax(dim=1, keepdim=True)
    assert model.allowed(images).gather(1, reached)[result.success].all()


@pytest.mark.slow
def test_predict_explain_and_the_export_give_the_same_list(listed, shapes, tmp_path):
    images = shapes.test.images(slice(0, 80, 8)).contiguous()
    allowed = listed.model.allowed(images)
    names = [[c for c, ok in zip(shapes.class_names, row, strict=True) if ok] for row in allowed]
    for number, pixels in enumerate(shapes.test.pixels[::8]):
        Image.fromarray(pixels.numpy()).save(tmp_path / f"{number}.png")
    assert hcbm.predict(listed, tmp_path)["allowed"].tolist() == ["; ".join(row) for row in names]
    assert [hcbm.explain(listed, image).allowed for image in images] == names
    session = onnxruntime.InferenceSession(hcbm.export(listed, tmp_path / "m.onnx"))
    target, _, exported = session.run(None, {"images": images.numpy()})
    assert exported.tolist() == allowed.tolist()
    assert target.argmax(axis=1).tolist() == listed.model(images).target.argmax(dim=1).tolist()


def test_a_correction_changes_the_list():
    run = hcbm.fit(data := twins(), hcbm.Recipe("cbm_res", epochs=5, lr=0.01, shortlist=0.01))
    first, second, _ = data.concept_names
    why = hcbm.explain(run, data.test.images([0])[0], corrections={first: "no", second: "yes"})
    assert (why.before.allowed, why.allowed) == ([data.class_names[0]], [data.class_names[1]])
    assert why.prediction == data.class_names[1]


def test_a_stored_list_opens_and_predicts_as_it_did():
    run, images = hcbm.load_run(SAMPLES / "run-v2-list"), twins().test.images()
    torch.testing.assert_close(run.model(images), run.predictions, atol=1e-4, rtol=0)
    assert run.model.allowed(images).sum() == 600


def test_on_a_list_of_one_the_effects_depend_on_the_shown_concepts_alone():
    run = hcbm.fit(data := twins(), hcbm.Recipe("cem", epochs=5, lr=0.01, shortlist=0.01))
    images = data.test.images([0, 4, 2])
    assert hcbm.certify(run.model, images) == ["safe", "safe", "unknown"]
    first, second = (hcbm.explain(run, image).concepts["effect"] for image in images[:2])
    assert first.tolist() == second.tolist()
    assert first.iloc[0] > 0


def test_a_class_that_could_evade_its_list_is_refused():
    class Evader(CBMRes):
        def forward(self, images):
            logits, side = self.encode(images)
            return Output(self.decide(logits.sigmoid(), side), logits)

    with pytest.raises(ValueError, match="Evader has its own forward"):
        hcbm.Recipe(Evader, shortlist=0.01)


def test_a_search_cannot_choose_the_allowance():
    with pytest.raises(ValueError, match="which shortlist does not change"):
        hcbm.tune(twins(), "cbm_res", space={"shortlist": [0, 1]})


def test_numbers_are_refused():
    with pytest.raises(ValueError, match="shortlist has no meaning for a concept that is a number"):
        hcbm.fit(hcbm.graded_shapes(20), hcbm.Recipe("cbm_res", shortlist=0.01))
