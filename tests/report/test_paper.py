import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import hcbm
from hcbm.report import page

SIX = ["standard", "cbm", "cbm_res", "cbm_skip", "scm", "oracle"]
ODD = ["_mine", "50% noise & more", "$a_b^c^d$", "a model with a very long name, " * 2]


def runs(models=("cbm",), sizes=(50,), metric="accuracy", **columns):
    """Three seeds, 0.01 apart: the t interval reaches 4.303 * 0.01 / sqrt(3) = 0.0248 each way."""
    return pd.DataFrame(
        {"model": model, "size": size, "seed": seed, metric: 0.5 + m / 20 + s / 50 + seed / 100}
        | columns
        for m, model in enumerate(models)
        for s, size in enumerate(sizes)
        for seed in range(3)
    )


def small():
    return Figure((3.25, 2.8)).subplots()


def lines(ax):
    return {bars.get_label(): bars.lines[0].get_ydata().tolist() for bars in ax.containers}


@pytest.mark.parametrize(
    ("models", "sizes"),
    [
        (SIX, [50, 100, 150, 200, 250]),
        (ODD, [5, 10, 11, 12, 1000, 1100, "all"]),
        (["cbm"], ["all"]),
    ],
)
def test_a_plot_is_legible_in_one_column(models, sizes):
    ax = small()
    assert hcbm.plot(runs(models, sizes), ax=ax) is ax
    ax.figure.draw_without_rendering()
    ticks = sorted((t.get_window_extent() for t in ax.get_xticklabels()), key=lambda box: box.x0)
    boxes = [*ticks, *(a.get_window_extent() for a in (ax.legend_, ax.xaxis.label, ax.yaxis.label))]
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert ax.bbox.height > 0.4 * ax.figure.bbox.height
    assert len(ax.legend_.get_texts()) == len(models)
    assert [len(points) for points in lines(ax).values()] == [len(sizes)] * len(models)
    assert len(ticks) == len(sizes) or models == ODD


def test_every_recipe_and_data_set_gets_a_line_but_a_tuned_model_keeps_one():
    tuned = runs(["scm"], [10, 20]).assign(recipe=lambda t: "lr=" + t["size"].astype(str))
    both = pd.concat([tuned, runs(recipe="slow"), runs(recipe="fast")])
    assert [*lines(hcbm.plot(both, ax=small()))] == ["SCM", "CBM, slow", "CBM, fast"]
    sets = pd.concat([runs(sizes=[10], data="A"), runs(sizes=[20], data="B")])
    assert hcbm.tabulate(sets).index.tolist() == ["CBM, A", "CBM, B"]


def test_sizes_read_from_a_file_are_put_in_order():
    table = runs(sizes=["all", "100", "20"])
    assert hcbm.tabulate(table).columns.tolist() == [20, 100, "all"]
    assert lines(hcbm.plot(table, ax=small()))["CBM"] == pytest.approx([55, 53, 51])


def test_the_metric_and_the_interval_are_summarises():
    assert hcbm.tabulate(runs()).loc["CBM", 50] == "51.0 ± 2.5"
    assert hcbm.tabulate(runs(metric="rmse")).loc["CBM", 50] == "0.510 ± 0.025"
    assert hcbm.plot(runs(metric="rmse"), ax=small()).get_ylabel() == "Test RMSE"
    uneven = runs(metric="balanced_accuracy", accuracy=0.9, score="balanced_accuracy")
    assert hcbm.tabulate(uneven).loc["CBM", 50] == "51.0 ± 2.5"

    few = runs(test_size=20).assign(accuracy=lambda t: t["accuracy"] + 0.4)
    mean, low, high = 100 * hcbm.summarise(few).loc[0, "mean":"high"]
    assert hcbm.tabulate(few, interval="seeds").loc["CBM", 50] == "91.0 ± 2.5"
    assert hcbm.tabulate(few).loc["CBM", 50] == f"91.0 ± {mean - low:.1f}"
    [bar] = hcbm.plot(few, ax=small()).containers[0].lines[2][0].get_segments()
    assert np.array(bar)[:, 1] == pytest.approx([low, high])


def test_names_survive_latex():
    table = hcbm.tabulate(runs(["my_model", "50% A&B"], [10, 20]))
    assert table.index.tolist() == ["my_model", "50% A&B"]
    assert r"my\_model & 51.0 ± 2.5 & 53.0" in table.to_latex()
    assert r"50\% A\&B & 58.0" in table[[20]].to_latex(caption="Mine")


def test_a_users_pdf_has_no_type_3_font_and_their_settings_stay(tmp_path):
    with matplotlib.rc_context({"pdf.fonttype": 3, "font.size": 10}):
        ax = hcbm.plot(runs())
        pyplot.savefig(tmp_path / "mine.pdf")
        assert [matplotlib.rcParams[name] for name in ("pdf.fonttype", "font.size")] == [3, 10]
    assert pickle.dumps(ax.figure)
    pyplot.close(ax.figure)
    content = (tmp_path / "mine.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


def test_a_chapter_saves_a_pdf_and_replaces_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE", page.Page("mine", "smoke", tmp_path))
    page.show_figure(small().figure, "One", "")
    content = (tmp_path / "mine-one.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content
    page.PAGE.begin("mine", "smoke", tmp_path)
    small().figure.savefig(tmp_path / "mine-one.pdf")
    with pytest.raises(ValueError, match="no chapter figure that hcbm wrote"):
        page.PAGE.begin("mine", "smoke", tmp_path)
