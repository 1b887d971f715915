from dataclasses import replace

import pytest
import torch

import hcbm
from hcbm import Recipe
from hcbm.data.dataset import Split


def shuffled_targets(data):
    train = Split(data.train.pixels, data.train.targets.roll(7), data.train.concepts)
    return replace(data, train=train)


def test_two_stage_models_share_one_stored_encoder(shapes, store):
    recipes = [
        Recipe(model, epochs=2, regime=regime, bottleneck=kind)
        for model, regime, kind in [
            ("cbm", "sequential", "logit"),
            ("cbm", "independent", "sigmoid"),
            ("cbm", "independent", "hard"),
            ("cbm_res", "sequential", "soft"),
        ]
    ]
    runs = [hcbm.load_run(key) for key in hcbm.sweep(shapes, recipes, 5, seeds=1, workers=1)["key"]]
    assert len({run.details["encoder"] for run in runs}) == 1
    assert len(list(store.glob("runs/*"))) == 5
    for run in runs:
        assert torch.equal(run.predictions.concepts, runs[0].predictions.concepts)
        output = run.model(shapes.test.images())
        torch.testing.assert_close(output.target, run.predictions.target, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("regime", "same"), [("sequential", True), ("joint", False)])
def test_only_a_joint_encoder_hears_of_the_target(shapes, regime, same):
    recipe = Recipe("cbm", epochs=1, regime=regime)
    a, b = (
        hcbm.fit(data, recipe).predictions.concepts for data in (shapes, shuffled_targets(shapes))
    )
    assert torch.equal(a, b) == same


@pytest.mark.parametrize(("regime", "same"), [("independent", True), ("sequential", False)])
def test_an_independent_head_does_not_depend_on_its_encoder(shapes, regime, same):
    heads = [
        hcbm.fit(shapes, Recipe("cbm", epochs=2, regime=regime, lr=lr)).model.readout.weight
        for lr in (1e-3, 1e-2)
    ]
    assert torch.equal(*heads) == same


@pytest.mark.slow
def test_only_a_leaking_cbm_passes_the_ceiling(chapter):
    data = hcbm.concept_shapes(classes=21, concepts=5, per_class=400)
    base = Recipe("cbm", epochs=15, lr=0.003, dropout=0.1)
    recipes = chapter("leakage").recipes_from(base, weight=5, head_width=50)
    hard, joint = (
        hcbm.fit(data, recipes[name], 100).metrics["accuracy"] for name in ("hard", "joint")
    )
    assert hcbm.bayes_ceiling(data) == pytest.approx(0.4893, abs=1e-4)
    assert 0.3 < hard <= 0.4893
    assert joint > 0.4893 + 0.05


@pytest.mark.slow
def test_the_oracle_is_the_independent_head_on_the_true_concepts(chapter):
    data = hcbm.graded_shapes(100)
    cbm = Recipe("cbm", epochs=1, head_width=50)
    table = chapter("regimes").one_concept(data, data.concept_names[1], cbm, None, 1)
    table = table.reset_index(drop=True)
    assert table["model"].tolist() == ["joint", "sequential", "independent", "oracle"]
    model = hcbm.load_run(table["key"][2]).model
    grades = model.decide(model.schema.standardise(data.test.concepts[:, 1:2]))
    rmse = (grades - data.test.targets).square().mean().sqrt().item()
    assert table["error"][3] == pytest.approx(rmse, abs=1e-5)


class Own(hcbm.Model):
    def __init__(self, design):
        super().__init__(design)
        self.concepts = torch.nn.Linear(design.features, design.concepts)
        self.readout = design.readout(design.concepts)

    def read(self, features):
        return hcbm.Encoding(self.concepts(features.final))

    def decide(self, concepts, side):
        return self.readout(concepts)


def test_an_own_model_is_swept_in_two_stages_on_cached_images():
    source = torch.Generator().manual_seed(0)
    labels = [torch.arange(count) % 2 for count in (20, 4, 4)]
    data = hcbm.from_tensors(
        *((torch.rand(len(y), 3, 20, 20, generator=source), y, y[:, None]) for y in labels)
    )
    table = hcbm.sweep(data, [Recipe(Own, epochs=1, regime="sequential")], seeds=2, workers=1)
    assert table["status"].tolist() == ["complete"] * 2
