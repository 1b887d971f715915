import pytest
import torch
import torch.nn.functional as F

import hcbm
from hcbm.data.dataset import Concept
from hcbm.data.schema import Schema
from hcbm.models.architectures import concepts_per_tap
from hcbm.models.dropout import drop
from hcbm.models.pretrained import TimmBackbone, create_network
from hcbm.training.assembly import assemble

CONCEPT_MODELS = ["cbm", "cbm_res", "cbm_skip", "scm"]
ARCHITECTURES = ["standard", *CONCEPT_MODELS]


def schema(classes, concepts):
    names = [Concept(str(index)) for index in range(concepts)]
    return Schema([str(index) for index in range(classes)], names, [(0.5, 0.5)] * concepts, (0, 1))


def build(model, classes=10, concepts=9, backbone=None, **fields):
    return assemble(
        hcbm.Recipe.paper(model, **fields), schema(classes, concepts), 0, backbone
    ).eval()


def count(model, trainable=True):
    return sum(p.numel() for p in model.parameters() if p.requires_grad == trainable)


@pytest.mark.parametrize(
    ("classes", "concepts", "published"),
    [
        (10, 5, [139_578, 137_583, 138_527, 138_399, 152_849]),
        (21, 9, [139_941, 138_053, 139_758, 139_614, 167_579]),
    ],
)
def test_parameter_counts_of_table_e1(classes, concepts, published):
    assert [count(build(model, classes, concepts)) for model in ARCHITECTURES] == published


def test_parameter_counts_of_table_e1_on_cub():
    backbone = TimmBackbone(create_network("resnet18", "random"), 224, finetune=False)
    models = [build(model, 200, 112, backbone) for model in ARCHITECTURES]
    assert [count(model) for model in models] == [248_520, 195_368, 240_440, 251_576, 609_976]
    assert {count(model, trainable=False) for model in models} == {11_176_512}


def test_taps_share_the_concepts():
    assert concepts_per_tap(9) == [2, 2, 2, 2, 1]
    assert concepts_per_tap(112) == [23, 23, 22, 22, 22]
    assert build("scm", concepts=2)(torch.zeros(1, 3, 64, 64)).concepts.shape == (1, 2)


def test_cbm_res_equals_the_paper_written_out(shapes):
    model, images = build("cbm_res"), shapes.test.images(slice(4))
    x = (images - 0.5) / 0.5
    for block in model.backbone.blocks:
        x = F.max_pool2d(F.relu(F.conv2d(x, block.weight, block.bias, padding=1)), 2)
    h = F.relu(model.trunk[0](x.permute(0, 2, 3, 1).flatten(1)))
    logits = model.concept_layer(h)
    expected = model.readout(F.relu(model.hidden(logits.sigmoid())) + h), logits
    torch.testing.assert_close(tuple(model(images)), expected)
    torch.testing.assert_close(tuple(model((images * 255).round().byte())), expected)


@pytest.mark.parametrize("name", CONCEPT_MODELS)
@pytest.mark.parametrize("bottleneck", ["soft", "hard"])
def test_the_seam(shapes, name, bottleneck):
    model, images = build(name, bottleneck=bottleneck), shapes.test.images(slice(4))
    logits, side = model.encode(images)
    values = logits.sigmoid() if bottleneck == "soft" else (logits > 0).float()
    torch.testing.assert_close(model.decide(values, side), model(images).target)
    assert (side is None) == (name == "cbm")


def test_no_gradient_passes_a_hard_bottleneck(shapes):
    for bottleneck, passes in (("soft", True), ("hard", False)):
        model = build("cbm", bottleneck=bottleneck)
        model(shapes.test.images(slice(4))).target.sum().backward()
        assert model.concept_layer.weight.grad.any() == passes


@pytest.mark.parametrize("rate", [0.15, 0.7])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    output = drop(torch.ones(301, 333), rate, torch.Generator().manual_seed(0))
    assert (output == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert output.mean() == pytest.approx(1, abs=0.02)


def test_wrong_inputs_are_refused():
    with pytest.raises(ValueError, match="true concepts"):
        build("oracle")(torch.zeros(1, 3, 64, 64))
    with pytest.raises(ValueError, match=r"N x 3 x H x W, not \(1, 64, 64, 3\)"):
        build("cbm")(torch.zeros(1, 64, 64, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["test_vit", "test_convnext", "test_efficientnet", "legacy_seresnet18"]
)
def test_other_families_of_backbone_carry_an_scm(name):
    side = 160 if name == "test_vit" else 64
    model = build("scm", backbone=TimmBackbone(create_network(name, "random"), side, False))
    images = torch.rand(
        2, 3, 70, 90, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    output = model(images)
    assert (output.target.shape, output.concepts.shape) == ((2, 10), (2, 9))
    assert torch.autograd.grad(output.concepts.sum(), images)[0].any()


@pytest.mark.parametrize("concepts", [1, 2, 3])
def test_the_default_cbm_learns_a_class_that_a_few_concepts_fix(concepts):
    source = torch.Generator().manual_seed(0)

    def split(count):
        targets = torch.arange(count) % 2**concepts
        bits = (targets[:, None] >> torch.arange(concepts)) % 2
        return 2 * bits - 1 + 0.1 * torch.randn(bits.shape, generator=source), targets, bits

    data = hcbm.from_tensors(split(400), split(16), split(80))
    assert hcbm.fit(data, "cbm").metrics["accuracy"] > 0.98
