import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image

import hcbm
from hcbm.data.checks import with_scale
from hcbm.data.pixels import EACH_ITS_OWN
from hcbm.runs.origin import check_data, data_of
from hcbm.store.migration import FORMAT
from hcbm.support import memory
from hcbm.support.files import digest


def noise(low, high, dtype="f4", count=12):
    """Images that each run from ``low`` to ``high``, which may differ by image."""
    images = np.random.default_rng(0).random((count, 32, 32))
    images[:, :2, 0], images[:, :2, 1] = 0, 1
    low, high = (np.resize(end, count)[:, None, None] for end in (low, high))
    return (low + (high - low) * images).astype(dtype)


def load(folder, images, splits=("train", "val", "test")):
    rows = range(len(images))
    for row in rows:
        tifffile.imwrite(folder / f"{row}.tif", images[row])
    table = {
        "image": [f"{row}.tif" for row in rows],
        "label": np.resize(["low", "high"], len(rows)),
        "warm": np.resize([0, 1, 0, 0, 1], len(rows)),
        "split": np.resize(splits, len(rows)),
    }
    pd.DataFrame(table).to_csv(folder / "labels.csv", index=False)
    return hcbm.load(folder / "labels.csv")


def test_12_bits_keep_every_level(tmp_path):
    data = load(tmp_path, noise(0, 4095, "u2"))
    assert data.scale == (0, 4095)
    assert len(data.test.images().unique()) == 256
    assert any("4095 white" in note for note in data.notes)


def test_floats_share_the_scale_of_the_training_images_alone(tmp_path):
    images = noise([0, 900], [100, 1000])
    images[2] += 1100  # the first test image
    data = load(tmp_path, images)
    assert data.scale == (0, 1000)
    expected = np.round(images[2::3].astype(float) * 0.255).clip(0, 255)
    assert np.array_equal((255 * data.test.images()[:, 0]).round(), expected)


def test_a_hot_pixel_and_a_customary_fill_do_not_set_the_scale_but_a_small_spot_does(tmp_path):
    images = noise(100, 1000)
    images[0, 9, 9], images[3, 20:] = 65_535, -9_999
    low, high = load(tmp_path, images).scale
    assert (low, high) == (100, 1000)
    images[6, 5, 5:7] = 9_000
    assert load(tmp_path, images).scale == (100, 9_000)


@pytest.mark.parametrize(
    ("row", "odd", "message"),
    [
        (0, noise(0, 1e6), "0.tif.*\n.*one scale would flatten them"),
        (1, noise(0, 1), "1.tif' holds values from 0 to 1, but the training images run from 0"),
        (2, noise(-5000, -4000), "2.tif.*\nSave every image in the units"),
    ],
    ids=range(3),
)
def test_an_image_in_other_units_is_refused(tmp_path, row, odd, message):
    images = noise(0, 4095)
    images[row] = odd[row]
    with pytest.raises(ValueError, match=message):
        load(tmp_path, images)


def test_the_scale_is_in_the_digest_of_deep_images_only(tmp_path):
    deep, plain = (load(tmp_path, noise(0, 255, dtype)) for dtype in ("u2", "u1"))
    assert plain.scale is None
    assert with_scale(plain, (0, 9)).fingerprint() == plain.fingerprint()
    assert plain.test.image_digest() == digest(plain.test.pixels.digests)
    others = [with_scale(deep, scale) for scale in ((0, 300), EACH_ITS_OWN)]
    assert len({data.test.digests()[0] for data in (deep, *others)}) == 3
    assert len({data.fingerprint() for data in (deep, *others)}) == 3
    assert others[1].test.image_digest() == digest(deep.test.pixels.digests)


@pytest.mark.parametrize("old", [False, True])
def test_a_run_keeps_its_scale_for_new_images_and_for_its_data(tmp_path, old):
    images = noise([0, 900], [100, 1000])
    loaded = load(tmp_path, images)
    data = with_scale(loaded, EACH_ITS_OWN) if old else loaded
    run = hcbm.fit(data, hcbm.Recipe("cbm", epochs=1))
    if old:  # as the first release wrote it
        record, _ = memory.read_with_format(run.path / "run.json", FORMAT)
        del record["schema"]["scale"], record["details"]["source"]["options"]["overlap"]
        memory.keep(run.path / "run.json", record, FORMAT)
    run, paths = hcbm.load_run(run.key), data.test.pixels.paths
    stored = run.predictions.target.softmax(1).amax(1).tolist()
    assert hcbm.predict(run, paths)["probability"].tolist() == pytest.approx(stored, abs=1e-6)
    seen = run.model.backbone.view(data.test.pixels[0])
    assert (seen.max() > 26) == old
    with Image.open(paths[0]) as opened:
        for same in (paths[0], opened, Image.fromarray(images[2]), *[images[2]] * (not old)):
            assert torch.equal(hcbm.explain(run, same).pixels, seen)
    assert torch.equal(loaded.test.images([0], run)[0], seen.permute(2, 0, 1) / 255)
    for found in (data_of(run), check_data(run, loaded)):
        assert torch.equal(found.test.images(), data.test.images())


def test_a_run_on_8_bits_refuses_an_image_that_it_would_see_dark(tmp_path):
    run = hcbm.fit(load(tmp_path, noise(0, 255, "u1")), hcbm.Recipe("cbm", epochs=1))
    tifffile.imwrite(path := tmp_path / "new.tif", noise(0, 4095, "u2")[0])
    for use in (hcbm.predict, hcbm.explain):
        with pytest.raises(ValueError, match="0 to 4095, but the training images have 8 bits"):
            use(run.key, path)
