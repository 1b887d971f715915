import pickle
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest

from hcbm.sources.pickles import read_pickle, read_records, remap


@pytest.fixture
def file(tmp_path):
    return tmp_path / "table.pkl"


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_numpy_values_become_plain(file, protocol):
    values = [
        np.int64(-3),
        np.float32(0.5),
        np.bool_(True),
        np.str_("bird"),
        np.array([1, 258], dtype=">i4"),
        np.asfortranarray([[1.0, 2], [3, 4]]),
    ]
    file.write_bytes(pickle.dumps(values, protocol))
    found = read_pickle(file)
    assert found == [-3, 0.5, True, "bird", [1, 258], [[1, 2], [3, 4]]]
    assert type(found[0]) is int


def test_numpy_1_names(file):
    content = pickle.dumps([np.int64(7), np.arange(2)], protocol=3)
    assert b"numpy._core" in content
    file.write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    assert read_pickle(file) == [7, [0, 1]]


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
@pytest.mark.parametrize(
    ("path", "text"),
    [(PurePosixPath("/a/b.png"), "/a/b.png"), (PureWindowsPath(r"C:\a\b.png"), "C:/a/b.png")],
)
def test_paths_of_any_system_become_text(file, module, path, text):
    content = pickle.dumps(path, protocol=3)
    file.write_bytes(re.sub(rb"pathlib[._a-z]*\nPure", module + b"\n", content))
    assert read_pickle(file) == text


def test_a_pickle_cannot_call_a_function(file, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    file.write_bytes(pickle.dumps([MakesAFile()]))
    with pytest.raises(ValueError, match=r"table\.pkl.*io\.open, which is not allowed"):
        read_pickle(file)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("dtype", [object, [("a", "i4")]])
def test_only_plain_dtypes(file, dtype):
    file.write_bytes(pickle.dumps(np.zeros(1, dtype)))
    with pytest.raises(ValueError, match="not allowed"):
        read_pickle(file)


@pytest.mark.parametrize("content", [b"", b"<html>", pickle.dumps(list(range(99)))[:-9]])
def test_damaged_file(file, content):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=r"table\.pkl is not a pickle"):
        read_pickle(file)


@pytest.mark.parametrize("foreign", ["/far/away/a/b.jpg", r"D:\sets\a\b.jpg", "../x/a/b.jpg"])
def test_remap(foreign):
    assert remap(foreign, Path("here")) == Path("here/a/b.jpg")


@pytest.mark.parametrize("foreign", ["b.jpg", "/b.jpg", r"C:\b.jpg", "a/../b.jpg", None])
def test_remap_stays_inside_the_folder(foreign):
    with pytest.raises(ValueError, match="does not end in a class folder"):
        remap(foreign, Path("here"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class_label": -1}, "not -1"),
        ({"class_label": "gull"}, "not 'gull'"),
        ({"attribute_label": [0, 2]}, "only 0 and 1, not 2"),
        ({"attribute_label": None}, "not None"),
        ({"img_path": 3}, "the path 3"),
    ],
)
def test_bad_record_names_row_and_value(file, change, message):
    good = {"img_path": "a/b.jpg", "class_label": 0, "attribute_label": [0, 1]}
    file.write_bytes(pickle.dumps([good, good | change]))
    with pytest.raises(ValueError, match=rf"table\.pkl, row 2: .*{message}"):
        read_records(file, Path())
