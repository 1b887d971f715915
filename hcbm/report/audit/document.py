"""Run an audit, and write it as two HTML pages that need nothing else."""

import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from torch import nn

from hcbm.data.dataset import Dataset
from hcbm.report.audit import measures
from hcbm.report.audit.examples import show_examples
from hcbm.report.audit.sections import Audit
from hcbm.report.page import PAGE
from hcbm.support.checks import number, whole
from hcbm.support.files import write_bytes
from hcbm.support.outputs import Place, check_output

STYLE = """
body { font: 17px/1.55 system-ui, sans-serif; color: #222; max-width: 54rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
li { margin: 0.5rem 0; }
img { display: block; max-width: 100%; margin: 1.5rem auto 0; }
img + p { font-size: 0.88em; color: #555; }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 0.88em; }
th, td { padding: 0.3rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left; }
td { white-space: nowrap; }
pre { background: #f5f5f5; padding: 0.8rem; white-space: pre-wrap; font-size: 0.8em; }
"""


def audit(
    data: Dataset,
    runs: Any = None,
    out: Place | None = None,
    *,
    backbone: str | nn.Module | None = None,
    weights: str | None = None,
    size: int | None = None,
    seeds: Any = None,
    epochs: int | None = None,
    images: int | None = None,
    epsilon: float = 8 / 255,
) -> Path | None:
    """Test some models in every way that has a meaning, and say which to use and how far.

    Args:
        data: With concepts.
        runs: Runs or their keys, or a dictionary that names them (a run or a list each). By
            default, up to eight models are trained with the settings below.
        out: The HTML report to write, whose path is returned. It holds none of your images, file
            names or identifiers: those go on a second page, ``NAME-examples.html``. Without
            ``out``, both are shown in the notebook, or printed.
        backbone: To freeze, as in ``Recipe``; like ``weights``.
        size: As for ``fit``.
        seeds: A count (by default 3) or a list.
        epochs: By default, fewer for more images.
        images: How many test images to attack, for each run.
        epsilon: The most that the attack may change a pixel.
    """
    paths = [] if out is None else checked_pages(out, [weights])
    images = None if images is None else whole("images", images)
    epsilon = number("epsilon", epsilon, 0, 1)
    network = {"backbone": backbone, "weights": weights}
    training = network | {"size": size, "seeds": seeds, "epochs": epochs}
    if runs is not None:
        if unused := [name for name, value in training.items() if value is not None]:
            raise ValueError(f"{unused[0]} is for training, and runs are audited as they are.")
        (named, data), note = measures.name_runs(runs, data), ""
    else:
        seeds = 3 if seeds is None else seeds
        named, note = measures.train_models(data, size, seeds, epochs, **network)
    table = measures.measure_runs(named, data)
    report = Audit(data, named, table, measures.attack_runs(named, data, images, epsilon), note)
    with PAGE.uncaptioned(keep=bool(paths)) as first:
        report.show()
    with PAGE.uncaptioned(keep=bool(paths)) as second:
        show_examples(report)
    for path, parts in zip(paths, (first, second), strict=False):
        write_bytes(path, to_html(parts).encode())
    return paths[0].absolute() if paths else None


def checked_pages(out: Place, inputs: Sequence[Place | None]) -> list[Path]:
    """Where the report goes, and its examples."""
    report = check_output(out, "audit", inputs)
    return [report, check_output(report.with_stem(f"{report.stem}-examples"), "audit", inputs)]


def to_html(parts: list[dict[str, Any]]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Audit of concept models</title>\n<style>{STYLE}</style>\n"
        f"<body>\n<h1>Audit of concept models</h1>\n{''.join(_rendered(parts))}</body>\n</html>\n"
    )


def _rendered(parts: list[dict[str, Any]]) -> Iterator[str]:
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")
    for part in parts:
        if "image/png" in part:
            source = f"data:image/png;base64,{part['image/png']}"
            yield f'<img alt="{html.escape(part["alt"])}" width="{part["width"]}" src="{source}">\n'
        else:
            yield markdown.render(part["text/markdown"])
