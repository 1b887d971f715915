import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import pytest

import hcbm
from hcbm.book.build import build_wheel, chapter_scripts

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted((ROOT / "notebooks").glob("*.py"))


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


def text_of(path):
    outputs = [
        output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])
    ]
    return "\n".join(output.get("data", {}).get("text/markdown", "") for output in outputs)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_each_notebook_is_in_step_with_its_script_and_has_no_output(script):
    source, paired = jupytext.read(script), nbformat.read(script.with_suffix(".ipynb"), 4)

    def content(notebook):
        return [(cell.cell_type, cell.source, cell.metadata.get("tags")) for cell in notebook.cells]

    assert content(paired) == content(source), "run make notebooks"
    assert not any(cell.get("outputs") for cell in paired.cells)
    assert script in chapter_scripts(ROOT) or script.stem == "audit"


def test_the_wheel_builds_the_smoke_book_in_an_empty_folder(tmp_path):
    assert (
        python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    )
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "hcbm" / "_book" / "_toc.yml").exists()
    result = python(
        "-m",
        "hcbm",
        "book",
        "--profile",
        "smoke",
        "-p",
        "out",
        "kept",
        cwd=empty,
        PYTHONPATH=str(site),
    )
    assert result.returncode == 0, result.stderr

    html = empty / "_build" / "html"
    assert Path(result.stdout.splitlines()[-1]).samefile(html / "index.html")
    for script in chapter_scripts(ROOT):
        page = (html / "notebooks" / f"{script.stem}.html").read_text("utf-8")
        tables = [pd.read_csv(file) for file in empty.glob(f"kept/{script.stem}-*.csv")]
        assert tables
        assert f'href="../_sources/notebooks/{script.stem}.ipynb" download' in page
        assert script.stem in ("concept_shapes", "verdicts") or all("key" in t for t in tables)
        page = page.replace('src="../_images/wbcatt.png"', "")  # a photograph, not a result
        figures = page.count('src="../_images/')
        assert len(list(empty.glob(f"kept/{script.stem}-*.png"))) == figures
        captions = re.findall(r'src="../_images/.*?<p>(.*?)</p>', page, re.DOTALL)
        assert len(captions) == figures
        alts = re.findall(r'<img alt="([^"]*)" src="../_images/', page)
        assert len(set(alts)) == figures
        if script.stem == "sweep":  # one of these shares its cell with another figure
            assert sum("advantage" in alt for alt in alts) == 3
        assert all(re.search("Computed by this build|A recorded result", c) for c in captions)
        assert not re.search(r"<(script|link)[^>]*(src|href)=\"(https?:)?//", page)
        assert not re.search(
            r"\d+%\||epoch/s|output stderr|Traceback|\bnan\b", page.replace("np.nan", "")
        )
        if script.stem != "verdicts":  # which has only tables
            assert figures
        if 'class="math' in page:
            assert (html / "notebooks" / re.search(r'src="([^"?]*mathjax[^"?]*)', page)[1]).exists()

    offered = html / "_sources" / "notebooks" / "sweep.ipynb"
    assert 'href="../_sources/notebooks/sweep.ipynb"' in (html / "notebooks/sweep.html").read_text()
    result = papermill(offered, empty, subset_sizes="12,16", models="cbm", seeds=1, workers=1)
    assert result.returncode == 0, result.stderr
    assert "| Model | Size 12 | Size 16 |" in text_of(empty / "out.ipynb")


TINY_CHAPTER = """\
# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Tiny

# %% tags=["parameters"]
profile = "quick"

# %%
from hcbm.report.page import say

# %% tags=["remove-input"]
say("It scores 90.9 ± 0.8, in [this table](../book/scores.csv).")
"""


def test_an_installed_package_builds_a_site_that_serves_what_a_reader_needs(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    files = {
        "_config.yml": (ROOT / "_config.yml").read_text("utf-8"),
        "book/references.bib": "",
        "book/static/book.css": "",
        "_toc.yml": "{format: jb-book, root: book/index, parts: [{chapters: "
        "[{file: notebooks/tiny}, {file: book/manual/parameters}]}]}",
        "book/index.md": "# Tiny",
        "book/manual/parameters.md": "# Parameters\n\n## Recorded results",
        "book/scores.csv": "accuracy\n0.909\n",
        "notebooks/tiny.py": TINY_CHAPTER,
    }
    for name, text in files.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text, "utf-8")
    first = build_wheel(source, tmp_path)
    shutil.unpack_archive(first, installed, "zip")
    result = python("-m", "hcbm", "book", cwd=tmp_path, PYTHONPATH=str(installed))
    assert result.returncode == 0, result.stderr

    folder = tmp_path / "_build" / "html" / "notebooks"
    page = (folder / "tiny.html").read_text("utf-8")
    served = {Path(link).name: folder / link for link in re.findall('href="([^"]*)"', page)}
    assert served["scores.csv"].read_text() == files["book/scores.csv"]
    assert "90.9\xa0±\xa00.8" in page
    commands = f"pip install {first.name}\npapermill tiny.ipynb out.ipynb -p profile quick"
    assert commands in re.sub("<[^>]*>", "", page)
    assert served["tiny.ipynb"].exists()
    with zipfile.ZipFile(first) as before, zipfile.ZipFile(served[first.name]) as after:
        assert after.namelist() == before.namelist()


@pytest.mark.parametrize("script", chapter_scripts(ROOT), ids=lambda script: script.stem)
def test_the_cells_that_a_reader_sees_use_only_public_names(script):
    _, setup, *cells = [cell for cell in jupytext.read(script).cells if cell.cell_type == "code"]
    imports = [n for n in ast.parse(setup.source).body if isinstance(n, ast.ImportFrom)]
    private = {a.name: n.module for n in imports if n.module.startswith("hcbm") for a in n.names}
    for cell in cells:
        nodes = list(ast.walk(ast.parse(re.sub(r"show_source\([^)]*\)", "", cell.source))))
        used = {node.id for node in nodes if isinstance(node, ast.Name)} & set(private)
        hidden = "remove-input" in cell.metadata.get("tags", [])
        assert not {name for name in used if not (hidden and "report" in private[name])}
        assert set(re.findall(r"\bhcbm\.(\w+)", cell.source)) <= set(hcbm.__all__)


def test_a_failed_chapter_fails_the_build(tmp_path):
    source = tmp_path / "source"
    for name in ("book", "notebooks"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("_config.yml", "_toc.yml"):
        shutil.copy(ROOT / name, source)
    first = chapter_scripts(source)[0]
    first.write_text(first.read_text("utf-8").replace("import pandas as pd", "1 / 0"), "utf-8")
    result = python("-m", "hcbm", "book", "--profile", "smoke", "--source", source, cwd=tmp_path)
    assert result.returncode == 1
    assert f"The chapter {first.stem} failed. ZeroDivisionError" in result.stderr
    assert not (tmp_path / "_build" / "html").exists()


def papermill(name, folder, **parameters):
    options = [part for name, value in parameters.items() for part in ("-p", name, value)]
    notebook = name if isinstance(name, Path) else ROOT / "notebooks" / f"{name}.ipynb"
    return python(
        "-m", "papermill", notebook, "out.ipynb", "-p", "profile", "smoke", *options, cwd=folder
    )


def test_plain_papermill_takes_other_sizes(tmp_path):
    result = papermill("sweep", tmp_path, subset_sizes="6,12", models="cbm", seeds=1, workers=1)
    assert result.returncode == 0, result.stderr
    assert "| Model | Size 6 | Size 12 |" in text_of(tmp_path / "out.ipynb")


def test_a_misspelt_parameter_stops_the_chapter(tmp_path, store):
    result = papermill("sweep", tmp_path, subset_size="50")
    assert result.returncode != 0
    assert "not 'subset_size'. Did you mean 'subset_sizes'?" in result.stderr
    assert not list(store.glob("runs/*"))


def test_a_chapter_runs_as_a_script(tmp_path):
    result = python(ROOT / "notebooks" / "concept_shapes.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "98.81%" in result.stdout
    assert len(list(tmp_path.glob("_build/figures/concept_shapes-*.png"))) == 3


def test_the_cub_chapter_runs_on_the_data(tmp_path, shared):
    result = papermill("cub", tmp_path, cub=shared / "cub", seeds=1)
    assert result.returncode == 0, result.stderr
    text = text_of(tmp_path / "out.ipynb")
    assert "2 of CUB's 200 classes" in text
    # The main figures are computed. Only the checks on the baseline and backbones stay recorded.
    assert re.search(r"\*\*MPO on CUB.*Computed by this build", text)
    recorded = {"cub", "cub_challengers", "cub_scarce_fresh", "backbones_cub"}
    assert set(re.findall(r"results/(\w+)\.csv", text)) == recorded
