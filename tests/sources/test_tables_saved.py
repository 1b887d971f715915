"""A table as people really save it gives the same data set as a clean one."""

import openpyxl
import pytest
from PIL import Image

from hcbm.sources.load import load

CLEAN = """image,label,split,spotted,width
img/a.png,café,train,1,0.5
img/b.png,None,train,0,1.125
img/c.png,café,train,0,
img/d.png,None,val,1,2
img/e.png,café,test,1,3.25
"""
ROWS = [line.split(",") for line in CLEAN.splitlines()]


def joined(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for shade, name in enumerate("abcde"):
        Image.new("L", (2, 2 + shade), shade).save(tmp_path / "img" / f"{name}.png")

    def save_and_load(content, **options):
        path = tmp_path / "labels.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **options)

    return save_and_load


SAVED = {
    "tabs": joined(ROWS, "\t"),
    "bars": joined(ROWS, "|"),
    "decimal commas": joined(ROWS, ";").replace(".", ",").replace(",png", ".png"),
    "sep line": "sep=~\r\n" + joined(ROWS, "~"),
    "title": "Cells, by class\nMade on,Monday\n\n" + CLEAN,
    "footer": CLEAN + "Total,,,3,6.875\nSource: our lab\n",
    "repeated header": joined([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "blanks": ",,\n" + "\n".join(joined([["", *row[:2], "", *row[2:], ""]]) for row in ROWS),
    "index": joined([[str(n - 1) if n else "", *row] for n, row in enumerate(ROWS)]),
    "R index": joined([ROWS[0], *([str(n), *row] for n, row in enumerate(ROWS[1:], 1))]),
    "spaces": joined(ROWS, "\xa0 , "),
    "quotes": joined([[f'"{cell}"' for cell in row] for row in ROWS], ", "),
    "case": CLEAN.replace("image,label,split", "File_Name,CLASS,Split").replace(
        "c.png,c", "c.png,C"
    ),
    "split words": CLEAN.replace("train", "Training").replace("val", "validation set"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "another machine": CLEAN.replace("img/", "C:\\Users\\Me\\Cells\\IMG\\"),
    "another folder": CLEAN.replace("img/", "C:\\Users\\Me\\Pictures\\"),
    "separated by spaces": joined([[cell or "NA" for cell in row] for row in ROWS], "  "),
    "bare names": CLEAN.replace("img/", ""),
    "no extensions": CLEAN.replace(".png", ""),
    "one path in capitals": CLEAN.replace("img/b.png", "IMG/B.PNG"),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_agree(read, form):
    assert read(SAVED[form]).fingerprint() == read(CLEAN).fingerprint()


@pytest.mark.parametrize(("encoding", "shown"), [("cp1252", "café"), ("mac_roman", "cafŽ")])
def test_text_that_is_not_unicode_is_taken_for_windows_text(read, encoding, shown):
    data = read(CLEAN.encode(encoding))
    assert (data.class_names, data.train.targets.tolist()) == ([shown, "None"], [0, 1, 0])
    assert any("is read as cp1252; encoding=" in note for note in data.notes)
    assert read(CLEAN.encode(encoding), encoding=encoding).class_names[0] == "café"


def test_a_byte_order_mark_gives_the_order_of_bytes(read):
    assert read(("\ufeff" + CLEAN).encode("utf-16-be")).class_names == ["café", "None"]


@pytest.mark.parametrize("name", ["猫", "żółw", "кошка", "a\u200bb", "½", "×"])
def test_utf_8_is_never_taken_for_another_encoding(read, name):
    assert name in read(CLEAN.replace("café", name)).class_names


def test_the_clean_table(read):
    data = read(CLEAN)
    assert data.class_names == ["café", "None"]
    assert data.train.targets.tolist() == [0, 1, 0]
    assert data.train.concepts.nan_to_num(-9).tolist() == [[1, 0.5], [0, 1.125], [0, -9]]
    assert data.train.pixels.shapes == ((2, 2), (3, 2), (4, 2))


def test_the_format_can_be_given(read):
    text = "label~image~a~b~c~d\n" + joined(ROWS, "~").replace("café", "żółw")
    data = read(text.encode("cp1250"), encoding="cp1250", separator="~", header_row=2, decimal=",")
    assert data.class_names == ["None", "żółw"]
    assert data.train.concepts[1, 1] == 1125


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (joined(ROWS[:1]), "no rows of data"),
        (joined(ROWS[1:]), "row 1: .* looks like data"),
        (CLEAN.replace("0.5", "0,5"), "row 2: '5' is beyond"),
        (CLEAN.replace("1.125", '"1.125'), "row 3: the quote .* is never closed"),
        (SAVED["no extensions"].replace("1.125", '"1.125'), "row 3: the quote"),
        (SAVED["no extensions"].replace("None", '"None'), "row 3: the quote"),
        (joined(ROWS, " "), "row 4: there are fewer cells"),
        (joined(ROWS, ";").replace("0.5", "976").replace("3.25", "9"), "row 3, .*thousands"),
        (CLEAN.replace("None", "No\0ne"), "row 3: a NUL byte"),
        ("Title\n\n" + CLEAN.replace("val", "vla"), "row 7, column 'split': 'vla'"),
    ],
)
def test_a_damaged_table_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_namesake_never_stands_in_for_an_image(read, tmp_path):
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/a.png").write_bytes((tmp_path / "img/a.png").read_bytes())
    with pytest.raises(ValueError, match=r"'a\.png' could be any of"):
        read(SAVED["bare names"])
    assert len(read(SAVED["bare names"], image_root=tmp_path / "img").train) == 3
    (tmp_path / "img/a.png").rename(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"row 2, .* does not exist"):
        read(CLEAN)


@pytest.fixture
def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Cells")
    for row in [["Cells"], [], ROWS[0]]:
        sheet.append(row)
    for *text, spotted, width in ROWS[1:]:
        sheet.append([*text, spotted == "1", float(width) if width else None])
    return book


def test_a_workbook(read, workbook, tmp_path):
    path, clean = tmp_path / "cells.xlsx", read(CLEAN).fingerprint()
    workbook.save(path)
    assert load(path).fingerprint() == load(path, decimal=",").fingerprint() == clean
    workbook.copy_worksheet(workbook["Cells"])
    workbook.save(path)
    with pytest.raises(ValueError, match="sheet="):
        load(path)
    assert load(path, sheet="cells").fingerprint() == clean


@pytest.mark.parametrize("value", [1e-5, 1.234e-5, 2.5e-5, 2e16, 1.234, 1234.567])
def test_a_workbook_keeps_small_and_large_numbers(read, workbook, tmp_path, value):
    workbook["Cells"]["E4"] = value
    workbook.save(tmp_path / "cells.xlsx")
    widths = load(tmp_path / "cells.xlsx").train.concepts[:, 1]
    assert widths[0].item() == pytest.approx(value, rel=1e-6, abs=0)


@pytest.mark.parametrize("areas", [["A1:E1"], ["D5:D6"], ["C4:C6", "A1:E2"]])
def test_merged_cells_are_filled(read, workbook, tmp_path, areas):
    for area in areas:
        workbook["Cells"].merge_cells(area)
    workbook.save(tmp_path / "cells.xlsx")
    assert load(tmp_path / "cells.xlsx").fingerprint() == read(CLEAN).fingerprint()


def test_a_cell_merged_across_columns_fills_them(read, workbook, tmp_path):
    workbook["Cells"]["D4"] = 1
    workbook["Cells"].merge_cells("D4:E4")
    workbook.save(tmp_path / "cells.xlsx")
    assert load(tmp_path / "cells.xlsx").train.concepts[0].tolist() == [1, 1]


def test_merged_headers(read, workbook, tmp_path):
    sheet, path = workbook["Cells"], tmp_path / "cells.xlsx"
    for column, title in zip("ABCD", [*ROWS[0][:3], "Findings"], strict=True):
        sheet[f"{column}2"] = title
    for area in ("A2:A3", "B2:B3", "C2:C3", "D2:E2"):
        sheet.merge_cells(area)
    workbook.save(path)
    assert load(path).fingerprint() == read(CLEAN).fingerprint()
    sheet.unmerge_cells("D2:E2")
    sheet["D2"] = None
    sheet.merge_cells("D3:E3")
    workbook.save(path)
    with pytest.raises(ValueError, match="merged header D3:E3 covers several columns"):
        load(path)


def test_a_workbook_that_cannot_be_read(workbook, tmp_path):
    path = tmp_path / "cells.xlsx"
    workbook["Cells"]["E4"] = "=1/2"
    workbook.save(path)
    with pytest.raises(ValueError, match="cell E4: the formula '=1/2' has no result"):
        load(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="is damaged"):
        load(path)
