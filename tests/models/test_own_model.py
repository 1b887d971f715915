import copy
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hcbm
from hcbm import Recipe
from hcbm.models.architectures import CBM, CBMRes
from hcbm.sources.export import export


def tiny(seed):
    features = torch.randn(20, 4, generator=torch.Generator().manual_seed(seed))
    return features, torch.arange(20) % 2, (features[:, :2] > 0).float()


TINY = hcbm.from_tensors(*map(tiny, range(3)))


class Gated(hcbm.Model):
    def __init__(self, design, width=32):
        super().__init__(design)
        self.body = nn.Sequential(nn.Linear(design.features, width), nn.ReLU(), nn.Dropout(0.1))
        self.concept_layer = nn.Linear(width, design.concepts)
        self.head = nn.Linear(design.concepts + width, design.outputs)

    def read(self, features):
        h = self.body(features.final)
        return hcbm.Encoding(self.concept_layer(h), side=h)

    def decide(self, concepts, side):
        return self.head(torch.cat([concepts, side], -1))


class Pure(hcbm.Model):
    def __init__(self, design):
        super().__init__(design)
        self.concept_layer = nn.Linear(design.features, design.concepts)
        layers = nn.Linear(design.concepts, 16), nn.ReLU(), nn.Dropout(0.1)
        self.head = nn.Sequential(*layers, nn.Linear(16, design.outputs))

    def read(self, features):
        return hcbm.Encoding(self.concept_layer(features.final))

    def decide(self, concepts, side):
        return self.head(concepts)


class Unruly(Gated):
    """With all that lock-step cannot take, and a side channel of its own."""

    def __init__(self, design):
        super().__init__(design)
        self.norm, self.side_layer = nn.BatchNorm1d(32), nn.Linear(design.features, 32)

    def read(self, features):
        h = F.dropout(self.norm(self.body(features.final)), 0.2, self.training)
        return hcbm.Encoding(self.concept_layer(h), self.side_layer(features.final))

    def loss(self, batch):
        target, concepts = self(batch.inputs)
        fit = F.binary_cross_entropy_with_logits(concepts, batch.concepts)
        return F.cross_entropy(target, batch.targets) + (1 + batch.epoch) * fit


def test_a_copy_of_a_built_in_model_in_stock_layers_trains_exactly_like_it(shapes, monkeypatch):
    class Copy(hcbm.Model):
        def __init__(self, design):
            super().__init__(design)
            self.body = nn.Sequential(nn.Linear(2048, 64), nn.ReLU(), nn.Dropout(design.dropout))
            self.a, self.b, self.c = nn.Linear(64, 9), nn.Linear(9, 64), nn.Linear(64, 10)

        def read(self, features):
            h = self.body(features.final)
            return hcbm.Encoding(self.a(h), h)

        def decide(self, concepts, side):
            return self.c(self.b(concepts).relu() + side)

    for kind in (CBM, CBMRes):
        monkeypatch.setattr(kind, "replayable", False)  # it rounds differently
    for regime in ("joint", "sequential"):
        own, usual = (
            hcbm.fit(shapes, Recipe(m, epochs=2, regime=regime), 5) for m in (Copy, "cbm_res")
        )
        torch.testing.assert_close(own.predictions, usual.predictions, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Gated, Pure])
def test_it_is_measured_attacked_and_audited(fitted, shapes, model, tmp_path):
    run = fitted(model)
    images, labels = shapes.test.images(slice(0, 80, 8)), shapes.test.targets[::8]
    assert run.metrics["accuracy"] > 0.7
    assert hcbm.intervene(run, shapes)["error"][0] == pytest.approx(1 - run.metrics["accuracy"])
    assert (hcbm.leakage(run, shapes)["sis"] == 1) == (model is Pure)
    assert hcbm.saliency(run.model, images[:1], "stripes", "gradients").any()
    result = hcbm.attack(run.model, images, labels, "planned", steps=100)
    assert result.success.any()
    if model is Pure:
        verdicts = hcbm.certify(run.model, images)
        assert {v for v, won in zip(verdicts, result.success, strict=True) if won} == {"attackable"}

    export(shapes, tmp_path / "data")
    named = hcbm.predict(run, tmp_path / "data" / "test")["class"].tolist()
    assert named == [shapes.class_names[i] for i in run.predictions.target.argmax(1)]
    page = hcbm.audit(shapes, {"Mine": run}, tmp_path / "a.html", images=2).read_text()
    assert "Of the models tried, use <em>Mine</em>" in page


def test_a_head_that_the_solver_cannot_read_is_never_called_safe(fitted, shapes):
    class Bent(Pure):
        def decide(self, concepts, side):
            return self.head(concepts.sin())

    images = shapes.test.images(slice(3))
    assert hcbm.certify(fitted(Bent, epochs=1).model, images) == ["unknown"] * 3
    assert hcbm.certify(fitted(Bent, epochs=1, bottleneck="hard").model, images) == ["safe"] * 3


def test_its_dropout_follows_the_runs_seed_and_leaves_the_callers(shapes, monkeypatch, tmp_path):
    outputs = []
    for caller in (1, 2):
        monkeypatch.setenv("HCBM_HOME", str(tmp_path / str(caller)))
        state = torch.manual_seed(caller).get_state()
        recipe = Recipe(Unruly, epochs=2, batch_size=59)  # which leaves a last batch of one
        outputs.append(hcbm.fit(shapes, recipe, 10).predictions.target)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*outputs)


def test_a_layer_made_outside_init_is_not_trained_in_place():
    layer = nn.Linear(4, 2)
    nn.init.constant_(layer.weight, 0.1)
    nn.init.zeros_(layer.bias)

    class Borrowing(Pure):
        def __init__(self, design):
            super().__init__(design)
            self.concept_layer = layer

    class Copying(Pure):
        def __init__(self, design):
            super().__init__(design)
            self.concept_layer = copy.deepcopy(layer)

    table = hcbm.sweep(TINY, [Recipe(m, epochs=2) for m in (Borrowing, Copying)], seeds=2)
    borrowed, copied = (list(rows) for _, rows in table.groupby("model")["val_loss"])
    assert borrowed == copied
    assert not layer.bias.any()


def test_an_outside_layer_that_a_copy_would_still_use_is_refused():
    layer = nn.Linear(4, 2)

    class Reaching(Pure):
        def __init__(self, design):
            super().__init__(design)
            self.concept_layer = layer

        def read(self, features):
            return hcbm.Encoding(layer(features.final))

    with pytest.raises(ValueError, match="made outside its __init__"):
        hcbm.fit(TINY, Reaching)


@pytest.mark.parametrize("regime", ["sequential", "independent"])
def test_a_second_stage_trains_all_that_the_concepts_do_not_need(shapes, regime):
    run = hcbm.fit(shapes, Recipe(Unruly, epochs=2, regime=regime), 10)
    encoder = hcbm.load_run(run.details["encoder"], Unruly)
    before, after = encoder.trained_weights(), run.trained_weights()
    moved = {name.partition(".")[0] for name in after if not torch.equal(before[name], after[name])}
    assert moved == {"side_layer", "head"}
    torch.testing.assert_close(run.model(shapes.test.images()), run.predictions, atol=1e-4, rtol=0)


class Squeezed(Gated):
    def decide(self, concepts, side):
        return super().decide(concepts, side).squeeze(-1)


@pytest.mark.parametrize(("model", "lockstep"), [(Gated, 1), (Gated, 2), (Squeezed, 2)])
def test_it_learns_a_number_in_the_targets_own_units(model, lockstep):
    features = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    split = features, 500 + 100 * features[:, 0], (features > 0).float()
    data = hcbm.from_tensors(split, split, split, overlap="keep")
    table = hcbm.sweep(
        data, Recipe(model, epochs=8, lr=0.02, batch_size=32), seeds=2, lockstep=lockstep
    )
    assert table["rmse"].max() < 25
    run = hcbm.load_run(table["key"][0], model)
    assert hcbm.intervene(run, data)["error"][0] == pytest.approx(run.metrics["rmse"], abs=1e-2)


@pytest.mark.parametrize("space", [{"width": [4, 8]}, {"options": {"width": [4, 8]}}])
def test_a_search_covers_its_options(shapes, space):
    recipes = {"a": Recipe(Gated, epochs=1), "b": Recipe(Gated, epochs=2)}
    search = hcbm.tune(shapes, recipes, 5, space, workers=1)
    assert search.trials["model"].tolist() == ["a", "a", "b", "b"]
    winner = search.trials.loc[search.trials.query("model == 'b'")["val_loss"].idxmin()]
    assert search.best["b"] == replace(recipes["b"], options={"width": winner["width"]})
    assert hcbm.load_run(winner["key"], Gated).model.head.in_features == 9 + winner["width"]


def test_a_searched_option_hides_the_field_of_its_name(shapes):
    class Dropping(Gated):
        def __init__(self, design, dropout=0.1):
            super().__init__(design)
            self.body[2].p = dropout

    search = hcbm.tune(shapes, Recipe(Dropping, epochs=1), 5, {"dropout": [0, 0.9]}, workers=1)
    assert search.trials["val_loss"].nunique() == 2
    assert list(search.best["Dropping"].options) == ["dropout"]


def test_a_stored_run_opens_without_its_class_and_says_what_to_pass(shapes):
    run = hcbm.fit(shapes, Recipe(Gated, options={"width": 8}, epochs=1), 5)
    bare = hcbm.load_run(run.key)
    assert (bare.metrics, str(bare.recipe)) == (run.metrics, str(run.recipe))
    assert torch.equal(bare.predictions.target, run.predictions.target)
    with pytest.raises(ValueError, match=rf"load_run\('{run.key}', model=Gated\)"):
        _ = bare.model
    torch.testing.assert_close(
        hcbm.load_run(run.key, model=Gated).model.state_dict(), run.model.state_dict()
    )

    class Other(Gated):
        def decide(self, concepts, side):
            return super().decide(concepts, 2 * side)

    with pytest.raises(ValueError, match="does not give the stored outputs"):
        _ = hcbm.load_run(run.key, model=Other).model


class Smuggling(Pure):
    def read(self, features):
        self.extra = features.final[:, :10]
        return super().read(features)

    def decide(self, concepts, side):
        return self.head(concepts) + self.extra


def broken(**members):
    return type("Broken", (Gated,), members)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe(Gated, options={"widht": 3}), "not 'widht'. Did you mean 'width'"),
        (lambda: Recipe("cbm", options={"width": 3}), "cbm takes no options"),
        (lambda: Recipe(Gated, options={"width": nn.ReLU}), "numbers, text or lists"),
        (lambda: nn.Linear, "extends hcbm.Model, not the class Linear"),
        (lambda: broken(decide=hcbm.Model.decide), "Broken has no method decide"),
        (lambda: broken(__init__=lambda self, design: nn.Module.__init__(self)), r"super\(\)"),
        (lambda: broken(read=lambda self, x: (x.final, None)), "an hcbm.Encoding, not a tuple"),
        (lambda: broken(read=lambda self, x: hcbm.Encoding(x.final)), "N x 9 .* not N x 2048"),
        (lambda: broken(read=lambda self, x: hcbm.Encoding(None, x.final)), "has_concepts = False"),
        (lambda: Smuggling, "from its arguments alone"),
        (
            lambda: broken(decide=lambda s, c, side: F.dropout(Gated.decide(s, c, side))),
            "at random",
        ),
        (lambda: Recipe(Gated, options={"width": {0: 1}}), "numbers, text or lists"),
        (lambda: broken(has_side_channel=False), "gives a side channel"),
        (lambda: broken(decide=lambda self, c, side: c), "N x 10 .* not N x 9"),
        (
            lambda: broken(decide=lambda self, c, side: self.head(c)),
            "decide failed on concepts of N x 9",
        ),
        (
            lambda: broken(loss=lambda self, batch: self(batch.inputs).target),
            "loss must give one number",
        ),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(shapes, store, monkeypatch, make, message):
    monkeypatch.setattr("hcbm.sweeps.local.LocalWorkers", None)
    with pytest.raises(ValueError, match=message):
        hcbm.sweep(shapes, ["cbm", make()], 5, seeds=2, workers=2)
    assert not list(store.glob("runs/*"))


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())


@pytest.mark.parametrize("finetune", [False, True])
def test_any_module_is_a_backbone_and_is_left_as_it_was(finetune, tmp_path, store):
    source = torch.Generator().manual_seed(0)
    split = torch.rand(20, 3, 10, 14, generator=source), torch.arange(20) % 2, torch.eye(20)[:, :2]
    data, module = hcbm.from_tensors(split, split, split, overlap="keep"), network()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    run = hcbm.fit(data, Recipe("cbm", backbone=module, finetune=finetune, epochs=2))
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.training
    assert hcbm.intervene(run, data)["error"][0] == pytest.approx(1 - run.metrics["accuracy"])
    assert hcbm.fit(data, run.recipe).key == run.key
    assert hcbm.fit(data, replace(run.recipe, backbone=network())).key != run.key

    folder = shutil.copytree(run.path, tmp_path / "copy")
    shutil.rmtree(store)
    with pytest.raises(ValueError, match="backbone=Sequential"):
        _ = hcbm.load_run(folder).model
    moved = hcbm.load_run(folder, backbone=network())
    model = moved.model
    torch.testing.assert_close(model(data.test.images()), moved.predictions, atol=1e-4, rtol=0)
    assert torch.equal(model.backbone.network[0].weight, before["0.weight"]) != finetune


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Recipe("cbm", backbone=nn.Conv2d(3, 4, 3)), "must return N x d"),
        (Recipe("cbm", backbone=nn.Conv2d(1, 4, 3)), "failed on images of N x 3 x 64 x 64"),
        (Recipe("scm", backbone=nn.Flatten()), "SCM reads three stages"),
    ],
)
def test_a_backbone_that_does_not_fit_is_named(shapes, recipe, message):
    with pytest.raises(ValueError, match=message):
        hcbm.fit(shapes, recipe)


SCRIPT = """
import os, hcbm
from torch import nn
from mine import Mine

class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.PReLU()
    def forward(self, x):
        return self.scale(x.mean(dim=3).flatten(1))

data = hcbm.concept_shapes(per_class=10)
recipes = {"mine": hcbm.Recipe(Mine, epochs=2)}
recipes["trunk"] = hcbm.Recipe(Mine, epochs=2, backbone=Trunk(), finetune=True)
os.remove("mine.py")  # workers must be sent the class, and not import it
there = hcbm.sweep(data, recipes, seeds=2, workers=2)
os.environ["HCBM_HOME"] += "/other"
here = hcbm.sweep(data, recipes, seeds=2, workers=1)
print(there.drop(columns="seconds").equals(here.drop(columns="seconds")), len(here))
"""
MODULE = """
import hcbm, torch
WIDTH = 8
class Mine(hcbm.Model):
    def __init__(self, design):
        super().__init__(design)
        self.a = torch.nn.Linear(design.features, design.concepts + WIDTH)
        self.b = torch.nn.Linear(design.concepts + WIDTH, design.outputs)
    def read(self, features):
        h = self.a(torch.nn.functional.dropout(features.final, 0.2, self.training))
        return hcbm.Encoding(h[:, WIDTH:], h[:, :WIDTH])
    def decide(self, concepts, side):
        return self.b(torch.cat([concepts, side], -1))
"""


@pytest.mark.slow
def test_a_script_trains_its_own_classes_on_workers(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.strip() == "True 4", result.stderr
