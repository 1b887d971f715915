"""Margeloiu et al.'s claims."""

from collections.abc import Iterator
from itertools import product

import pandas as pd

from hcbm.analysis.verdicts import Claim
from hcbm.report.claims.measures import NOT_MUCH, by_seed, effect, extreme, select
from hcbm.report.control import with_corrected
from hcbm.report.style import by_data
from hcbm.studies.regimes import ALL_CONCEPTS
from hcbm.studies.regions import MASKING
from hcbm.studies.tables import recorded

UNITS = "in points, or hundredths of RMSE for the grade"


def on_the_bottleneck() -> Iterator[Claim]:
    runs = recorded("one_concept").runs
    usual = select(runs, weight=1)
    single = by_data(usual[usual["concept"] != ALL_CONCEPTS])
    yield Claim(
        "A joint CBM with one concept beats the oracle",
        "§3, Table 1",
        f"The oracle's error less its own, as a mean over the concepts, {UNITS}.",
        [effect(title, _gain(rows, "joint"), above=0) for title, rows in single.items()],
    )
    yield Claim(
        "Sequential and independent ones do about as well as the oracle",
        "§3",
        "Their gain over the oracle, in percent of the joint CBM's.",
        [
            effect(
                f"{title}: {model}",
                100 * _gain(rows, model) / _gain(rows, "joint"),
                above=-50,
                below=50,
            )
            for (title, rows), model in product(single.items(), ("sequential", "independent"))
        ],
    )
    every = by_data(select(usual, concept=ALL_CONCEPTS))
    yield Claim(
        "With all the concepts, the oracle beats the joint CBM",
        "§3, Table 1",
        f"The joint CBM's error less the oracle's, {UNITS}.",
        [effect(title, -_gain(rows, "joint"), above=0) for title, rows in every.items()],
    )
    wrong = runs["concept_rmse"].fillna(1 - runs["concept_accuracy"])
    swept = by_data(runs.assign(wrong=wrong)[runs["weight"] != 1])
    yield Claim(
        "A larger λ enforces the concepts more",
        "§A.1",
        f"One concept's error at λ = 0.01 less that at 100, {UNITS}.",
        [
            effect(
                title,
                by_seed(rows, "wrong", weight=0.01) - by_seed(rows, "wrong", weight=100),
                above=0,
            )
            for title, rows in swept.items()
        ],
    )
    yield Claim(
        "The one-concept findings hold on knee X-rays",
        "Table 1",
        "Access to the X-rays needs an application, so a synthetic grade stands in above.",
    )


def on_the_use_of_concepts() -> Iterator[Claim]:
    agreement = _with_cub("attribution")

    def r2(title: str, first: str, second: str) -> "pd.Series[float]":
        return by_seed(agreement[title], "r2", first=first, second=second)

    yield Claim(
        "Joint and sequential heads weigh concepts unlike the oracle",
        "§3",
        "R² with the oracle's attributions, in percent. The paper counts 47 as low.",
        [
            effect(f"{title}: {model}", r2(title, "oracle", model), below=50)
            for title, model in product(agreement, ("joint", "sequential"))
        ],
    )
    gaps = {}
    for title in agreement:
        middle = r2(title, "oracle", "joint")
        gaps[f"{title}: first pair less second"] = r2(title, "oracle", "sequential") - middle
        gaps[f"{title}: second pair less third"] = middle - r2(title, "sequential", "joint")
    yield Claim(
        "Oracle and sequential agree most, then oracle and joint, then sequential and joint",
        "§3",
        "Differences in R² between the pairs, in that order, in points.",
        [effect(title, gap, above=0) for title, gap in gaps.items()],
    )
    for where, table in (("ConceptShapes", "reliance"), ("CUB", "reliance_cub")):
        sets = by_data(recorded(table).runs)
        yield Claim(
            f"Independent training responds best to interventions, on {where}",
            "§3",
            "Its fall in error when every concept is corrected, less the better of the joint and "
            "the sequential CBM's, in points.",
            [effect(title, _extra_fall(rows), above=0) for title, rows in sets.items()],
        )
    yield Claim(
        "Only independent training may give an interpretable, predictable and intervenable model",
        "§1, §5",
        "This sums up the claims above, and has no test of its own.",
    )
    yield Claim(
        "One-hot concepts are why the others respond worse",
        "§3",
        "The paper leaves this to future work, and we encode each data set's concepts in one way.",
    )


def on_saliency() -> Iterator[Claim]:
    for where, table in (("ConceptShapes", "saliency"), ("CUB", "saliency_cub")):
        runs = recorded(table).runs
        maps = select(runs[runs["method"] != MASKING], radius=1)
        shares = {model: by_seed(maps, "share", model=model) for model in ("joint", "independent")}
        yield Claim(
            f"Saliency falls mostly outside the concept's region, on {where}",
            "§4",
            "The percentage of a map that is inside, as a mean over concepts and four methods. "
            f"This is a low bar: a uniform map has {maps['uniform'].mean():.0%} inside.",
            [effect(model.capitalize(), share, below=50) for model, share in shares.items()],
        )
        blank = by_seed(maps, "share", model="untrained")
        yield Claim(
            f"Concepts correspond to nothing meaningful in the image, on {where}",
            "abstract, §5",
            "That percentage less an untrained network's, in points.",
            [effect(m.capitalize(), share - blank, below=NOT_MUCH) for m, share in shares.items()],
        )


def _with_cub(table: str) -> dict[str, pd.DataFrame]:
    return by_data(
        pd.concat([recorded(table).runs, recorded(f"{table}_cub").runs], ignore_index=True)
    )


def _gain(rows: pd.DataFrame, model: str) -> "pd.Series[float]":
    return by_seed(rows, "error", model="oracle") - by_seed(rows, "error", model=model)


def _extra_fall(rows: pd.DataFrame) -> "pd.Series[float]":
    rows = with_corrected(rows)
    rows["fall"] = rows["error"] - rows["corrected"]
    others = [by_seed(rows, "fall", model=model) for model in ("joint", "sequential")]
    return by_seed(rows, "fall", model="independent") - extreme("max", others)
