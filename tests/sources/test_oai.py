import shutil

import numpy as np
import pytest
import torch

from hcbm.sources.oai import FINDINGS, is_oai, read_oai

# The columns are in another order than the concepts, after an unnamed index that is not the row.
HEADER = ",".join(["", "side", *reversed(FINDINGS), "xrkl"])
ROWS = [
    "70,left,0,0,0,0,0,0,0,0,0,0,0.0",
    "31,right,3,0,0,0,0,0,0,1.8,0,2.0,1.0",
    "12,left,,0,0,0,0,0,0,2.2,NaN,3,4.0",
]


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "val", "test"):
        inner = tmp_path / split / "both_knees"
        inner.mkdir(parents=True)
        (inner / "non_image_data.csv").write_text("\n".join([HEADER, *ROWS]))
        for row in range(3):
            np.savez(inner / f"image_{row}.npz", np.eye(4, 6, row))
    return tmp_path


def test_known_answers(folder):
    assert is_oai(folder)
    assert not is_oai(folder / "train")
    data = read_oai(folder)
    assert data.regression
    assert data.concept_names[:3] == ["xrosfm", "xrscfm", "xrjsm"]
    assert [concept.kind for concept in data.concepts] == ["ordinal"] * 10
    torch.testing.assert_close(data.val.targets, torch.tensor([0.0, 0, 3]))
    expected = torch.tensor([[0, 0, 0, 0], [2, 0, 1, 3], [3, torch.nan, 2, torch.nan]])
    torch.testing.assert_close(data.val.concepts[:, [0, 1, 2, 9]], expected, equal_nan=True)
    images = data.test.images()
    assert images.shape == (3, 3, 4, 6)
    assert images[:, 0, 0].argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("xrjsl", "other", "has no column 'xrjsl'"),
        ("1.8", "mild", "row 3, column 'xrjsm': 'mild'"),
        ("1.8", "-1", "row 3, column 'xrjsm': '-1'"),
        (",4.0", ",", "row 4, column 'xrkl': ''"),
        (",4.0", ",8", "row 4, column 'xrkl': '8'"),
        (",4.0", "", "row 4 does not have as many cells"),
        ("\n".join(ROWS), "", "has no rows"),
    ],
)
def test_bad_table(folder, old, new, message):
    table = folder / "val/both_knees/non_image_data.csv"
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"non_image_data\.csv.*{message}"):
        read_oai(folder)


def test_missing_image(folder):
    (folder / "test/both_knees/image_1.npz").unlink()
    with pytest.raises(ValueError, match=r"row 3: .*image_1\.npz"):
        read_oai(folder)


def test_each_split_has_one_sub_folder(folder):
    shutil.copytree(folder / "val/both_knees", folder / "val/one_knee")
    with pytest.raises(ValueError, match="found both_knees, one_knee"):
        read_oai(folder)
    shutil.rmtree(folder / "val")
    with pytest.raises(ValueError, match=r"val must hold one sub-folder.*found none"):
        read_oai(folder)
