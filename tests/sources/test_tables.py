"""What a table's columns mean, how it is split, and what is refused."""

import csv
import random
from collections import Counter

import pytest
import torch
from PIL import Image

from hcbm.data.dataset import Concept
from hcbm.sources.load import load

N = 12
SPLIT = ["train"] * 8 + ["val"] * 2 + ["test"] * 2


@pytest.fixture
def table(tmp_path):
    """Write a table whose columns repeat the given values; None drops a usual column."""

    def write(rows=N, file="labels.csv", first=0, **columns):
        names = [f"{row}.png" for row in range(first, first + rows)]
        for row, name in enumerate(names, first):
            Image.new("RGB", (2, 2), (row, 0, 0)).save(tmp_path / name)
        columns = {"image": names, "label": ["cat", "dog"], "split": SPLIT} | columns
        columns = {name: values for name, values in columns.items() if values is not None}
        cells = [[values[row % len(values)] for values in columns.values()] for row in range(rows)]
        with (tmp_path / file).open("w", newline="", encoding="utf-8") as out:
            csv.writer(out).writerows([columns, *cells])
        return tmp_path / file

    return write


def first_labels(data, rows):
    return data.train.concepts[:rows].nan_to_num(-9).tolist()


def homes(data):
    return {int(path.stem): name for name, s in data.splits.items() for path in s.pixels.paths}


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "0", "0", ""],
        ["1.0", "0.0", "0,0", "NaN"],
        ["+1", "-1", "−1", "NA"],
        ["Yes", " no", "NO", "?"],
        ["TRUE", "FALSE", "0", "#N/A"],
        ["+", "-", "-", "n/a"],
    ],
)
def test_binary_spellings(table, cells):
    data = load(table(spotted=cells))
    assert data.concepts == [Concept("spotted")]
    assert first_labels(data, 4) == [[1], [0], [0], [-9]]


def test_each_kind_of_concept(table):
    data = load(
        table(
            colour=["red", "none", "Red ", "", "blue", "red"],
            size=["big", "small", "small"],
            grade=[3, 0, "NA", 1],
            width=[0.5, "25%", 1e3, -2],
        )
    )
    assert data.concepts == [
        *(
            Concept(f"colour: {level}", "categorical", "colour")
            for level in ("blue", "none", "red")
        ),
        Concept("size: small", levels=("big", "small")),
        Concept("grade", "ordinal"),
        Concept("width", "continuous"),
    ]
    assert first_labels(data, 4) == [
        [0, 0, 1, 0, 3, 0.5],
        [0, 1, 0, 1, 0, 0.25],
        [0, 0, 1, 1, -9, 1000],
        [-9, -9, -9, 0, 1, -2],
    ]
    assert (data.train.targets.dtype, data.train.concepts.dtype) == (torch.int64, torch.float32)


def test_kinds_and_missing_values_can_be_given(table):
    path = table(a=["high", "low", "Mid"], b=[1, 2, 2], c=[1, -1, 0], d=["EU", "NA", "NA"], e=[1])
    kinds = {"a": ["low", "mid", "high"], "B": "categorical", "d": "binary"}
    data = load(path, concepts=["d", "c", "b", "a"], kinds=kinds, missing=[-1])
    assert data.concept_names == ["d: NA", "c", "b: 1", "b: 2", "a"]
    assert data.concepts[-1].levels == ("low", "mid", "high")
    assert first_labels(data, 3) == [[0, 1, 1, 0, 2], [1, -9, 0, 1, 0], [1, 0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("", range(N), "is an index"),
        ("X", range(1, N + 1), "counts the rows"),
        ("slideID", [4, 9, 7], "is an identifier"),
        ("code", [f"k{row}" for row in range(N)], "identifiers or free text"),
        ("Comments", ["blurred", "", "dark"], "is free text"),
        ("Remarks", ["checked", ""], "is free text"),
        ("mask", ["a.png", "b.png", "c.png"], "holds file names"),
        ("taken", ["2024-01-02", "2024-03-04", "5/6/2024"], "holds dates"),
        ("class_number", [0, 1], "repeats the target"),
        ("animal", ["Cat", "Dog"], "repeats the target"),
        ("site", ["Oslo"], "only the value 'Oslo'"),
        ("later", [""], "is empty"),
    ],
)
def test_other_columns_are_ignored_with_the_reason(table, name, cells, reason):
    data = load(table(**{name: cells}))
    assert data.train.concepts.shape == (8, 0)
    assert any("is ignored" in note and reason in note for note in data.notes)


@pytest.mark.parametrize(
    ("cells", "names", "targets"),
    [
        (["c10", "none", "c2", "C2", "c2"], ["c2", "c10", "none"], [1, 2, 0, 0, 0]),
        (["yes", "no", "TRUE", "0", "no", "1", "yes"], ["no", "yes"], [1, 0, 1, 0, 0]),
        (["0,5", "10,5", "0.50", "2,5", "2,5"], ["0.5", "2.5", "10.5"], [0, 2, 0, 1, 1]),
        (["F", "N", "T"], ["F", "N", "T"], [0, 1, 2, 0, 1]),
        (["10", "2.0", "-2", "2", "2"], ["-2", "2", "10"], [2, 1, 0, 1, 1]),
    ],
)
def test_classes_are_in_natural_order(table, cells, names, targets):
    data = load(table(label=cells))
    assert data.class_names == names
    assert data.train.targets[:5].tolist() == targets


def test_a_subset_of_classes(table):
    path = table(label=["a", "A", "b", ""], split=None, rows=24)
    assert load(path, classes=["a", "A"]).class_names == ["a", "A"]
    data = load(path, classes=["B", "A"])
    assert data.class_names == ["b", "A"]
    assert sorted(homes(data)) == [row for row in range(24) if row % 4 < 3]


def test_regression(table):
    data = load(table(label=[row / 4 for row in range(N)]))
    assert data.regression
    assert data.test.targets.tolist() == [2.5, 2.75]
    grades = table(label=[0, 1, 3])
    assert load(grades).class_names == ["0", "1", "3"]
    assert load(grades, task="regression").train.targets.dtype == torch.float32


def test_roles_can_be_given(table):
    path = table(
        image=None,
        label=[0, 1, 1],
        split=[1, 2, 2, 2],
        a=[f"{r}.png" for r in range(N)],
        b=["0.png"],
        kind=["x", "y"],
        part=SPLIT,
    )
    data = load(path, image="a", target="Kind", split="part", concepts=["label"])
    assert (data.class_names, data.concept_names) == (["x", "y"], ["label"])
    assert list(homes(data).values()) == SPLIT


def test_a_drawn_split_is_stratified_seeded_and_free_of_row_order(table):
    path = table(rows=125, split=None, label=["a", "a", "a", "a", "b"])
    data = load(path)
    assert [s.targets.bincount().tolist() for s in data.splits.values()] == [
        [64, 16],
        [16, 4],
        [20, 5],
    ]
    assert homes(load(path, seed=1)) != homes(data)
    header, *rows = path.read_text().splitlines()
    random.Random(0).shuffle(rows)
    path.write_text("\n".join([header, *rows]))
    assert homes(load(path)) == homes(data)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [row / 7 for row in range(60)]])
def test_a_drawn_split_keeps_groups_and_copies_together(table, tmp_path, labels):
    path = table(rows=60, split=None, label=labels, patient=[f"p{row // 4}" for row in range(60)])
    (tmp_path / "57.png").write_bytes((tmp_path / "0.png").read_bytes())
    for seed in range(4):
        home = homes(load(path, seed=seed))
        assert all(home[row] == home[row - row % 4] for row in range(60))
        assert home[0] == home[57]
        assert 8 <= Counter(home.values())["test"] <= 16


def test_a_folder_with_a_table_for_train_and_test(table, tmp_path):
    table(rows=20, file="Training set.csv", split=None, spotted=[1, 0, 0])
    table(rows=4, file="cells_test.csv", first=20, split=None, label=None, LABEL=["DOG"])
    data = load(tmp_path)
    assert [len(split) for split in data.splits.values()] == [16, 4, 4]
    assert data.test.targets.tolist() == [1] * 4
    assert data.test.concepts.isnan().all()
    assert any("No val split is given" in note for note in data.notes)


def test_a_repeated_row_counts_once(table):
    data = load(table(image=[f"{row}.png" for row in (0, 1, 0, *range(3, N))]))
    assert len(data.train) == 7


def with_row(row, value, others):
    return [
        value if position == row - 2 else others[position % len(others)] for position in range(N)
    ]


IMAGES = [f"{row}.png" for row in range(N)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"image": with_row(7, "gone.png", IMAGES)},
            r"row 7, column 'image': .*gone.png' does not",
        ),
        ({"image": with_row(7, "labels.csv", IMAGES)}, "row 7, column 'image': .* is not an image"),
        ({"image": with_row(7, "", IMAGES)}, "row 7, column 'image': a blank cell"),
        ({"split": with_row(4, "trian", SPLIT)}, "row 4, column 'split': 'trian'"),
        (
            {"image": with_row(3, "./0.png", IMAGES)},
            "row 3, column 'label': .*'dog'.*'cat'.* row 2",
        ),
        ({"image": with_row(4, "0.png", IMAGES), "a": [1, 1, 0]}, "row 4, column 'a': '0.png' has"),
        (
            {"label": with_row(13, "fox", ["a", "b"])},
            "row 13, column 'label': .*'fox' has no train",
        ),
        ({"label": with_row(5, "", ["a", "b"])}, "row 5, column 'label': a blank cell"),
        ({"label": with_row(5, "NA", [0, 1])}, "row 5, column 'label': 'NA'"),
        ({"label": with_row(5, "x", [r / 8 for r in range(N)])}, "row 5, column 'label': 'x'"),
        ({"label": range(30, 30 + N)}, "task='regression'"),
        ({"label": ["cat"]}, "'cat' is the only class"),
        ({"label": None}, "no target column"),
        ({"class": ["a", "b"]}, "'label', 'class' could be the target"),
        ({"a": with_row(6, "ys", ["yes", "no", "no"])}, "row 6, column 'a': 'ys'"),
        ({"a": with_row(6, "inf", [0.5, 2, 3])}, "row 6, column 'a': 'inf'"),
        ({"a": with_row(6, "yse", ["no"])}, "row 6, column 'a': 'yse'"),
        ({"a": with_row(6, "x", [1])}, "row 6, column 'a': 'x'"),
        ({"split": None, "set": ["train", "holdout"]}, "row 3, column 'set': 'holdout'"),
        ({"split": None, "patient": ["p", "", "q"]}, "row 3, column 'patient': a blank cell"),
        ({"split": None, "Case": [1, 2, "NA", 3]}, "row 4, column 'Case': 'NA' names no group"),
        (
            {"image": with_row(7, "5", range(N)), "label": with_row(7, "", "ab"), "split": None},
            "row 7, column 'label': a blank cell",
        ),
        (
            {
                "": range(N),
                "image": with_row(4, "0.png", IMAGES),
                "a": [1, 1, "yes"],
                "b": [1, 1, 0],
            },
            "row 4, column 'b': '0.png' has",
        ),
        ({"a": [1, -1, 0]}, "row 3, column 'a': '-1'"),
        ({"a": ["1,234", "5", "7"]}, r"(?s)row 2, column 'a': '1,234'.*decimal="),
        ({"a": [1, 0], "A": [0, 1]}, "two columns are called 'A'"),
        ({"split": None, "group": ["one"]}, "too few different images"),
    ],
)
def test_what_is_wrong_is_named(table, columns, message):
    with pytest.raises(ValueError, match=message) as error:
        load(table(**columns))
    assert "labels.csv" in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lable"}, "target= names 'lable'"),
        ({"kinds": {"a": "nominal"}}, "must be one of"),
        ({"kinds": {"a": "ordinal"}}, "List the levels in order"),
        ({"kinds": {"a": ["x", "y"]}}, "row 4, column 'a': 'z'"),
        ({"concepts": "a", "ignore": "a"}, "in ignore= too"),
        ({"classes": ["cat", "cow"]}, "names 'cow'"),
        ({"classes": 2}, "not a count"),
        ({"task": "regression"}, "'cat' is not a number"),
        ({"sheet": "one"}, "sheet= does not apply"),
        ({"per_image": True}, "per_image= does not apply"),
        ({"encoding": "klingon"}, "encoding must be"),
        ({"separator": "tab"}, "one character"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_wrong_options_are_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        load(table(a=["x", "y", "z"]), **options)


@pytest.mark.parametrize(
    "limit", ["files.MAX_BYTES", "files.MAX_CELLS", "read.MAX_ROWS", "concepts.MAX_CONCEPTS"]
)
def test_limits_are_checked_before_any_image(table, monkeypatch, limit):
    monkeypatch.setattr(f"hcbm.sources.tables.{limit}", 2)
    with pytest.raises(ValueError, match="limit"):
        load(table(image=["gone.png"], a=["x", "y", "z"]))


@pytest.mark.parametrize("name", ["Patient No", "Patient Nr.", "Case"])
def test_numbered_patients_are_groups_or_identifiers(table, name):
    patients = {name: [7, 7, 3, 3, 9, 9, 4, 4, 5, 5, 1, 1]}
    assert any(f"groups are in column {name!r}" in note for note in load(table(**patients)).notes)
    assert load(table(group=range(N), **patients)).concepts == []


def test_groups_may_be_blank_if_no_split_is_drawn(table):
    assert any("11 rows name no group" in n for n in load(table(patient=["p"] + ["NA"] * 11)).notes)
    assert len(load(table(split=None, patient=[""])).test) == 2


def test_dropped_classes_leave_no_levels(table):
    data = load(table(label="abc", sex="FFzMMz"), classes=["a", "b"])
    assert data.concept_names == ["sex: M"]


@pytest.mark.parametrize(
    ("other", "options", "value"),
    [
        ({"slides": ["0,1", "2,3", "0,1"]}, {"ignore": ["slides"]}, 1.101),
        ({"slide id": ["0,1", "2,3", "0,1"]}, {}, 1.101),
        ({"tags": ["0,1", "a", "b"]}, {}, 1.101),
        ({"width": ["0,1", "2,3", "NA"]}, {}, 1101),
    ],
)
def test_only_numbers_in_use_show_the_decimal_mark(table, other, options, value):
    data = load(table(ratio=["1.101", "1.202", "1.303"], **other), **options)
    assert data.train.concepts[0, 0] == pytest.approx(value)
    assert any(f"'1.101' is read as {value}" in note for note in data.notes)


def test_a_class_called_average_is_not_a_total(table):
    path = table()
    rows = [f"{['poor', 'average'][row % 2]},{row},{row % 3 == 0}" for row in range(N)]
    path.write_text("\n".join(["label,image,a", *rows, "Grand Total,,4"]))
    data = load(path)
    assert (data.class_names, len(homes(data))) == (["average", "poor"], N)


def test_a_cell_may_hold_a_line_break(table):
    assert len(load(table(notes=["dark,\nblurred", ""])).train) == 8


@pytest.mark.parametrize("prefix", ["", "C:\\Pictures\\{}\\"])
def test_an_image_of_another_split_never_stands_in(table, tmp_path, prefix):
    folders = ["train"] * 10 + ["test"] * 2
    names = [*IMAGES[:10], *IMAGES[:2]]
    path = table(image=[prefix.format(f) + name for f, name in zip(folders, names, strict=True)])
    for old, folder, name in zip(IMAGES, folders, names, strict=True):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / old).rename(tmp_path / folder / name)
    assert [file.parent.name for file in load(path).test.pixels.paths] == ["test"] * 2
    (tmp_path / "test/1.png").unlink()
    with pytest.raises(
        ValueError, match=r"(?s)row 13, .*1\.png' (is in the test|does not).*_root="
    ):
        load(path)


@pytest.mark.parametrize(
    ("labels", "decimal", "classes"),
    [
        (["1", "1,000", "2,000"], ".", ["1", "1000", "2000"]),
        (["1", "1.000", "2.000"], ",", ["1", "1000", "2000"]),
        (["1", "1.000", "2.000"], ".", ["1", "2"]),
    ],
)
def test_a_thousand_is_not_the_class_one(table, labels, decimal, classes):
    assert load(table(label=labels), decimal=decimal).class_names == classes


def test_tables_named_trainset_and_testset_are_splits(table, tmp_path):
    table(file="trainset.csv", split=None)
    table(rows=4, file="testset.csv", first=N, split=None)
    data = load(tmp_path)
    assert (len(data.train) + len(data.val), len(data.test)) == (N, 4)
