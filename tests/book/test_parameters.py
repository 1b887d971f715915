from types import SimpleNamespace

import pytest

import hcbm
from hcbm.book import parameters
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


@pytest.mark.parametrize(
    ("given", "read"),
    [("1e-3", 0.001), ("8,16", [8, 16]), ("[a, b]", ["a", "b"]), ("a, b", "a, b"), (None, 7)],
)
def test_a_chapters_own_parameter_is_read(given, read):
    assert read_parameters("x", "quick", {"quick": {"mine": 7}}, mine=given).mine == read


def test_papermill_may_set_any_name_in_the_cell_of_parameters(monkeypatch):
    cells = ["", "# Parameters\nnoise: float = 0.1", "# Parameters\nnoise = 0.3", "import hcbm"]
    monkeypatch.setattr(parameters, "shell", lambda: SimpleNamespace(user_ns={"In": cells}))
    read_parameters("x", "quick")
    cells[2] = "# Parameters\nnoize = 0.3"
    with pytest.raises(ValueError, match="Did you mean 'noise'"):
        read_parameters("x", "quick")


def test_models_may_be_classes():
    assert read_parameters("x", "quick", models=["cbm", hcbm.SCM]).models == ["cbm", hcbm.SCM]


def test_users_text_stays_text_on_a_page():
    from markdown_it import MarkdownIt

    text = "<b>*a*</b> [x](y) `z` $1|2$"
    [token] = MarkdownIt().parseInline(plain(text))[0].children
    assert (token.type, token.content) == ("text", text)
    assert [token.type for token in MarkdownIt().parse(fenced("a\n```\n# b"))] == ["fence"]
