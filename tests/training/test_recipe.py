import pytest

from hcbm import Recipe


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (Recipe("cbm"), (1e-3, 0.7, 5, 0.3)),
        (Recipe("oracle"), (1e-2, 1, 5, None)),
        (Recipe("scm", backbone="resnet18"), (5e-4, 1, 10, 0.15)),
        (Recipe("oracle", backbone="resnet18"), (1e-3, 1, 10, None)),
        (Recipe("cbm", lr=0.1, dropout=0), (0.1, 0.7, 5, 0)),
    ],
)
def test_unset_fields_take_the_papers_defaults(recipe, expected):
    r = recipe.resolved()
    assert (r.lr, r.lr_decay, r.decay_every, r.dropout) == expected
    assert r.resolved() == r


def test_the_schedules():
    recipe = Recipe("cbm", concept_weight=100, concept_decay=0.8).resolved()
    assert recipe.rates(4) == pytest.approx((1e-3, 40.96))
    assert recipe.rates(5) == pytest.approx((7e-4, 32.768))


def test_fields_that_a_model_ignores_do_not_make_another_run():
    assert (
        Recipe("standard", concept_weight=3, bottleneck="hard").resolved()
        == Recipe("standard").resolved()
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "cbm-res"}, "standard, cbm, cbm_res.*not 'cbm-res'. Did you mean 'cbm_res'"),
        ({"lr": 0}, r"lr must be a number in \(0, inf\), not 0"),
        ({"lr": "1e-3"}, "not '1e-3'"),
        ({"dropout": 1}, r"\[0, 1\), not 1"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": None}, "whole number"),
        ({"bottleneck": "firm"}, "soft, hard, logit, not 'firm'"),
        ({"finetune": True}, "finetune needs a backbone"),
        ({"backbone": "resnet18", "finetune": True, "views": 3}, "0 or 'fresh'"),
        ({"backbone": "resnet18", "views": "mirror", "mirror": False}, "contradicts"),
        ({"frame": None}, "whole, crop, not None"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**{"model": "cbm"} | fields)
