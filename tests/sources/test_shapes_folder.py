import pickle
from pathlib import PureWindowsPath

import pytest
import torch
from PIL import Image

from hcbm.sources.shapes import definition
from hcbm.sources.shapes.folder import THEIR_NAMES, find_sets, read_shapes_folder
from hcbm.sources.shapes.generate import concept_shapes


def write_set(folder, classes=10, concepts=5, change=None):
    """One image a class, in which class n has only concept n."""
    rows = []
    for label, pair in enumerate(definition.shape_pairs(classes)):
        image = folder / "_".join([str(label), *sorted(pair)]) / "0.png"
        image.parent.mkdir(parents=True)
        Image.new("RGB", (4, 4), label).save(image)
        present = {THEIR_NAMES[k]: int(k == label) for k in reversed(range(concepts))}
        foreign = PureWindowsPath("D:/shapes", *image.parts[-2:])
        rows.append({"img_path": foreign, "class_label": label, "attribute_label": present})
    (folder / "tables").mkdir()
    for split in ("train", "val", "test"):
        if split == "test":
            rows[1].update(change or {})
        (folder / "tables" / f"{split}_data.pkl").write_bytes(pickle.dumps(rows))
    return folder


@pytest.mark.parametrize(("classes", "concepts"), [(10, 5), (15, 9), (21, 9)])
def test_names_and_order_are_the_generators(tmp_path, classes, concepts):
    write_set(tmp_path / f"shapes_1k_c{classes}_a{concepts}_s90", classes, concepts)
    data, ours = read_shapes_folder(tmp_path), concept_shapes(classes, concepts, 0.9, per_class=5)
    assert (data.class_names, data.concepts) == (ours.class_names, ours.concepts)
    assert data.train_share == 0.6
    assert torch.equal(data.concept_rates, ours.concept_rates)
    torch.testing.assert_close(data.test.targets, torch.arange(classes))
    torch.testing.assert_close(data.test.concepts, torch.eye(classes, concepts))


def test_which_set(tmp_path):
    assert not find_sets(tmp_path)
    first, _ = write_set(tmp_path / "first"), write_set(tmp_path / "second")
    assert find_sets(tmp_path)
    assert find_sets(first)
    assert read_shapes_folder(first).concept_rates is None
    with pytest.raises(ValueError, match="holds first, second"):
        read_shapes_folder(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class_label": 2}, "class_label 2 does not fit '1_rectangle_triangle'"),
        ({"class_label": 10}, "class_label 10 does not fit"),
        ({"attribute_label": {"spots": 1}}, "spots"),
        ({"img_path": "1_rectangle_triangle/gone.png"}, r"gone\.png"),
    ],
)
def test_bad_table(tmp_path, change, message):
    with pytest.raises(ValueError, match=rf"test_data\.pkl, row 2: .*{message}"):
        read_shapes_folder(write_set(tmp_path, change=change))


@pytest.mark.slow
def test_the_authors_labels_agree_with_our_definition(shared):
    data = read_shapes_folder(shared / "conceptshapes")
    assert [len(split) for split in data.splits.values()] == [500, 300, 200]
    targets = torch.cat([split.targets for split in data.splits.values()])
    concepts = torch.cat([split.concepts for split in data.splits.values()])
    rates = torch.stack([concepts[targets == label].mean(0) for label in range(10)])
    assert (rates - definition.concept_rates(10, 9, 0.98)).abs().max() < 0.08

    pixels = data.test.images().mul(255).round().permute(0, 2, 3, 1).flatten(1, 2)
    for name, colours in [("magenta top", "TOP_COLOURS"), ("indigo bottom", "BOTTOM_COLOURS")]:
        shown = (pixels == torch.tensor(getattr(definition, colours)[1])).all(2).sum(1) > 100
        assert torch.equal(shown.float(), data.test.concepts[:, data.concept_names.index(name)])
