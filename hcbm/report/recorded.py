"""What chapters say of recorded results."""

import json

import pandas as pd

from hcbm.studies.tables import Results
from hcbm.support.text import plain


def provenance(results: Results, parameter: str) -> str:
    """What data and weights the results come from, and how to compute them if they are recorded."""
    (train, val, test), about = results.data["images"], results.data
    weights = plain(results.runs["backbone"].dropna().iloc[0])
    facts = (
        f"The data has {about['classes']} classes, with {train:,} training, {val:,} validation "
        f"and {test:,} test images. The backbone is timm's {weights}."
    )
    if " " not in results.origin:
        return facts
    return (
        f"**This chapter shows recorded results**, since the build was not given the data. {facts} "
        "To compute them, [get the data](../book/manual/datasets.md) and run "
        f"`hcbm book -p {parameter} PATH`."
    )


def by_classes(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {f"{classes} classes": rows for classes, rows in runs.groupby("classes")}


def curves(runs: pd.DataFrame, concepts: int) -> dict[str, list[list[float]]]:
    """Each concept model's MPO curves, one a run."""
    with_curves = runs.dropna(subset="mpo").groupby("model", sort=False)["mpo"]
    return {
        str(m): [(json.loads(c) + [0] * concepts)[:concepts] for c in column]
        for m, column in with_curves
    }
