"""What defines each of the models from other papers."""

from dataclasses import replace

import pytest
import torch
from sklearn.svm import LinearSVC
from torch import nn

import hcbm
from hcbm.data.dataset import Concept
from hcbm.models.post_hoc import SVM_PENALTY
from hcbm.models.stochastic import SURE

MODELS = ["cem", "intcem", "mixcem", "pcbm", "pcbm_h", "scbm"]
QUICK = {"epochs": 15, "lr": 0.01, "batch_size": 64, "dropout": 0}


def bits(noise, twins=False, test_noise=0.0):
    """Six concepts, each seen through its own noise. The first two name the class."""
    source, splits = torch.Generator().manual_seed(0), []
    for count in (640, 200, 400):
        concepts = (torch.rand(count, 6, generator=source) < 0.5).float()
        if twins:
            concepts[:, 5] = concepts[:, 0]
        blur = torch.tensor(noise) + test_noise * (count == 400)
        features = 2 * concepts - 1 + blur * torch.randn(count, 6, generator=source)
        splits.append((features, (2 * concepts[:, 0] + concepts[:, 1]).long(), concepts))
    return hcbm.from_tensors(*splits)


def fit(data, model, **fields):
    return hcbm.fit(data, hcbm.Recipe(model, **QUICK | fields))


def encode(run, data):
    return run.model.encode(data.test.images())


def test_a_corrected_cem_concept_selects_its_embedding():
    model = fit(data := bits(1.0), "cem", epochs=1).model
    logits, embeddings = model.encode(data.test.images())
    labels = torch.full_like(logits, torch.nan)
    labels[:, 0], labels[:, 3] = 1, 0
    values = model.bottleneck(model.correct(logits, labels, logits))
    mixed = model.mix(values, embeddings).unflatten(1, (6, 16))
    assert torch.equal(mixed[:, 0], embeddings[:, 0, :16])
    assert torch.equal(mixed[:, 3], embeddings[:, 3, 16:])
    p = logits[:, 1, None].sigmoid()
    plain = p * embeddings[:, 1, :16] + (1 - p) * embeddings[:, 1, 16:]
    torch.testing.assert_close(mixed[:, 1], plain)


@pytest.mark.slow
def test_intcem_asks_first_for_the_concepts_that_matter():
    run = fit(data := bits(1.0), "intcem")
    learned, random = (hcbm.intervene(run, data, o)["error"] for o in ("learned", "random"))
    assert learned[2] < 0.05 < 0.15 < random[2]
    with pytest.raises(ValueError, match="needs a model that learns one, unlike CEM"):
        hcbm.intervene(fit(data, "cem", epochs=1), data, "learned")


def test_intcems_shortcut_gives_the_effect_of_correcting_each_attribute():
    run = fit(data := bits(1.0), "intcem", epochs=1)
    model, (logits, side) = run.model, encode(run, data)
    own = logits.sigmoid()
    change = data.test.concepts - own
    plain = [
        model.decide(own + one * change, side) - model.decide(own, side) for one in model.groups
    ]
    torch.testing.assert_close(
        model._effects(change, side), torch.stack(plain, 1), atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_mixcems_corrections_still_help_on_noisy_images():
    data = bits(0.3, test_noise=6.0)
    plain, mixed = (hcbm.intervene(fit(data, m), data)["error"] for m in ("cem", "mixcem"))
    assert mixed.iloc[0] > 0.5
    assert mixed.iloc[-1] < plain.iloc[-1] / 2


def test_in_an_scbm_one_correction_moves_a_correlated_concept():
    run = fit(data := bits(1.5, twins=True), "scbm")
    model, logits = run.model, encode(run, data).concepts
    labels = torch.full_like(logits, torch.nan)
    labels[:, 5] = truth = data.test.concepts[:, 5]
    moved = model.correct(logits, labels, logits)
    before, after = (((z[:, 0] > 0) != truth).float().mean() for z in (logits, moved))
    assert after < before / 2

    covariance, sign = model.factor() @ model.factor().T, 2 * truth - 1
    news = sign * (SURE - sign * logits[:, 5]).relu()
    plain = logits + news[:, None] * covariance[5] / covariance[5, 5]
    torch.testing.assert_close(moved[:, :5], plain[:, :5], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_pcbms_probes_are_linear_svms():
    data = bits([0.5, 1, 1, 1, 2, 2])
    run = fit(data, "pcbm", epochs=60, schedule="cosine")
    features, margins = data.train.images(), encode(run, data).concepts
    for column, labels in enumerate(data.train.concepts.T):
        strength = 1 / (2 * SVM_PENALTY * len(labels))
        svm = LinearSVC(C=strength, loss="hinge", class_weight="balanced", intercept_scaling=10)
        svm.set_params(max_iter=100_000, random_state=0).fit(features, labels)
        plain = svm.decision_function(data.test.images()) / torch.tensor(svm.coef_).norm().item()
        torch.testing.assert_close(
            margins[:, column], torch.tensor(plain).float(), atol=0.15, rtol=0
        )


def test_a_hybrid_pcbm_mends_what_the_concepts_cannot_say():
    data = bits(0.3).with_concepts([0, 2, 3])  # half of the class is missing
    pure, hybrid = (fit(data, model).metrics["accuracy"] for model in ("pcbm", "pcbm_h"))
    assert pure < 0.7 < 0.95 < hybrid


@pytest.mark.slow
def test_random_interventions_make_a_hybrid_listen():
    data = bits(1.0)
    usual, trained = (fit(data, "cbm_res", random_interventions=rate) for rate in (0, 0.5))
    errors = [hcbm.intervene(run, data)["error"].iloc[-1] for run in (usual, trained)]
    assert errors[1] < 0.02 < 0.1 < errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cbm_res", "pcbm_h"])
def test_the_sis_penalty_moves_the_decision_to_the_concepts(model):
    data = bits(0.5).with_concepts([0, 2, 3])
    usual, trained = (fit(data, model, sis_weight=weight) for weight in (0, 20))
    scores = [hcbm.leakage(run, data, pairs=False)["sis"] for run in (usual, trained)]
    assert scores[1] > scores[0] + 0.1


def test_the_usual_search_suits_a_model_with_no_concept_weight():
    search = hcbm.tune(bits(1.0), hcbm.Recipe("pcbm", epochs=1), trials=2, workers=1)
    assert len(search.trials) == 2


@pytest.fixture(scope="module")
def patchy(shapes):
    """Three concepts become one categorical attribute, and some labels are missing."""

    def changed(split):
        concepts = split.concepts.clone()
        concepts[:, :3] = torch.eye(3)[split.targets % 3]
        concepts[::4, :3] = concepts[1::5, 5] = torch.nan
        return replace(split, concepts=concepts)

    levels = [Concept(f"kind: {level}", "categorical", "kind") for level in "abc"]
    splits = {name: changed(split) for name, split in shapes.splits.items()}
    return replace(shapes, concepts=[*levels, *shapes.concepts[3:]], **splits)


@pytest.mark.parametrize("model", MODELS)
def test_each_works_with_categorical_and_missing_labels_and_gives_one_answer(model, patchy):
    run = hcbm.fit(patchy, hcbm.Recipe(model, epochs=2), size=10)
    images, labels = patchy.test.images(), run.predictions.target.argmax(dim=1)
    for _ in range(2):
        again = hcbm.load_run(run.key).model(images)
        torch.testing.assert_close(again, run.predictions, atol=1e-4, rtol=0)
    assert len(hcbm.intervene(run, patchy).dropna()) == 1 + 7
    why = hcbm.explain(run, images[0], corrections={"kind": "b"})
    assert why.concepts.loc["kind", "shown"] == "b"
    result = hcbm.attack(run.model, images[:2], labels[:2], "planned", steps=3)
    assert not result.zero_gradient.any()


@pytest.mark.slow
def test_all_sweep_on_a_backbone_and_are_audited(tmp_path):
    shapes = hcbm.concept_shapes(concepts=5, per_class=10)
    network = {"backbone": nn.Sequential(nn.AvgPool2d(16), nn.Flatten()), "epochs": 1}
    recipes = {model: hcbm.Recipe(model, **network) for model in MODELS}
    table = hcbm.sweep(shapes, recipes, 5, 1, workers=1)
    runs = [hcbm.load_run(row.key, recipes[row.model]) for row in table.itertuples()]
    assert (table["status"] == "complete").all()
    page = hcbm.audit(shapes, runs, tmp_path / "a.html", images=1).read_text()
    for label in ("CEM", "IntCEM", "MixCEM", "PCBM", "PCBM-h", "SCBM"):
        assert f"<td>{label}</td>" in page


def test_a_pcbm_leaves_a_network_that_learns_to_its_black_box(shapes):
    flipped = replace(shapes, train=replace(shapes.train, concepts=1 - shapes.train.concepts))
    first, second = (hcbm.fit(data, hcbm.Recipe("pcbm", epochs=1)) for data in (shapes, flipped))
    images = shapes.test.images(slice(4))
    features = [run.model.backbone(images).final for run in (first, second)]
    assert torch.equal(*features)


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("standard", {"random_interventions": 0.2}, "standard, which has no concepts"),
        ("standard", {"shortlist": 0}, "shortlist has no meaning for standard"),
        ("cbm", {"sis_weight": 1}, "sis_weight has no meaning for cbm here"),
        ("cbm", {"random_interventions": 0.2, "regime": "independent"}, "independent regime"),
        ("pcbm", {"random_interventions": 0.2}, "with a logit bottleneck"),
        ("cem", {"bottleneck": "logit"}, "bottleneck='logit' has no meaning for cem"),
        ("scbm", {"regime": "sequential"}, "regime='sequential' has no meaning for scbm"),
    ],
)
def test_a_combination_with_no_meaning_is_refused_by_name(model, fields, message):
    with pytest.raises(ValueError, match=message):
        fit(bits(1.0), model, **fields)


@pytest.mark.parametrize("model", MODELS)
def test_a_concept_that_is_a_number_is_refused_by_name(model):
    with pytest.raises(ValueError, match="has no meaning for a concept that is a number"):
        hcbm.fit(hcbm.graded_shapes(20), model)
