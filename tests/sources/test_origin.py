"""Runs of hcbm 0.1.0 find their data as they read it, though it is now read otherwise."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch import nn

import hcbm
from hcbm.runs.origin import check_data, data_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # on what is now left out


def stored(name, store):
    copy = shutil.copytree(Path(__file__).parents[1] / "samples" / f"run-v2-{name}", store / name)
    return hcbm.load_run(copy, backbone=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def picture(path: Path, number: int) -> None:
    """Written as plain PPM, since compressed bytes can differ between versions of a library."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.RandomState(number).randint(0, 256, 16 * 16 * 3).astype(np.uint8)
    path.write_bytes(b"P6 16 16 255\n" + pixels.tobytes())


def table(folder: Path) -> Path:
    """With subjects, a published split, a column that fixes the class, and answers of 1 and 2."""
    rows = pd.RangeIndex(60)
    columns = {"image": [f"{row}.ppm" for row in rows], "label": np.where(rows % 2, "wart", "mole")}
    columns |= {"group": rows // 2, "patient_id": rows // 6, "is_train": (rows < 42) * 1}
    columns |= {"grade": rows % 4, "hairy": 1 + rows // 7 % 2, "round": rows // 5 % 2}
    columns |= {"edge": np.array(["smooth", "toothed", "lobed"])[rows % 3]}
    for row in rows:
        picture(folder / f"{row}.ppm", row)
    pd.DataFrame(columns).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def folders(folder: Path) -> Path:
    """With copies of test images, and a file whose ending was then passed over."""
    for split, numbers in {"train": range(30), "test": range(26, 36)}.items():
        for number in numbers:
            picture(folder / split / "ab"[number % 2] / f"{number}.ppm", number)
    picture(folder / "train" / "a" / "late.jfif", 99)
    return folder


@pytest.mark.parametrize("make", [table, folders])
def test_an_old_run_finds_its_data(make, tmp_path, store):
    run, path = stored(make.__name__, store), make(tmp_path)
    run.details["source"]["load"] = str(path)
    fresh = hcbm.load(path)
    assert fresh.fingerprint() != run.details["fingerprint"]
    for data in (data_of(run), data_of(run, path), check_data(run, fresh)):
        assert data.fingerprint() == run.details["fingerprint"]
    assert check_data(run, fresh) is check_data(run, fresh)


def test_an_old_run_is_measured_as_it_was(tmp_path, store):
    run, data = stored("table", store), hcbm.load(table(tmp_path))
    assert (len(data.test), len(run.predictions.target)) == (18, 12)
    assert hcbm.intervene(run, data)["error"][0] == pytest.approx(1 - run.metrics["accuracy"])


def test_an_old_run_knows_its_data_frame(tmp_path, store):
    run = stored("table", store)
    run.details["source"] = None
    data = hcbm.load(pd.read_csv(table(tmp_path)), image_root=tmp_path)
    assert check_data(run, data).fingerprint() == run.details["fingerprint"]


def test_changed_data_is_still_refused(tmp_path, store):
    run, data = stored("table", store), hcbm.load(path := table(tmp_path))
    data.test.targets[0] = 1 - data.test.targets[0]
    with pytest.raises(ValueError, match=r"differ from these\.$"):
        check_data(run, data)
    picture(tmp_path / "0.ppm", 77)
    with pytest.raises(ValueError, match="differ from these"):
        check_data(run, hcbm.load(path))
    (tmp_path / "0.ppm").unlink()
    with pytest.raises(ValueError, match=r"0\.ppm' does not exist"):
        data_of(run, path)
