"""One name, colour and marker for each model. The colours are Okabe and Ito's, and Tol's."""

from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure


class Look(NamedTuple):
    name: str
    colour: str
    marker: str


class Looks(dict[str, Look]):
    """A second recipe of one kind, such as ``cbm #2``, has its colour and a numbered marker."""

    def __missing__(self, key: str) -> Look:
        kind, number = key.split(" #")
        return Look(f"{self[kind].name} #{number}", self[kind].colour, f"${number}$")


LOOKS = Looks(
    standard=Look("Standard", "#333333", "s"),
    cbm=Look("CBM", "#E69F00", "o"),
    cbm_untuned=Look("CBM, defaults", "#E69F00", "+"),
    cbm_hard=Look("CBM, hard", "#E69F00", "*"),
    joint=Look("Joint", "#882255", "d"),
    sequential=Look("Sequential", "#999933", "<"),
    independent=Look("Independent", "#332288", ">"),
    hard=Look("Independent, hard", "#44AA99", "X"),
    cbm_res=Look("CBM-Res", "#0072B2", "^"),
    cbm_skip=Look("CBM-Skip", "#56B4E9", "v"),
    scm=Look("SCM", "#009E73", "D"),
    oracle=Look("Oracle", "#CC79A7", "P"),
    untrained=Look("Untrained", "#8C8C8C", "x"),
)
HYBRIDS = ("cbm_res", "cbm_skip", "scm")
ACCENT, MUTED = "#D55E00", "#8C8C8C"  # for what is not a model


def name(model: str) -> str:
    """A model's name in a sentence."""
    kind, mark, number = model.partition(" #")
    spelt = {
        "standard": "the standard model",
        "oracle": "the oracle",
        "cbm": "the CBM",
        "scm": "the SCM",
        "cbm_hard": "the hard CBM",
        "hard": "the independent hard CBM",
    } | {regime: f"the {regime} CBM" for regime in ("joint", "sequential", "independent")}
    return spelt.get(kind, LOOKS[kind].name) + mark + number


def short(data: str) -> str:
    """A data set's name, for a panel's title."""
    return data.removeprefix("ConceptShapes (").partition(", s =")[0].partition(" (")[0]


def by_data(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {short(str(data)): rows for data, rows in table.groupby("data", sort=False)}


def canvas(width: float, height: float, rows: int = 1, columns: int = 1, **shared: Any) -> Any:
    """A figure and its axes. It is not pyplot's, so nothing shows until it is asked to."""
    style: Any = {
        "font.size": 9.5,
        "axes.titlesize": 10,
        "legend.frameon": False,
        "text.parse_math": False,
    }
    style |= {"axes.grid": True, "axes.axisbelow": True, "grid.color": "#E8E8E8"}
    style |= {"axes.edgecolor": ".8", "xtick.bottom": False, "ytick.left": False}
    matplotlib.rcParams.update(style | {"axes.spines.top": False, "axes.spines.right": False})
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **shared)


def shifts(count: int, step: float) -> list[float]:
    """Offsets that keep error bars from hiding each other."""
    return [step * (index - (count - 1) / 2) for index in range(count)]


def with_legend(figure: Figure) -> Figure:
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    order = [look.name for look in LOOKS.values()]
    labels = sorted(entries, key=lambda label: order.index(label) if label in order else len(order))
    if labels:
        place: Any = "outside upper center"
        columns = len(labels) if len(labels) < 6 else 4
        figure.legend([entries[label] for label in labels], labels, loc=place, ncols=columns)
    return figure
