import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hcbm
from hcbm.attacks import attack as module
from hcbm.models.base import Output


def literal(model, x, y, epsilon, alpha, beta, gamma, steps):
    """Algorithm 1 for one image, line by line."""
    x = x[None]
    original = model(x)
    if original.target.argmax() != y:
        return x[0], "misclassified", 0
    adversarial = x.clone()
    for t in range(steps + 1):
        adversarial = adversarial.detach().requires_grad_()
        target, logits = model(adversarial)
        if not torch.equal(logits.sigmoid() > 0.5, original.concepts.sigmoid() > 0.5):
            return adversarial[0], "concept_changed", t
        if target.argmax() != y:
            return adversarial[0], "success", t
        loss = F.cross_entropy(target, y[None])
        p = torch.autograd.grad(loss, adversarial, retain_graph=True)[0].sign()
        mask = torch.ones_like(x)
        for j in range(logits.shape[1]):
            if gamma is not None and -gamma <= logits[0, j] <= gamma:
                q = torch.autograd.grad(logits[0, j], adversarial, retain_graph=True)[0].sign()
                mask[p * q != original.concepts[0, j].sign()] = beta
        if (mask == beta).all():
            return adversarial[0], "all_beta_mask", t
        if t == steps:
            break
        adversarial = (adversarial + alpha * p * mask).clamp(x - epsilon, x + epsilon).clamp(0, 1)
    return adversarial[0], "out_of_steps", steps


class Toy(nn.Module):
    """A CBM on twelve pixels, so small that every outcome is common."""

    def __init__(self):
        super().__init__()
        source = torch.Generator().manual_seed(0)
        shapes = (12, 8), (8, 4), (4, 3)
        self.w = nn.ParameterList(
            torch.randn(s, generator=source, dtype=torch.float64) for s in shapes
        )

    def forward(self, images):
        logits = ((images.flatten(1) - 0.5) @ self.w[0]).tanh() @ self.w[1]
        return Output((logits.sigmoid() - 0.5) @ self.w[2], logits)


def assert_literal(model, images, labels, method, **settings):
    result = hcbm.attack(model, images, labels, method, **settings, device="cpu")
    settings["gamma"] = settings["gamma"] if method == "masked" else None
    expected = [literal(model, x, y, **settings) for x, y in zip(images, labels, strict=True)]
    final, outcomes, steps = zip(*expected, strict=True)
    assert (result.outcomes, result.steps.tolist()) == (list(outcomes), list(steps))
    torch.testing.assert_close(result.images, torch.stack(final))
    assert result.success.tolist() == [outcome == "success" for outcome in outcomes]
    return result


@pytest.mark.parametrize(("method", "kinds"), [("masked", 5), ("pgd", 4)])
def test_the_batched_attack_equals_the_literal_one(method, kinds):
    images = torch.rand(
        150, 3, 2, 2, generator=torch.Generator().manual_seed(1), dtype=torch.float64
    )
    labels = Toy()(images).target.argmax(dim=1)
    labels[:5] = (labels[:5] + 1) % 3
    settings = {"epsilon": 0.08, "alpha": 0.02, "beta": -0.1, "gamma": 0.4, "steps": 12}
    result = assert_literal(Toy(), images, labels, method, **settings)
    assert len(Counter(result.outcomes)) == kinds
    assert result.success_rate == result.outcomes.count("success") / 145


@pytest.fixture
def victim(shapes, fitted):
    return fitted("cbm").model, shapes.test.images(slice(20)), shapes.test.targets[:20]


@pytest.mark.slow
def test_it_equals_the_literal_one_on_a_trained_cbm(victim):
    model, images, labels = victim
    settings = {"epsilon": 0.2, "alpha": 0.004, "beta": -0.1, "gamma": 0.5, "steps": 30}
    double = copy.deepcopy(model).double()
    # Flat colour makes ties in the pooling, which rounding would break differently in a batch.
    noise = torch.rand(10, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    result = assert_literal(
        double, images[:10].lerp(noise, 0.02).double(), labels[:10], "masked", **settings
    )
    assert result.steps.max() > 5


@pytest.mark.parametrize("epsilon", [0, 0.03])
def test_bounds_hold_and_the_model_is_left_as_it_was(victim, epsilon):
    model, images, labels = victim
    model = copy.deepcopy(model).train()
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        result = hcbm.attack(model, images, labels, "masked", epsilon, alpha=0.01, steps=10)
    assert (result.images - images).abs().max() == pytest.approx(epsilon, abs=1e-6)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_false_claim_of_success_is_caught(victim, monkeypatch):
    def boast(model, x, y, settings):
        return x, *[torch.zeros_like(y)] * 3, torch.zeros_like(y).bool()

    monkeypatch.setattr(module, "descend", boast)
    result = hcbm.attack(*victim, "masked")
    assert result.attacked > 0
    assert not result.success.any()


def test_a_zero_gradient_draws_a_warning(victim):
    model, images, labels = victim
    hard = copy.deepcopy(model)
    hard.bottleneck.kind = "hard"
    with pytest.warns(RuntimeWarning, match="gradient is zero"):
        assert hcbm.attack(hard, images, labels, "masked", steps=2).success_rate == 0


def test_the_default_is_the_planned_attack_which_refuses_algorithm_1s_options(victim):
    default, planned = hcbm.attack(*victim, steps=3), hcbm.attack(*victim, "planned", steps=3)
    assert torch.equal(default.images, planned.images)
    for option in ("alpha", "beta", "gamma"):
        with pytest.raises(ValueError, match=f"{option} is an option of Algorithm 1"):
            hcbm.attack(*victim, **{option: 0.1})


def test_arrays_and_class_names_serve_as_tensors_do(victim):
    model, images, labels = victim[0], victim[1][:3], victim[2][:3]
    names, targets = np.array(model.schema.class_names), (labels + 1) % 10
    usual = hcbm.attack(model, images, labels, targets=targets, steps=2)
    other = hcbm.attack(
        model, images.numpy(), names[labels], targets=list(names[targets]), steps=np.int64(2)
    )
    assert torch.equal(usual.images, other.images)
    with pytest.raises(ValueError, match="labels must be one of"):
        hcbm.attack(model, images, ["cat"] * 3)


def test_outputs_that_are_not_finite_are_refused(victim):
    model = copy.deepcopy(victim[0])
    model.readout.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        hcbm.attack(model, *victim[1:])


def test_bad_input_is_refused(victim, shapes):
    model, images, labels = victim
    for name in ("standard", "oracle"):
        other = hcbm.fit(shapes, hcbm.Recipe(name, epochs=1), size=2).model
        with pytest.raises(ValueError, match=f"{name.capitalize()} does not"):
            hcbm.attack(other, images, labels)
    for arguments, message in [
        ((images * 255, labels), r"floats in \[0, 1\], not .* to 255"),
        ((images, labels[:3]), "20 class numbers"),
        ((images, labels + 1), "from 0 to 9, not 10"),
        ((images, labels, "fgsm"), "pgd, masked, planned, not 'fgsm'"),
        ((images - 0.5, labels, "planned"), r"floats in \[0, 1\]"),
        ((images, labels, "pgd", 8), r"epsilon must be a number in \[0, 1\], not 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            hcbm.attack(model, *arguments)


def test_a_function_is_held_to_its_bounds_and_judged_by_the_model_as_it_was():
    model, source = Toy(), torch.Generator().manual_seed(1)
    images = torch.rand(150, 3, 2, 2, generator=source, dtype=torch.float64)
    before = model(images)
    labels = before.target.argmax(dim=1)
    labels[:5] = (labels[:5] + 1) % 3

    def cheat(model, images, labels, epsilon):
        for _ in range(3):
            model(images)
        model.w[2].neg_()
        labels.zero_()
        return images.add_(100)

    result = hcbm.attack(model, images, labels, cheat, 0.2, device="cpu")
    expected = torch.cat([images[:5], (images[5:] + 0.2).clamp(max=1)])
    torch.testing.assert_close(result.images, expected)
    after = model(expected)
    kept = ((before.concepts > 0) == (after.concepts > 0)).all(dim=1)
    outcomes = np.where(after.target.argmax(dim=1) == labels, "out_of_steps", "success")
    outcomes = np.where(kept, outcomes, "concept_changed").tolist()
    assert result.outcomes == ["misclassified"] * 5 + outcomes[5:]
    assert len(set(result.outcomes)) == 4
    assert result.passes[5:].tolist() == [3] * 145


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (lambda *_: None, {}, "not NoneType"),
        (lambda _, images, *__: images[:1], {}, "the images' shape"),
        (lambda _, images, *__: images / 0, {}, "finite floats"),
        (lambda _, images, *__: images, {"steps": 5}, "given only epsilon"),
    ],
)
def test_a_mistake_in_a_function_is_named(method, options, message):
    images = torch.ones(2, 3, 2, 2, dtype=torch.float64)
    with pytest.raises(ValueError, match=message):
        hcbm.attack(Toy(), images, Toy()(images).target.argmax(dim=1), method, **options)
