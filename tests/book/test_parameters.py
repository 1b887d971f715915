import pytest

from hcbm.book.parameters import read_parameters
from hcbm.support.text import fenced, plain


@pytest.mark.parametrize(
    "value", ["50,100", "[50, 100]", " 100, 50 ", "(50,100)", [50, 100], ["50", "100"]]
)
def test_sizes_in_every_form_that_papermill_gives(value):
    assert read_parameters("x", "quick", subset_sizes=value).subset_sizes == [50, 100]


def test_single_values_and_profiles():
    settings = read_parameters(
        "x", "smoke", subset_sizes=50, signal="9e-1", seeds="3,4", epochs=None
    )
    assert vars(settings) == {
        "profile": "smoke",
        "subset_sizes": [50],
        "signal": 0.9,
        "seeds": [3, 4],
        "epochs": 2,
    }
    assert read_parameters("x", "smoke", subset_sizes=250, per_class=None).per_class == 1000


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"subset_sizes": "50;100"}, "not '50;100'"),
        ({"subset_sizes": "[50,"}, r"not '\[50,'"),
        ({"subset_sizes": 800, "per_class": None}, "size 800 is larger.*up to 751"),
        ({"signal": 98}, r"\[0.5, 1\], not 98"),
        ({"models": "cbm,resnet"}, "not 'resnet'"),
        ({"seeds": 20240101}, "seeds is a count"),
        ({"out": __file__}, "must be a folder"),
        ({"device": "gpu"}, "device 'gpu' cannot be used"),
        ({"cub": "no/such/folder"}, "must be a path that exists"),
    ],
)
def test_bad_values_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        read_parameters("x", "quick", **given)


def test_users_text_stays_text_on_a_page():
    from markdown_it import MarkdownIt

    text = "<b>*a*</b> [x](y) `z` $1|2$"
    [token] = MarkdownIt().parseInline(plain(text))[0].children
    assert (token.type, token.content) == ("text", text)
    assert [token.type for token in MarkdownIt().parse(fenced("a\n```\n# b"))] == ["fence"]
