from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jupytext
import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@cache
def sources(name):
    cells = jupytext.read(NOTEBOOKS / f"{name}.py").cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


@pytest.fixture
def run_cell(chapter):
    """Runs the one cell that holds each text, and gives what they define, show and draw."""

    def run(name, *texts, **names):
        shown, figures = [], {}
        page = dict.fromkeys(["say", "show_table", "bullets"], lambda *said: shown.extend(said[:1]))
        page["show_figure"] = lambda figure, title, *_: figures.update({title: figure})
        scope = vars(chapter(name)) | page | names
        for text in texts:
            [source] = [source for source in sources(name) if text in source]
            exec(source, scope)
        return SimpleNamespace(**scope | {"shown": shown, "figures": figures})

    return run
