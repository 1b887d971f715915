from dataclasses import replace

import pytest
import torch

import hcbm
from hcbm.analysis import interventions
from hcbm.analysis.interventions import intervention_curve
from hcbm.data.dataset import Concept
from hcbm.data.schema import Schema
from hcbm.models.layers import true_logits


@pytest.mark.parametrize("bottleneck", ["soft", "hard", "logit"])
def test_each_order_has_its_known_curve(reader, bottleneck):
    made = reader(bottleneck=bottleneck)
    wrong = (made.test.logits[:, 0] > 0) != made.test.targets
    start = wrong.double().mean().item()
    assert intervention_curve(made, "validation") == [start, 0, 0, 0, 0]
    line = [start * (1 - n / 4) for n in range(5)]
    assert intervention_curve(made, "random") == pytest.approx(line, abs=0.015)
    turn = (made.test.logits.abs() < made.test.logits[:, :1].abs()).sum(dim=1)
    left = [(wrong & (turn >= n)).double().mean().item() for n in range(5)]
    assert intervention_curve(made, "uncertain") == left


def test_the_fixed_order_is_chosen_without_the_test_labels(reader):
    made = reader()
    lying = replace(made, test=replace(made.test, targets=1 - made.test.targets))
    assert intervention_curve(lying, "validation")[1] == 1


def test_your_own_order_corrects_what_it_names_and_no_more(reader):
    made = reader(groups=("a", "b", None, "b"))
    start = intervention_curve(made)[0]
    assert intervention_curve(made, ["b", "c2", "a"]) == [start, start, start, 0]
    assert intervention_curve(made, ["b"]) == [start, start]
    assert intervention_curve(made, ["c0"], groups=False) == [start, 0]
    for order, message in (
        (["a", "c"], "one of c0, c1, c2, c3, a, b, not 'c'"),
        (["a", "a"], "once"),
    ):
        with pytest.raises(ValueError, match=message):
            intervention_curve(made, order)


def test_a_group_counts_as_one_correction(reader):
    made = reader(groups=("a", "b", "a", "b"))
    assert intervention_curve(made, "validation")[1:] == [0, 0]
    assert len(intervention_curve(made, "validation", groups=False)) == 5


@pytest.mark.parametrize(("model", "ignores"), [("cbm", True), ("cbm_res", False)])
def test_a_fully_corrected_cbm_ignores_the_image(fitted, shapes, model, ignores):
    network, labels = fitted(model).model, shapes.test.concepts[:10]
    outputs = []
    for images in (shapes.test.images(slice(10)), torch.zeros(10, 3, 64, 64)):
        logits, side = network.encode(images)
        values = network.bottleneck(true_logits(network.bottleneck, labels, logits, logits))
        outputs.append(network.decide(values, side))
    assert torch.equal(*outputs) == ignores


def test_a_logit_gets_its_percentile_and_a_missing_label_nothing(evidence):
    model, usual = (
        evidence(bottleneck="logit").model,
        torch.arange(-50.0, 51)[:, None].expand(-1, 4),
    )
    labels = torch.tensor([[1, 0, torch.nan, 1]])
    found = true_logits(model.bottleneck, labels, torch.full((1, 4), -7.0), usual)
    assert found[0].tolist() == pytest.approx([45, -45, -7, 45])


def test_a_correction_has_the_sign_that_it_shows_however_rare_the_concept(evidence):
    model, usual = evidence(bottleneck="logit").model, torch.full((100, 4), -6.0)
    usual[:3, 0] = torch.tensor([2.0, 4, 9])  # present in 3%
    usual[:, 1], usual[:, 3] = -usual[:, 0], 6  # absent in 3%; and the last two never change
    for label, expected in ((1, [4, 6, 6, 6]), (0, [-6, -4, -6, -6])):
        found = true_logits(model.bottleneck, torch.full((1, 4), label), torch.zeros(1, 4), usual)
        assert found[0].tolist() == expected


@pytest.mark.parametrize("order", ["random", "uncertain", "validation"])
def test_many_corrections_are_measured_at_some_points_and_at_both_ends(reader, monkeypatch, order):
    made = reader()
    whole = intervention_curve(made, order)
    monkeypatch.setattr(interventions, "MOST_STEPS", 2)
    assert intervention_curve(made, order) == [whole[0], None, whole[2], None, 0]


def test_a_runs_curve_starts_at_its_test_error(fitted, shapes):
    run = fitted("cbm_res")
    curve = hcbm.intervene(run, shapes, "uncertain")
    assert curve["corrected"].tolist() == list(range(10))
    assert curve["error"][0] == pytest.approx(1 - run.metrics["accuracy"])


def test_what_has_no_meaning_is_refused_by_name(fitted, shapes):
    for model in ("standard", "oracle"):
        for measure, title in ((hcbm.intervene, "An intervention"), (hcbm.leakage, "SIS")):
            with pytest.raises(ValueError, match=f"{title} needs .*{model.capitalize()} does not"):
                measure(fitted(model, epochs=1), shapes)
    graded = hcbm.graded_shapes(50)
    run = hcbm.fit(graded, hcbm.Recipe("cbm", epochs=1))
    assert hcbm.intervene(run, graded)["error"][0] == pytest.approx(run.metrics["rmse"], abs=1e-5)
    with pytest.raises(ValueError, match="SIS needs classes"):
        hcbm.leakage(run, graded)
    with pytest.raises(ValueError, match="'uncertain' has no meaning"):
        hcbm.intervene(run, graded, "uncertain")
    with pytest.raises(ValueError, match="differ from these"):
        hcbm.intervene(run, shapes)


def test_a_tie_between_levels_is_less_certain_than_a_clear_yes():
    concepts = [
        *(Concept(f"edge: {level}", "categorical", "edge") for level in "abc"),
        Concept("x"),
    ]
    schema = Schema(["a", "b"], concepts, [(0.5, 0.5)] * 4, (0, 1))
    logits = torch.tensor([[-5.0, -5, -5, 3], [9, -9, -9, 3]])
    certainty = interventions._certainty(schema, logits, schema.members)
    assert certainty.flatten().tolist() == pytest.approx([0, 3, 9, 3])


def test_on_uneven_classes_the_rare_one_counts_in_the_error():
    source, targets = torch.Generator().manual_seed(0), (torch.arange(400) % 20 == 0).long()
    features = (torch.randn(400, 2, generator=source) + targets[:, None] for _ in range(3))
    data = hcbm.from_tensors(*((x, targets, (x > 0.5).float()) for x in features))
    run = hcbm.fit(data, hcbm.Recipe("cbm", epochs=2, batch_size=64))
    assert run.metrics["balanced_accuracy"] != pytest.approx(run.metrics["accuracy"], abs=0.02)
    assert hcbm.intervene(run, data)["error"][0] == pytest.approx(
        1 - run.metrics["balanced_accuracy"]
    )
