"""The shown explanation, and all that must agree with it."""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import hcbm
from hcbm.attacks.certify import verdict
from hcbm.attacks.success import explanation
from hcbm.cli import main
from hcbm.data.dataset import Concept
from hcbm.data.schema import Schema
from hcbm.models.base import Encoding
from hcbm.runs.predict import _named
from hcbm.training.assembly import assemble
from hcbm.training.calibration import Calibration

LEVELS = [
    Concept(f"streaks: {level}", "categorical", "streaks") for level in ("none", "even", "odd")
]
VEIL = Concept("veil: present", levels=("absent", "present"))
GRADE = Concept("grade", "ordinal", levels=("low", "high"))


def untrained(concepts, seed, **fields):
    schema = Schema(list("abc"), concepts, [(0.4, 0.7)] * len(concepts), (0, 1))
    model = assemble(hcbm.Recipe("cbm", **fields), schema, seed).eval().requires_grad_(False)
    model.readout.weight *= 5
    return model


def classes_by_explanation(model, seed):
    source = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2000, len(model.schema.concepts), generator=source)
    logits[:200] *= 1e-9
    table = _named(model(Encoding(logits)), model, Calibration()).drop(columns="probability")
    return table.groupby(list(table.columns[1:]))["class"].nunique()


@pytest.mark.parametrize("seed", range(4))
def test_behind_a_hard_bottleneck_the_same_shown_concepts_give_the_same_class(seed):
    concepts = [*LEVELS, VEIL, GRADE, Concept("count", "ordinal"), Concept("flag")]
    model = untrained(concepts, seed, bottleneck="hard", head_width=0)
    assert classes_by_explanation(model, seed).max() == 1
    model.bottleneck.as_shown = False  # as in runs of format 1
    assert classes_by_explanation(model, seed).max() > 1


@pytest.mark.parametrize(
    ("bottleneck", "as_shown"), [("soft", True), ("hard", False), ("hard", True)]
)
def test_a_certificate_covers_every_value_that_is_shown_alike(bottleneck, as_shown):
    axis, seen = torch.tensor([-12, -11.9, -1e-4, 1e-4, 11.9, 12]), set()  # the boxes' corners
    logits = torch.cartesian_prod(*[axis] * 4)
    for seed in range(12):
        model = untrained([*LEVELS, VEIL], seed, bottleneck=bottleneck, head_width=0)
        model.bottleneck.as_shown, classes = as_shown, defaultdict(set)
        labels = model(Encoding(logits)).target.argmax(1).tolist()
        for shown, label in zip(explanation(model, logits).tolist(), labels, strict=True):
            classes[tuple(shown)].add(label)
        for shown, found in classes.items():
            seen.add(said := verdict(model, shown, min(found), 10))
            assert (said == "safe") == (len(found) == 1) or said == "unknown"
    assert "safe" in seen
    assert ("attackable" in seen) != (bottleneck == "hard" and as_shown)


@pytest.fixture(scope="module")
def skin(shapes):
    """ConceptShapes, with two of its concepts as one attribute of three levels."""

    def relabelled(split):
        level = (split.concepts[:, 1] + split.concepts[:, 2]).long()
        return replace(split, concepts=torch.cat([torch.eye(3)[level], split.concepts[:, 3:]], 1))

    splits = {name: relabelled(split) for name, split in shapes.splits.items()}
    concepts = [*LEVELS, VEIL, *shapes.concepts[4:]]
    return replace(shapes, **splits, concepts=concepts, concept_rates=None, source=None)


def fit(data, model="cbm", **fields):
    return hcbm.fit(data, hcbm.Recipe(model, epochs=4, lr=0.005, head_width=16, **fields))


def test_a_model_left_in_training_mode_is_explained_as_it_predicts(skin):
    run, image = fit(skin, dropout=0.5), skin.test.images([0])[0]
    run.model.train()
    expected = run.predictions.target[0].softmax(0).tolist()
    assert hcbm.explain(run, image).probabilities.tolist() == pytest.approx(expected, abs=1e-5)
    assert run.model.training


def test_an_explanation_agrees_with_predict_and_a_correction_with_the_head(skin, tmp_path, capsys):
    run = fit(skin)
    Image.fromarray(skin.test.pixels[0].numpy()).save(file := tmp_path / "a.png")
    why, [row] = hcbm.explain(run, file), hcbm.predict(run, file).to_dict("records")
    assert (why.prediction, why.concept_share) == (row["class"], 1)
    assert why.probabilities.max() == pytest.approx(row["probability"])
    assert why.concepts["shown"].to_dict() == {name: row[name] for name in list(row)[3:]}
    for same in (Image.open(file), skin.test.images([0])[0]):
        assert hcbm.explain(run, same).probabilities.tolist() == pytest.approx(
            why.probabilities.tolist(), abs=1e-5
        )

    labels = skin.test.concepts[40:41]
    truth = {each.name: each.words(labels)[0] for each in run.schema.attributes}
    after = hcbm.explain(run, file, corrections=truth)
    assert after.probabilities.tolist() == pytest.approx(
        run.model.decide(labels).softmax(1)[0].tolist()
    )
    assert after.concepts["shown"].to_dict() == truth
    assert after.before.prediction == why.prediction

    assert main(["explain", run.key, str(file), "--correct", "streaks=Odd"]) == 0
    assert "Before the corrections" in capsys.readouterr().out
    for wrong, message in (
        ({"streak": 1}, "Did you mean 'streaks'"),
        ({"streaks": "od"}, "none, even, odd"),
        ({"stripes": "perhaps"}, "no, yes"),
    ):
        with pytest.raises(ValueError, match=message):
            hcbm.explain(run, file, wrong)


def test_an_attribute_with_several_values_is_one_row_to_explain_and_columns_to_predict(shapes):
    marks = [Concept(f"marks: {name}", group="marks") for name in ("dots", "lines")]
    run = fit(replace(shapes, concepts=[*marks, *shapes.concepts[2:]], source=None))
    table = _named(run.predictions, run.model, run.calibration)
    assert np.array_equal(
        table[["marks: dots", "marks: lines"]], run.predictions.concepts[:, :2] > 0
    )
    image = shapes.test.images([0])[0]
    whole = hcbm.explain(run, image, {"marks": "lines; dots"}).concepts.loc["marks"]
    assert (whole["shown"], whole["confidence"], whole["corrected"]) == ("dots; lines", 1, True)
    part = hcbm.explain(run, image, {"marks: dots": "yes"}).concepts.loc["marks"]
    assert (part["shown"][:4], part["confidence"] < 1, part["corrected"]) == ("dots", True, True)


def test_effects_and_the_concepts_share_are_those_of_a_linear_head():
    class Sum(nn.Module):
        def forward(self, concepts, side):
            lead = 4 * (concepts[:, 0] - 0.5) + side[:, 0]
            return torch.stack([0 * lead, lead], dim=1)

    class Split(nn.Module):
        def forward(self, x):
            return x[:, :2], x[:, 2:]

    labels = torch.tensor([*product((0.0, 1.0), repeat=2)])
    split = torch.cat([labels - 0.5, labels[:, :1]], 1), labels[:, 0].long(), labels
    data = hcbm.from_tensors(split, split, split, concept_names=["<b>a</b>", "b"], overlap="keep")
    why = hcbm.explain(hcbm.adopt(data, Split(), Sum()), np.array([50, 0, 6]))
    assert why.concepts["effect"].tolist() == pytest.approx([2, 0])
    assert why.concepts["confidence"].tolist() == pytest.approx([1, 0.5])
    assert why.concept_share == pytest.approx(2 / 8)
    assert "about 25%" in why._repr_html_()
    assert "<b>a" not in why._repr_html_()


@pytest.mark.slow
def test_an_adopted_model_is_scored_measured_and_audited_and_left_as_it_was(shapes, tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.AvgPool2d(8), nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(0.1)
        encode, decide = nn.Sequential(*layers, nn.Linear(192, 9)), nn.Linear(9, 10)
    before = {name: value.clone() for name, value in encode.state_dict().items()}
    run = hcbm.adopt(shapes, encode, decide, name="Theirs")
    page = hcbm.audit(shapes, runs=[run], out=tmp_path / "a.html", images=2).read_text()
    assert "<em>Theirs</em>" in page
    assert encode.training
    torch.testing.assert_close(encode.state_dict(), before, atol=0, rtol=0)

    logits = encode.eval()(shapes.test.images())
    torch.testing.assert_close(tuple(run.predictions), (decide(logits.sigmoid()), logits))
    right = decide(shapes.test.concepts).argmax(1) == shapes.test.targets
    assert hcbm.intervene(run, shapes)["error"].iloc[-1] == pytest.approx(
        1 - right.double().mean().item()
    )
    decide.bias.data += 1
    assert hcbm.adopt(shapes, encode, decide, name="Theirs").key != run.key
    with pytest.raises(ValueError, match="was adopted"):
        _ = hcbm.load_run(run.key).model
    with pytest.raises(ValueError, match="decide failed on concepts of N x 9"):
        hcbm.adopt(shapes, encode, nn.Linear(5, 10))


@pytest.fixture(scope="module")
def run(fitted):
    return fitted("cbm", epochs=2)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_pillow_image_with_size_tags_is_seen_as_its_file_is(run, shapes, tmp_path, orientation):
    exif = Image.Exif()
    exif.update({256: 48, 257: 40, 274: orientation})  # a camera's, from before it was resized
    Image.fromarray(shapes.test.pixels[0].numpy()).save(file := tmp_path / "a.jpg", exif=exif)
    seen = hcbm.explain(run, file).pixels
    with Image.open(file) as image:
        assert torch.equal(hcbm.explain(run, image).pixels, seen)
        assert torch.equal(hcbm.explain(run, image.convert("RGBA")).pixels, seen)
        image.paste("red", (0, 0, 64, 64))
        assert hcbm.explain(run, image).pixels[0, 0].tolist() == [255, 0, 0]


def test_an_array_is_an_image_in_any_usual_layout(run, shapes):
    pixels = shapes.test.pixels[0].numpy()
    opaque = np.dstack([pixels, np.full_like(pixels[..., 0], 255)])
    for same in (pixels, pixels / 255, pixels.transpose(2, 0, 1), opaque, pixels * np.uint16(257)):
        assert np.array_equal(hcbm.explain(run, same).pixels, pixels)
    assert np.array_equal(hcbm.explain(run, pixels[::-1, :, 1]).pixels[..., 0], pixels[::-1, :, 1])
    for wrong, message in (
        (pixels * 1.0, r"must lie in \[0, 1\]"),
        (pixels.astype(int), "the training images have 8 bits"),
        (np.stack([pixels] * 2), "one image of"),
        (np.int64(3), "a file, a Pillow image"),
    ):
        with pytest.raises(ValueError, match=message):
            hcbm.explain(run, wrong)


def test_corrections_may_be_numpy_values_in_a_tables_row(run, shapes):
    image, names = shapes.test.images([0])[0], shapes.concept_names[:2]
    for values in ([True, False], np.float32([1, 0]), np.int64([1, 0])):
        after = hcbm.explain(run, image, pd.Series(values, names))
        assert after.concepts["shown"][names].tolist() == [1, 0]


def test_predict_takes_any_list_of_files_and_skips_none(run, shapes, tmp_path):
    paths = [str(tmp_path / name) for name in ("a.jfif", "b.png")]
    for row, path in enumerate(paths):
        Image.fromarray(shapes.test.pixels[row].numpy()).save(path)
    for same in (tmp_path, np.array(paths), pd.Series(paths)):
        assert hcbm.predict(run, same)["image"].tolist() == paths
    for wrong in (np.zeros((8, 8, 3)), torch.zeros(1, 3, 8, 8), 3, [Image.new("L", (8, 8))]):
        with pytest.raises(ValueError, match="predict takes files and folders, not"):
            hcbm.predict(run, wrong)
    (tmp_path / "c.heic").write_bytes(bytes(200))
    with pytest.raises(ValueError, match=r"c\.heic"):
        hcbm.predict(run, tmp_path)


def test_a_model_that_crops_gets_the_picture_that_predict_sees_or_refuses(tmp_path):
    rng = np.random.default_rng(0)
    for row in range(12):
        pixels = rng.integers(0, 256, (90 + row, 40, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{row}.png")
    table = pd.DataFrame({"image": [f"{row}.png" for row in range(12)], "label": [*"ab"] * 6})
    data = hcbm.load(table.assign(split=["train", "val", "test"] * 4), image_root=tmp_path)
    fields = {"backbone": "test_resnet", "weights": "random", "views": 0, "image_size": 32}
    run = hcbm.fit(data, hcbm.Recipe("standard", frame="crop", epochs=1, **fields))
    said = hcbm.predict(run, data.test.pixels.paths)["probability"].tolist()
    for viewer in (run, run.model):
        found = run.model(data.test.images(size=viewer)).target
        torch.testing.assert_close(found, run.predictions.target, atol=1e-5, rtol=0)
        assert found.softmax(1).amax(1).tolist() == pytest.approx(said)
    with pytest.raises(ValueError, match=r"size=run\.model"):
        run.model(data.test.images(size=32)[:2].to("cpu"))
