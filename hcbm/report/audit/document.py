"""Run an audit, and write it as one HTML file that needs nothing else."""

import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from torch import nn

from hcbm.data.dataset import Dataset
from hcbm.report.audit import measures
from hcbm.report.audit.sections import Audit
from hcbm.report.page import PAGE
from hcbm.support.checks import number, whole
from hcbm.support.files import write_bytes
from hcbm.support.outputs import check_output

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
    out: str | os.PathLike[str] | None = None,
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
        out: The HTML file to write, whose path is returned. Without it, the report is shown in
            the notebook, or printed.
        backbone: To freeze, as in ``Recipe``; like ``weights``.
        size: As for ``fit``.
        seeds: A count (by default 3) or a list.
        epochs: By default, fewer for more images.
        images: How many test images to attack, for each run.
        epsilon: The most that the attack may change a pixel.
    """
    path = None if out is None else check_output(out, "audit", [weights])
    images = None if images is None else whole("images", images)
    epsilon = number("epsilon", epsilon, 0, 1)
    network = {"backbone": backbone, "weights": weights}
    training = network | {"size": size, "seeds": seeds, "epochs": epochs}
    if runs is not None:
        if unused := [name for name, value in training.items() if value is not None]:
            raise ValueError(f"{unused[0]} is for training, and runs are audited as they are.")
        named, note = measures.name_runs(runs, data), ""
    else:
        named = measures.train_models(data, size, 3 if seeds is None else seeds, epochs, **network)
        note = "Nothing was tuned."
        if size is not None:
            note += f" The models learned from {size} images{' a class' * (not data.regression)}."
        if backbone is None and not data.features:
            note += (
                " The network is small and sees 64 × 64 pixels; for photographs, try a backbone."
            )
    table = measures.measure_runs(named, data)
    report = Audit(data, named, table, measures.attack_runs(named, data, images, epsilon), note)
    with PAGE.uncaptioned(keep=path is not None) as parts:
        report.show()
    if path is None:
        return None
    write_bytes(path, to_html(parts).encode())
    return path.absolute()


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
