from dataclasses import replace
from math import nan
from pathlib import Path

import torch

from hcbm.data.dataset import Concept, Dataset, Split
from hcbm.sources.inspection import describe
from hcbm.sources.load import load


def split(shades, targets, concepts):
    pixels = torch.tensor(shades, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 2, 4, 3)
    return Split(pixels, torch.tensor(targets), torch.tensor(concepts))


DATA = Dataset(
    "pets",
    split([0, 1, 2], [0, 0, 1], [[1, 3.0], [nan, 0], [1, 1]]),
    split([3], [1], [[0, 2.0]]),
    split([1], [1], [[0, 4.0]]),
    ["cat", "dog"],
    [Concept("furry"), Concept("size", "ordinal")],
    notes=["Column 'id' is ignored."],
)


def lines(data):
    return [" ".join(line.split()) for line in describe(data).splitlines()]


def test_a_set_worked_by_hand():
    assert set(lines(DATA)) >= {
        "Column 'id' is ignored.",
        "train 3 4 x 2",
        "cat 2 0 0 40.0%",
        "dog 1 1 1 60.0%",
        "furry binary 20.0% 0.5 0 to 1",
        "size ordinal 0.0% 2 0 to 4",
        "furry: always 1",
        "Images in more than one split (1)",
        "Identical images with different targets (1)",
        "train[1] = test[0]",
    }


def test_warnings_come_first_and_are_not_in_the_fingerprint():
    warned = replace(DATA, warnings=["Mind this."])
    assert lines(warned)[2:4] == ["WARNINGS (1)", "Mind this."]
    assert "WARNINGS" not in describe(DATA)
    assert warned.fingerprint() == DATA.fingerprint()


def test_regression_without_concepts():
    part = split([0, 1], [0.5, 2.0], [[], []])
    shown = lines(Dataset("amounts", part, part, part, [], []))
    assert "train 1.25 0.5 to 2" in shown
    assert "Concepts (0)" in shown


def test_copied_files_are_named():
    data = load(Path(__file__).parents[1] / "samples" / "export-v1")
    assert "Images in more than one split (0)" in lines(data)
    assert "000000.png (val) = 000000.png (test)" in lines(replace(data, val=data.test))


def test_names_cannot_steer_the_terminal():
    sly = "\x1b[2Jcafé\r\u202e"
    text = describe(replace(DATA, name=sly, class_names=[sly, "dog"], notes=[sly]))
    assert text.replace("\n", "").isprintable()
    assert text.count(r"\x1b[2Jcafé\r\u202e") == 3
