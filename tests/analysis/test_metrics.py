import math

import pytest
import torch

import hcbm

LOGITS = torch.tensor([[1.0, 1, 1], [1, -1, 1], [-1, -1, 1], [-1, -1, -1]])


def test_mpo_and_concept_accuracy_by_hand():
    assert hcbm.mpo(LOGITS, torch.ones(4, 3)).tolist() == [0.75, 0.5, 0.25]
    assert hcbm.concept_accuracy(LOGITS, torch.ones(4, 3)).tolist() == [0.5, 0.25, 0.75]


def test_missing_labels_do_not_count():
    labels = torch.ones(4, 3)
    labels[2:, 1] = math.nan
    assert hcbm.mpo(LOGITS, labels).tolist() == [0.75, 0.25, 0]
    assert hcbm.concept_accuracy(LOGITS, labels).tolist() == [0.5, 0.5, 0.75]
    labels[:2] = math.nan
    assert hcbm.mpo(LOGITS, labels).tolist() == [1, 0.5, 0]


def test_mpo_refuses_numbers_and_mismatched_shapes():
    with pytest.raises(ValueError, match="no meaning"):
        hcbm.mpo(LOGITS, torch.full((4, 3), 2.0))
    with pytest.raises(ValueError, match="N x k"):
        hcbm.mpo(LOGITS, torch.ones(3))


@pytest.mark.parametrize(
    ("classes", "concepts", "signal", "ceiling"),
    [
        (10, 5, 0.98, 0.9373),
        (10, 9, 0.98, 0.9881),
        (15, 5, 0.98, 0.7453),
        (15, 9, 0.98, 0.9063),
        (21, 5, 0.98, 0.4893),
        (21, 9, 0.98, 0.8666),
        (10, 9, 0.5, 0.1),
        (10, 9, 1, 1),
    ],
)
def test_bayes_ceilings(classes, concepts, signal, ceiling):
    data = hcbm.concept_shapes(classes, concepts, signal, per_class=5)
    assert hcbm.bayes_ceiling(data) == pytest.approx(ceiling, abs=5e-5)


def test_the_ceiling_of_one_concept_is_two_classes_worth(shapes):
    assert hcbm.bayes_ceiling(shapes.with_concepts([0])) == pytest.approx(2 * 0.98 / 10)
