"""Label files in the layouts that publishers use, and the manual's recipes for them."""

import json
import re
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hcbm.cli import main
from hcbm.sources.load import load

CASES = Path(__file__).parent / "label-files"
MANUAL = Path(__file__).parents[2] / "book" / "manual" / "own-data.md"
N = 30
IMAGES = [f"a{row}.jpg" for row in range(1, N + 1)]


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Work in an empty folder. Makes images, all different, and copies a case's files there."""
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")
    shades = count()

    def make(names, case=None):
        if case:
            shutil.copytree(CASES / case, ".", dirs_exist_ok=True)
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2), next(shades)).save(name, "PNG")

    return make


@pytest.fixture
def frame(draw):
    """Makes a DataFrame, and its images, from columns that repeat the given values."""

    def make(image=IMAGES, **columns):
        draw(image)
        columns = {"image": image, "label": "aaabb"} | columns
        rows = range(len(image))
        return pd.DataFrame({k: [v[row % len(v)] for row in rows] for k, v in columns.items()})

    return make


def by_image(data):
    """Each image's class and the concepts that it has."""
    return {
        path.name: (data.class_names[target], np.compress(values == 1, data.concept_names).tolist())
        for split in data.splits.values()
        for path, target, values in zip(
            split.pixels.paths, split.targets, split.concepts.numpy(), strict=True
        )
    }


def sizes(data):
    return [len(split) for split in data.splits.values()]


def recipe(title):
    """Run the manual's imports and one recipe, as they stand in the page."""
    page, names = MANUAL.read_text(encoding="utf-8"), {}
    for heading in ("## Recipes", f"### {title}"):
        exec(re.search(f"(?s){heading}\n.*?```python\n(.*?)```", page)[1], names)
    return names["data"]


def warned(source, match, **options):
    with pytest.warns(UserWarning, match=match) as caught:
        data = load(source, **options)
    assert data.warnings == [str(warning.message) for warning in caught]
    return data


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("trailing", [True, False])
def test_a_header_that_lacks_the_image_column(draw, separator, trailing):
    draw([f"photos/{n:06}.jpg" for n in range(1, N + 1)], "header-lacks-image-column")
    text = Path("traits.txt").read_text().replace(" \n", " \n" if trailing else "\n")
    Path("traits.txt").write_text(text if separator == " " else re.sub(" +", separator, text))
    data = load("traits.txt", target="Ripe")
    assert data.concept_names == ["Glossy", "Dented", "Stalked"]
    assert all((label == "1") == int(name[:6]) % 2 for name, (label, _) in by_image(data).items())
    assert by_image(data)["000001.jpg"] == ("1", ["Glossy", "Dented"])
    with pytest.raises(ValueError, match="among 'image', 'Glossy', 'Dented', 'Ripe', 'Stalked'"):
        load("traits.txt")


def test_a_last_column_without_a_name_moves_nothing(frame):
    table = frame(spotted=[0, 1], extra=["seen"]).rename(columns={"image": "leaf", "extra": ""})
    table.to_csv("labels.csv", index=False)
    assert by_image(load("labels.csv"))["a2.jpg"] == ("a", ["spotted"])


@pytest.mark.parametrize("mark", ["|", ";", "; ", ",", ", ", "&", " & ", "/", "+"])
def test_several_values_in_a_cell(draw, mark):
    draw(IMAGES, "several-values-in-a-cell")
    pd.read_csv("labels.csv").replace(r"[|&]", mark, regex=True).to_csv("labels.csv", index=False)
    data = load("labels.csv")
    signs = [f"signs: {sign}" for sign in ("Clear", "Mildew", "Rust", "Scab")]
    assert data.concept_names[:4] == signs
    assert {concept.kind for concept in data.concepts} == {"binary"}
    assert len(data.concepts) == 4 + 6
    assert by_image(data)["a2.jpg"][1][:3] == ["signs: Rust", "signs: Scab", "edge: curled"]
    assert by_image(data)["a3.jpg"][1] == ["signs: Mildew", "edge: smooth"]


@pytest.mark.parametrize("both", ["Rust Scab", "Rust and scab", "Rust\nScab", "Scab - Rust"])
def test_other_marks_divide_values_that_occur_alone(frame, both):
    data = load(frame(signs=["Rust", "Scab", both, "Rust", "Scab", None]))
    assert by_image(data)["a3.jpg"][1] == data.concept_names == ["signs: Rust", "signs: Scab"]
    assert sum(split.concepts.isnan().sum() for split in data.splits.values()) == 2 * 5


def test_a_start_that_belongs_to_the_whole_list(frame):
    edges = ["smooth", "rough - frayed", "rough - lobed&frayed", "rough - curled&lobed&frayed"]
    data = load(frame(a=edges))
    assert [[name[3:] for name in by_image(data)[image][1]] for image in IMAGES[:3]] == [
        ["smooth"],
        ["frayed", "rough"],
        ["frayed", "lobed", "rough"],
    ]


def test_lists_in_cells(frame):
    data = load(frame(signs=[["Rust", "a, b"], [], np.array(["Rust"])]))
    assert [by_image(data)[name][1] for name in IMAGES[:3]] == [
        ["signs: a, b", "signs: Rust"],
        [],
        ["signs: Rust"],
    ]
    assert not data.train.concepts.isnan().any()


@pytest.mark.parametrize(
    "levels",
    [
        ["blue", "light blue", "purple blue"],
        ["Oslo, Norway", "Bergen, Norway", "Lund, Sweden"],
        ["[0-10]", "[10-20]", "[20-30]"],
        ["H&E", "H&DAB", "PAS"],
        ["A/A", "A/B", "B/B"],
        ["[0,10]", "[10,20]", "[20,30]"],
        ["blue", "green", "blue-green"],
    ],
)
def test_a_level_with_a_mark_in_it_stays_whole(frame, levels):
    data = load(frame(a=levels))
    assert sorted(data.concept_names) == sorted(f"a: {level}" for level in levels)


@pytest.mark.parametrize("cells", [["3+3", "3+4", "3", "4", "5"], ["yes", "no", "no", "yes/no"]])
def test_a_sum_or_a_doubt_is_not_a_list(frame, cells):
    with pytest.raises(ValueError, match=r"column 'a': '(3\+3|yes/no)' is"):
        load(frame(a=cells))


def test_the_kind_settles_whether_cells_are_divided(frame):
    table = frame(a=["1 2", "2", "3 1"], b=["x|y", "x", "z"])
    data = load(table, kinds={"a": "multiple", "b": "categorical"})
    assert data.concept_names == ["a: 1", "a: 2", "a: 3", "b: x", "b: x|y", "b: z"]


def test_a_target_with_several_values(frame):
    table = frame(label=["Mass", "Edema|Mass", "Edema"])
    warned(table, r"'Edema\|Mass' list several values.*classes=")
    assert sum(sizes(load(table, classes=["Mass", "Edema"]))) == 20


@pytest.mark.parametrize("slip", ["mole.", "\uff4d\uff4f\uff4c\uff45"])
def test_a_class_that_is_a_slip_for_another(frame, slip):
    warned(frame(label=["mole", "wart", slip]), "classes are spelt like 'mole'")


def test_minus_one_in_a_scale(draw):
    draw(IMAGES, "minus-one-in-scale")
    warned("labels.csv", r"'tone' has \[-1\] beside values from 1 to 6.*missing=\[-1\]")
    data = load("labels.csv", missing=[-1])
    assert sum(split.concepts.isnan().sum() for split in data.splits.values()) == 3
    assert load("labels.csv", kinds={"tone": "ordinal"}).warnings == []


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ([0, 1, 9], "[9]"),
        ([34, 71, 999], "[999]"),
        ([-3.5, 2.25, -999], "[-999]"),
        ([1, 2, -9, -1, 3, "NA"], "[-9, -1, 'NA']"),
        ([-2, -1, 0, 2], None),
        ([1, 7, 9], None),
        ([-3, -2, -1], None),
        ([20, 85, 99], None),
        ([-1, 1], None),
    ],
)
def test_other_codes(frame, values, advice):
    if advice:
        warned(frame(a=values), re.escape(f"missing={advice}"))
    else:
        assert load(frame(a=values)).warnings == []


def test_a_code_in_the_target(frame):
    warned(frame(label=[1, 2, -1]), r"'label' has \[-1\].*classes=")


def test_a_lesion_in_several_splits(draw):
    draw([f"images/IM_{n:04}.jpg" for n in range(1, 41)], "lesion-id-leak")
    data = warned("meta.csv", 'group="lesion_id"')
    assert data.fingerprint() == load("meta.csv", ignore=["lesion_id"]).fingerprint()
    for split in load("meta.csv", group="lesion_id").splits.values():
        lesions = pd.Series([(int(path.stem[3:]) + 1) // 2 for path in split.pixels.paths])
        assert set(lesions.value_counts()) == {2}


@pytest.mark.parametrize("name", ["slide", "StudyInstanceUID", "animal_id", "Specimen No."])
def test_other_identifiers(frame, name):
    warned(frame(**{name: [f"k{row // 3}" for row in range(N)]}), f'group="{name}"')


def test_a_published_split_that_divides_patients_is_kept(frame):
    table = frame(patient=range(7), split=["train"] * 4 + ["val", "test"])
    assert sizes(warned(table, "column 'patient'.*kept as they are")) == [20, 5, 5]


def test_rows_without_a_lesion_stand_alone_if_the_group_is_given(frame):
    data = load(
        frame(lesion_id=[row // 3 if row < 21 else None for row in range(N)]), group="lesion_id"
    )
    assert any("9 rows name no group" in note for note in data.notes)


@pytest.mark.parametrize(
    "columns",
    [{"scanner_id": [1, 2, 3]}, {"lesion": "uvwxyz"}, {"label": "abcdef", "synset_id": range(6)}],
)
def test_a_few_kinds_are_not_identifiers(frame, columns):
    assert load(frame(**columns)).warnings == []


@pytest.mark.parametrize(
    "pattern",
    [
        "P{:02}_{}.jpg",
        "patient{}/study1/{}.jpg",
        "x/A{}/{}.jpg",
        "{:08}-{}.jpg",
        "b{}_jpg.rf.{}.jpg",
    ],
)
def test_an_identifier_in_the_paths(frame, pattern):
    warned(frame([pattern.format(*divmod(row, 3)) for row in range(N)]), "paths.*group=")


@pytest.mark.parametrize("pattern", ["n{0}/n{0}_{1}.jpg", "IMG_2024010{2}_{1}.jpg", "BNE_{1}.jpg"])
def test_classes_and_dates_in_the_paths_are_not_identifiers(frame, pattern):
    names = [pattern.format(row % 6, row, row % 7) for row in range(N)]
    assert load(frame(names, label="abcdef")).warnings == []


TREES = [
    f"{s}/{s}{n}.jpg" for s, k in {"train": 18, "valid": 6, "test": 6}.items() for n in range(k)
]


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("X", ""), ("x", "-")])
def test_a_class_in_one_hot_columns(draw, yes, no):
    draw(TREES, "one-hot-target")
    for file in Path().glob("*/*.csv"):
        file.write_text(file.read_text().replace(" 1", yes).replace(" 0", no))
    data = load(".", target=["Oak", "Elm", "Ash"])
    assert (data.class_names, data.concepts, sizes(data)) == (["Ash", "Elm", "Oak"], [], [18, 6, 6])
    assert [by_image(data)[f"test{n}.jpg"][0] for n in range(4)] == ["Oak", "Elm", "Ash", "Oak"]


@pytest.mark.parametrize("typed", ["Oak,Elm,Ash", "['Oak', 'Elm', 'Ash']"])
def test_one_hot_columns_on_the_command_line(draw, capsys, typed):
    draw(TREES, "one-hot-target")
    assert main(["inspect", ".", "--load", f"target={typed}"]) == 0
    assert "Classes (3)" in capsys.readouterr().out


def test_rows_that_mark_no_class_or_several(frame):
    table = frame(Oak=[1, 0, 1, 0, 1, 0], Elm=[0, 1, 0, 1, 1, 0]).drop(columns="label")
    with pytest.raises(ValueError, match=r"(?s)row 4, .*'Oak and Elm' is not one.*row 5.*classes="):
        load(table, target=["Oak", "Elm"])
    assert sum(sizes(load(table, target=["Oak", "Elm"], classes=["Oak", "Elm"]))) == 20
    with pytest.raises(ValueError, match="row 0, column 'Oak': '2' is not a mark"):
        load(table.replace(1, 2), target=["Oak", "Elm"])


def test_the_other_one_hot_columns_give_the_class_away(draw):
    draw(TREES, "one-hot-target")
    warned(".", re.escape("target=['Oak', 'Elm', 'Ash']"), target="Oak")


@pytest.mark.parametrize(
    "columns",
    [
        {"label": "abc", "is_a": [1, 0, 0], "is_b": [0, 1, 0]},
        {"label": "aab", "diagnosis": ["mole", "wart", "melanoma"]},
        {"label": "abc", "coarse_label": "xxy"},
        {"label": "ab", "sick": ["no", "yes"]},
    ],
)
def test_other_concepts_that_restate_the_class(frame, columns):
    warned(frame(**columns), "the target away.*ignore=")


def test_splits_given_as_numbers(draw):
    draw([f"b/{n}.jpg" for n in range(1, N + 1)], "numeric-split-codes")
    with pytest.raises(ValueError, match=re.escape("map({0: 'train', 1: 'val', 2: 't")) as error:
        load("metadata.csv", target="y")
    assert "ignore=" not in str(error.value)
    data = recipe("Splits given as numbers")
    assert (sizes(data), data.concept_names, data.source) == ([18, 6, 6], ["lake"], None)
    assert [path.name for path in data.val.pixels.paths[:2]] == ["3.jpg", "8.jpg"]


def test_splits_in_index_files(draw):
    draw([f"images/Q/{c}{n}.jpg" for c in "nf" for n in range(1, N + 1)], "splits-in-index-files")
    warned("meta/meta.csv", "'test_indexes.csv', .* not read", target="diagnosis", image="near")
    data = recipe("Splits given as row numbers")
    assert sizes(data) == [18, 6, 6]
    assert [path.stem for path in data.test.pixels.paths] == [f"n{n}" for n in range(25, 31)]


def test_splits_in_a_list_of_images(frame):
    frame().to_csv("labels.csv", index=False)
    Path("test_list.txt").write_text("\n".join(IMAGES[:5]))
    warned("labels.csv", "'test_list.txt' .* not read")
    data = recipe("Splits given as a list of images")
    assert [path.name for path in data.test.pixels.paths] == IMAGES[:5]


def test_a_split_and_images_in_neighbouring_folders(frame, draw):
    draw([f"Img/aligned/{name}" for name in IMAGES] + ["Anno/.keep", "Eval/list_partition.txt"])
    frame().to_csv("Anno/list.txt", index=False)
    for name in IMAGES:
        Path(name).unlink()
    assert sum(sizes(warned("Anno/list.txt", "Eval/list_partition.txt"))) == N


def test_other_splits_that_are_not_used(frame, draw):
    warned(frame(partition=[0, 1, 2]), "column 'partition' is not used")
    warned(frame([f"{'train' if n % 3 else 'test'}/{n}.jpg" for n in range(N)]), "split folders")
    draw(TREES, "one-hot-target")
    warned("train/_classes.csv", "test/_classes.csv", target=["Oak", "Elm", "Ash"])


def test_concepts_in_a_second_table(draw):
    draw([f"images/h{n:04x}.jpg" for n in range(1, 21)], "concepts-in-second-table")
    data = recipe("Concepts in a second table, and rows to leave out")
    assert (data.class_names, data.concept_names) == (["a", "b"], ["Blister", "Crust"])
    assert len(by_image(data)) == 18
    assert "h000a.jpg" not in by_image(data)
    assert by_image(data)["h0004.jpg"] == ("a", ["Blister"])


def test_concepts_given_for_each_class(draw):
    kinds = ("newt", "pond+skater", "heron")
    draw([f"JPEGImages/{k}/{k}_{n}.jpg" for k in kinds for n in range(9)], "class-level-concepts")
    data = recipe("Concepts given for each class")
    assert (len(data.class_names), len(data.concepts)) == (3, 4)
    assert by_image(data)["newt_0.jpg"] == ("newt", ["wet", "legs"])
    assert by_image(data)["heron_8.jpg"] == ("heron", ["winged", "legs", "grey"])
    assert any("'predicates.txt'" in note for note in load(".").notes)


def test_patients_named_in_the_paths(frame):
    frame([f"P{row // 3}_{row}.jpg" for row in range(N)]).to_csv("labels.csv", index=False)
    for split in recipe("Patients named in the paths").splits.values():
        assert len(split) == 3 * len({path.name[:2] for path in split.pixels.paths})


@pytest.mark.parametrize("path", [".", "train", "train/metadata.jsonl"])
def test_json_lines(draw, path):
    draw([f"train/{name}" for name in IMAGES], "jsonl-metadata")
    data = load(path)
    assert (data.class_names, data.concept_names) == (["a", "b"], ["striped"])
    assert [by_image(data)[name] for name in IMAGES[1:3]] == [("a", ["striped"]), ("b", [])]


def test_json_lines_with_absent_keys_and_a_damaged_line(frame):
    records = frame(width=[0.125, 2.5]).to_dict("records")
    del records[0]["width"]
    Path("metadata.jsonl").write_text("\r\n".join(map(json.dumps, records)) + "\n\n")
    assert load(".").fingerprint() == load(pd.DataFrame(records)).fingerprint()
    Path("metadata.jsonl").write_text('{"image": "a1.jpg"}\n[1]')
    with pytest.raises(ValueError, match="row 2 is not one JSON object"):
        load(".")


def test_other_formats_are_left_to_pandas(frame):
    frame().to_json("labels.json", orient="records")
    with pytest.raises(ValueError, match=r"Read labels\.json with pandas"):
        load("labels.json")
    assert sum(sizes(load(pd.read_json("labels.json")))) == N


def test_a_table_is_preferred_to_json_lines_beside_it(frame):
    frame().to_csv("leaves.csv", index=False)
    Path("metadata.jsonl").write_text("{}")
    assert sum(sizes(load("."))) == N


@pytest.mark.parametrize("layout", ["{c}", "photos/{c}", "{c}/images", "{s}/{c}", "{c}/seg_{s}"])
def test_class_folders(draw, layout):
    splits = ["train"] * 6 + ["valid"] * 2 + ["Testing"] * 2
    names = [
        f"{layout}/{{c}}{{n}}.jpg".format(c=c, s=s, n=n)
        for c in ("bus", "train")
        for n, s in enumerate(splits)
    ]
    draw(names)
    data = load(".")
    assert (data.name, data.class_names, data.concepts) == ("data", ["bus", "train"], [])
    assert all(name.startswith(label) for name, (label, _) in by_image(data).items())
    if "{s}" in layout:
        assert [path.stem for path in data.val.pixels.paths] == ["bus6", "bus7", "train6", "train7"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.jpg", "train/b/2.jpg", "test/3.jpg"], "'test/3.jpg' lacks the class"),
        (["train/a/1.jpg", "test/b/2.jpg", "extra/a/3.jpg"], "'extra/a/3.jpg' lacks"),
        (["images/1.png", "masks/1.png"], "holds no table"),
        (["images/A/1.jpg", "images/B/2.jpg", "meta/meta.csv"], "Give one of 'meta.meta.csv'"),
    ],
)
def test_folders_that_are_not_classes(draw, names, message):
    draw(names)
    with pytest.raises(ValueError, match=message):
        load(".")


def test_a_data_frame_reads_like_its_file(frame):
    table = frame(
        a=[1.0, 0.0, None], b=["x", "y", "z", None], c=[1.234, 5.0, 0.125], d=[True, False]
    )
    table.to_csv("labels.csv", index=False)
    forms = [table, table.convert_dtypes(), table.set_index("image"), table.astype("category")]
    assert {load(form).fingerprint() for form in forms} == {load("labels.csv").fingerprint()}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table[:0], {}, "no rows"),
        (lambda table: table.replace("b", None), {}, "DataFrame, row 3, column 'label': a blank"),
        (lambda table: table.replace("a2.jpg", "gone.jpg"), {}, "row 1, .*does not exist"),
        (lambda table: table, {"sheet": "one"}, "sheet= does not apply"),
        (lambda table: table, {"per_image": True}, "per_image= does not apply"),
    ],
)
def test_a_data_frame_gets_the_same_checks(frame, change, options, message):
    with pytest.raises(ValueError, match=message):
        load(change(frame()), **options)


@pytest.mark.parametrize("options", [{}, {"target": "mel"}, {"target": "diagnosis"}])
@pytest.mark.parametrize("index", [True, False])
def test_a_refusal_quotes_the_header(draw, options, index):
    table = pd.DataFrame({"image_id": ["I1", "I2"], "dx": ["mel", "class"], "age": [50, 65]})
    table.to_csv("meta.csv", index=index)
    with pytest.raises(ValueError, match="'image_id', 'dx', 'age'"):
        load("meta.csv", **options)
