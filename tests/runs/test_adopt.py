from pathlib import Path

import pytest
import torch
from torch import nn

import hcbm

NAMES = [str(number) for number in range(1, 13)]
AS_TEXT = sorted(NAMES)  # as torchvision's ImageFolder sorts them


def bits(names):
    return torch.tensor([[int(name) >> place & 1 for place in range(4)] for name in names]).float()


def linear(weight, bias):
    layer = nn.Linear(*weight.shape[::-1])
    layer.weight.data, layer.bias.data = weight, bias
    return layer


def encoder(sign=1):
    return linear(sign * 20 * torch.eye(4), torch.full((4,), sign * -10.0))


def head(order):
    return linear(20 * bits(order) - 10, -10 * bits(order).sum(dim=1))


@pytest.fixture(scope="module")
def data():
    """Twelve classes whose concepts are their numbers' bits."""
    source, targets = torch.Generator().manual_seed(0), torch.arange(12).repeat(6)
    concepts = bits(NAMES)[targets]
    features = (concepts + 0.01 * torch.randn(72, 4, generator=source) for _ in range(3))
    return hcbm.from_tensors(*[(x, targets, concepts) for x in features], class_names=NAMES)


def test_classes_are_matched_by_name(data):
    plain = hcbm.adopt(data, encoder(), head(NAMES))
    other = hcbm.adopt(data, encoder(), head(AS_TEXT), class_names=AS_TEXT)
    assert plain.metrics["accuracy"] == other.metrics["accuracy"] == 1
    torch.testing.assert_close(other.model(data.test.images()), plain.predictions)
    assert hcbm.adopt(data, encoder(), head(NAMES), class_names=range(1, 13)).key == plain.key
    wrongly = hcbm.adopt(data, encoder(), head(AS_TEXT), class_names=NAMES[::-1])
    assert wrongly.key != other.key
    for names in (NAMES[1:], [*NAMES[1:], "2"], set(NAMES)):
        with pytest.raises(ValueError, match="each of the data's classes once"):
            hcbm.adopt(data, encoder(), head(NAMES), class_names=names)


@pytest.mark.parametrize("order", [AS_TEXT, [*NAMES[:10], "12", "11"]])
def test_another_order_of_classes_is_refused_and_named(data, order):
    with pytest.raises(ValueError, match="another order") as refusal:
        hcbm.adopt(data, encoder(), head(order))
    assert str(order) in str(refusal.value)


def test_a_weak_model_of_uneven_classes_is_refused_only_when_they_are_swapped():
    source, targets = torch.Generator().manual_seed(0), (torch.arange(150) % 3 == 0).long()
    features = (torch.randn(150, 1, generator=source) + targets[:, None] for _ in range(3))
    data = hcbm.from_tensors(*[(x, targets, x > 0) for x in features])
    weight, bias = torch.tensor([[0.0], [2.0]]), torch.tensor([1.9, 0.0])
    auc = hcbm.adopt(data, nn.Identity(), linear(weight, bias)).metrics["auc"]
    assert auc == pytest.approx(0.76, abs=0.08)
    with pytest.raises(ValueError, match="another order"):
        hcbm.adopt(data, nn.Identity(), linear(weight.flip(0), bias.flip(0)))


def test_probabilities_are_refused_where_logits_are_due(data):
    with pytest.raises(ValueError, match="encode must give logits"):
        hcbm.adopt(data, nn.Sequential(encoder(), nn.Sigmoid()), head(NAMES))
    for last in (nn.Softmax(dim=1), nn.Sigmoid()):
        decide = head(NAMES)
        decide.bias.data += 5
        with pytest.raises(ValueError, match="decide must give logits"):
            hcbm.adopt(data, encoder(), nn.Sequential(decide, last))
    logs = nn.Sequential(head(NAMES), nn.LogSoftmax(dim=1))
    assert hcbm.adopt(data, encoder(), logs).metrics["accuracy"] == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_encoders_with_other_weights_are_other_runs(data):
    encoders = (torch.jit.script(encoder(sign)) for sign in (1, -1))
    runs = [hcbm.adopt(data, each, head(NAMES), class_names=NAMES) for each in encoders]
    assert [run.metrics["concept_accuracy"] for run in runs] == [1, 0]


def test_an_adopted_model_keeps_the_key_that_it_was_stored_under():
    data = hcbm.load(Path(__file__).parents[1] / "samples" / "export-v1")
    encode = nn.Sequential(
        nn.AdaptiveMaxPool2d(1), nn.Flatten(), linear(torch.ones(9, 3), torch.zeros(9))
    )
    run = hcbm.adopt(data, encode, linear(torch.eye(10, 9), torch.zeros(10)), bottleneck="logit")
    assert run.key == "de81bd589064c912f9f6"
    assert len(run.usual) == len(data.train)
