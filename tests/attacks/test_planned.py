import copy
from dataclasses import replace

import pytest
import torch

import hcbm
from hcbm.attacks.success import fooled
from hcbm.cli import main
from hcbm.data.dataset import Concept
from hcbm.data.schema import Schema
from hcbm.training.assembly import assemble


@pytest.fixture
def sample(shapes):
    return shapes.test.images(slice(0, 80, 3)), shapes.test.targets[::3]


@pytest.mark.parametrize("model", ["cbm", "cbm_res", pytest.param("scm", marks=pytest.mark.slow)])
def test_successes_are_real_and_on_the_grid(fitted, sample, model):
    network, (images, labels) = fitted(model).model, sample
    before = copy.deepcopy(network)
    result = hcbm.attack(network, images, labels, "planned", steps=100)
    assert result.success_rate > 0.6
    saved = (255 * result.images).round() / 255
    torch.testing.assert_close(saved, result.images, atol=1e-6, rtol=0)
    assert torch.equal(fooled(network, images, saved, labels), result.success)
    assert result.passes.max() <= 100
    assert repr(network) == repr(before)
    torch.testing.assert_close(network.state_dict(), before.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("epsilon", [0, 0.003, 0.05])
@pytest.mark.parametrize("on_grid", [True, False])
def test_bounds_hold(fitted, sample, epsilon, on_grid):
    images, labels = sample
    images = images if on_grid else 0.999 * images
    result = hcbm.attack(fitted("cbm_res").model, images, labels, "planned", epsilon, steps=20)
    assert (result.images - images).abs().max() <= epsilon + 1e-6
    assert 0 <= result.images.min() <= result.images.max() <= 1
    if epsilon == 0:
        assert torch.equal(result.images, images)
        assert not result.success.any()


@pytest.mark.slow
def test_it_beats_algorithm_1_with_fewer_passes(fitted, sample):
    model = fitted("cbm").model
    planned = hcbm.attack(model, *sample, "planned")
    masked = hcbm.attack(model, *sample, "masked", alpha=0.001, steps=400)
    assert planned.success.sum() > masked.success.sum()
    assert planned.passes.sum() < masked.passes.sum()


@pytest.mark.slow
def test_a_restart_runs_only_where_the_usual_attempts_fail(fitted, sample):
    model, (images, labels), epsilon = fitted("cbm").model, (p[:6] for p in sample), 48 / 255
    usual = hcbm.attack(model, images, labels, "planned", epsilon)
    more = hcbm.attack(model, images, labels, "planned", epsilon, restarts=1)
    assert usual.success.any()
    assert torch.equal(more.images[usual.success], usual.images[usual.success])
    assert torch.equal(more.passes[usual.success], usual.passes[usual.success])
    assert torch.equal(fooled(model, images, more.images, labels), more.success)
    assert more.change.max() <= epsilon + 1e-6
    assert (more.passes - usual.passes).max() == 300  # a restart does not give up


def test_restarts_keep_to_the_steps_and_to_the_planned_attack(fitted, sample):
    model, few = fitted("cbm_res").model, [part[:4] for part in sample]
    result = hcbm.attack(model, *few, "planned", 1 / 255, steps=150, restarts=10**9)
    assert result.passes.max() == 150
    with pytest.raises(ValueError, match="restarts need method='planned'"):
        hcbm.attack(model, *few, "masked", restarts=1)
    with pytest.raises(ValueError, match="restarts must be"):
        hcbm.attack(model, *few, "planned", restarts=-1)


def test_the_command_passes_restarts_on(fitted, tmp_path, capsys):
    options = ["--method", "pgd", "--restarts", "1", "--out", str(tmp_path)]
    assert main(["attack", str(fitted("cbm").path), *options]) == 1
    assert "restarts need method='planned'" in capsys.readouterr().err


def test_a_target_is_reached(fitted, sample):
    model, (images, labels) = fitted("cbm_res").model, sample
    targets = (labels + 1) % 10
    result = hcbm.attack(model, images, labels, "planned", targets=targets, steps=100)
    assert result.success.sum() >= 5
    reached = model(result.images).target.argmax(dim=1)
    assert torch.equal(reached[result.success], targets[result.success])
    with pytest.raises(ValueError, match="must differ from its label"):
        hcbm.attack(model, images, labels, "planned", targets=labels)
    with pytest.raises(ValueError, match="need method='planned'"):
        hcbm.attack(model, images, labels, "pgd", targets=targets)


def test_the_smallest_change_still_fools_and_is_smaller(fitted, sample):
    model, (images, labels) = fitted("cbm_res").model, (part[:4] for part in sample)
    first = hcbm.attack(model, images, labels, "planned", steps=40)
    least = hcbm.attack(model, images, labels, "planned", steps=40, smallest=True)
    assert torch.equal(least.success, first.success)
    assert (least.change <= first.change + 1e-6).all()
    assert least.change.sum() < 0.8 * first.change.sum()


@pytest.mark.parametrize("method", ["planned", pytest.param("masked", marks=pytest.mark.slow)])
def test_a_categorical_attribute_keeps_its_likeliest_level(fitted, shapes, method):
    model = copy.deepcopy(fitted("cbm_res").model)
    rows, options = slice(0, None, 10), {}
    if method == "masked":  # which seldom wins
        rows, options = slice(None), {"alpha": 0.003}
    images, labels = shapes.train.images(rows), shapes.train.targets[rows]
    levels = [Concept(str(i), "categorical", "attribute") for i in range(9)]
    model.schema = replace(model.schema, concepts=levels)
    result = hcbm.attack(model, images, labels, method, steps=60, **options)
    before, after = (
        model(x).concepts.argmax(dim=1)[result.success] for x in (images, result.images)
    )
    assert len(before) >= 3
    assert torch.equal(before, after)


@pytest.mark.slow
def test_no_success_contradicts_a_certificate(fitted, sample):
    soft, hard = (fitted("cbm", bottleneck=kind).model for kind in ("soft", "hard"))
    result, verdicts = (
        hcbm.attack(soft, *sample, "planned", steps=100),
        hcbm.certify(soft, sample[0]),
    )
    assert {v for v, won in zip(verdicts, result.success, strict=True) if won} == {"attackable"}
    assert set(hcbm.certify(hard, sample[0])) == {"safe"}
    assert set(hcbm.attack(hard, *sample, "planned").outcomes) <= {"no_plan", "misclassified"}


@pytest.mark.parametrize(
    ("model", "method", "expected"),
    [
        ("cbm", "planned", [0, 4, 0, 399.5]),
        ("cbm_res", "planned", [2, 3, 3, 1107.9]),
        ("cbm", "masked", [4, 5, 9, 48.0]),
    ],
)
def test_the_numbers_of_attacks_are_pinned(model, method, expected):
    """If a change moves these on purpose, raise ``REVISIONS["attack"]``."""
    source = torch.Generator().manual_seed(0)
    schema = Schema(list("abc"), [Concept("x"), Concept("y")], [(0.5, 0.5)] * 2, (0, 1))
    network = assemble(hcbm.Recipe.paper(model, head_width=8), schema, 0).double().eval()
    for name, values in sorted(network.named_parameters()):
        noise = torch.rand(values.shape, generator=source, dtype=torch.float64) - 0.5
        values.data = noise * (6 / values[0].numel() ** 0.5 if name.endswith("weight") else 0.1)
    images = torch.randint(256, (3, 3, 64, 64), generator=source).double() / 255
    result = hcbm.attack(network, images, network(images).target.argmax(dim=1), method, steps=12)
    moved = (result.images - images).abs().sum().item()
    assert [*result.passes.tolist(), moved] == pytest.approx(expected, rel=1e-3)
