"""Opsahl and Antun's claims about accuracy and concepts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from hcbm.analysis.verdicts import Claim
from hcbm.models.architectures import CONCEPT_MODELS, MODELS
from hcbm.report.claims.measures import NO_WORSE, NOT_MUCH, by_seed, effect, extreme, lead, select
from hcbm.report.style import HYBRIDS, name
from hcbm.studies.replication import CLASSES, ENDS, FEW, MANY, SIGNALS
from hcbm.studies.tables import recorded

RIVALS = ("standard", "cbm")


def on_accuracy() -> Iterator[Claim]:
    shapes, birds = (
        recorded("data_efficiency").runs,
        select(recorded("cub").runs, bottleneck="soft"),
    )
    for rival in RIVALS:
        yield Claim(
            f"Hybrids beat {name(rival)} when data is scarce",
            "abstract, §5.1",
            f"The hybrids' lead in accuracy at size {FEW}, in points.",
            [
                effect(f"{c} classes", lead(shapes, rival, classes=c, size=FEW), above=0)
                for c in CLASSES
            ],
        )
    narrowing = lead(shapes, "standard", size=FEW) - lead(shapes, "standard", size=MANY)
    yield Claim(
        "Their lead is greatest when data is scarce",
        "abstract",
        f"Their lead over the standard model at size {FEW}, less that at {MANY}, in points.",
        [effect("Mean of the three sets", narrowing, above=0)],
    )
    for title, table, source in (("ConceptShapes", shapes, "Figure 7"), ("CUB", birds, "Figure 5")):
        yield _generally_best(f"Hybrids generally do best on {title}", source, table)
    yield Claim(
        "On CUB too, they lead when data is scarce",
        "§5.1, Figure 5",
        "Their lead at size 5, in points.",
        [effect(f"Against {name(r)}", lead(birds, r, size=5), above=0) for r in RIVALS],
    )
    yield Claim(
        "The oracle gets every CUB image right",
        "Figure 5",
        "Its accuracy in percent, as a mean over the sizes.",
        [effect("CUB", by_seed(birds, model="oracle"), above=100 - NO_WORSE)],
    )


def on_variations() -> Iterator[Claim]:
    signal, five = recorded("signal").runs, recorded("five_concepts").runs
    nine = select(recorded("data_efficiency").runs, size=ENDS)
    useless = select(signal, signal=0.5)
    yield Claim(
        "Hybrids lose nothing when the concepts are useless",
        "§A.2",
        "Their lead over the standard model at s = 0.5, in points.",
        [effect(f"Size {n}", lead(useless, "standard", size=n), above=-NO_WORSE) for n in ENDS],
    )
    yield Claim(
        "They do so by giving the concepts little weight",
        "§A.2",
        "The paper offers this as a guess. We measure reliance on concepts only at s = 0.98.",
    )
    yield Claim(
        "Every model improves as s rises",
        "§A.2",
        "The least-squares slope of accuracy, in points for each 0.1 of s.",
        [
            effect(
                "The flattest model", extreme("min", [_slope(signal, m) for m in MODELS]), above=0
            )
        ],
    )
    fall = by_seed(nine, model="oracle") - by_seed(five, model="oracle")
    yield Claim(
        "With five concepts the oracle does worse",
        "§A.2",
        "Its accuracy with nine concepts, less that with five, in points.",
        [effect("Mean of the three sets", fall, above=0)],
    )
    yield Claim(
        "With five concepts the hybrids' lead narrows",
        "§A.2",
        "Their lead over the standard model with nine concepts, less that with five, in points.",
        [
            effect(
                "Mean of the three sets", lead(nine, "standard") - lead(five, "standard"), above=0
            )
        ],
    )
    yield _generally_best("With five concepts hybrids still do best", "§A.2", five)

    shapes = pd.concat([select(nine, classes=10), recorded("hard_bottleneck").runs])
    for title, table in (("CUB", recorded("cub").runs), ("ConceptShapes", shapes)):
        yield Claim(
            f"A hard bottleneck hurts only the CBM, on {title}",
            "§A.1" + ", which tries only CUB" * (title != "CUB"),
            "Accuracy with a soft bottleneck less that with a hard one, in points, over the sizes.",
            [
                effect("The CBM", _rounding_cost(table, "accuracy", "cbm"), above=0),
                effect(
                    "The hybrids",
                    _rounding_cost(table, "accuracy", HYBRIDS),
                    above=-NOT_MUCH,
                    below=NOT_MUCH,
                ),
            ],
        )


def on_concepts() -> Iterator[Claim]:
    shapes, cub = select(recorded("data_efficiency").runs, size=MANY), recorded("cub")

    def worst(classes: int) -> "pd.Series[float]":
        scores = [
            by_seed(shapes, "concept_accuracy", classes=classes, model=m) for m in CONCEPT_MODELS
        ]
        return extreme("min", scores)

    yield Claim(
        "ConceptShapes' concepts are learned",
        "§5.2",
        f"The worst model's concept accuracy at size {MANY}, in percent.",
        [effect(f"{classes} classes", worst(classes), above=95) for classes in CLASSES],
    )
    birds = select(cub.runs, size="all")
    guessing = sum(cub.data["mpo_all_absent"]) / cub.data["concepts"]
    errors = birds.assign(errors=(1 - birds["concept_accuracy"]) / guessing)
    best = extreme(
        "min", [by_seed(errors, "errors", model=m, bottleneck="soft") for m in CONCEPT_MODELS]
    )
    yield Claim(
        "CUB's concepts are learned no better than by guessing",
        "§5.2",
        "The best model's concept errors on all the images, in percent of those of *all absent*.",
        [effect("CUB", best, above=90)],
    )
    yield Claim(
        "About half of CUB's images have 15 or more wrong concepts",
        "§5.2",
        "That share depends on having all 200 classes. The [CUB chapter](cub.ipynb) has our curve.",
    )
    change = _rounding_cost(birds, "concept_accuracy", CONCEPT_MODELS)
    yield Claim(
        "A hard bottleneck hardly changes how well concepts are learned",
        "§A.1",
        "Concept accuracy with a soft bottleneck less that with a hard one, in points.",
        [effect("CUB, all the images", change, above=-NOT_MUCH, below=NOT_MUCH)],
    )
    yield Claim(
        "CUB's concept labels are ambiguous, and ConceptShapes' are not",
        "§1, §5.2",
        "That needs people to label the images again.",
    )


def _generally_best(statement: str, source: str, table: pd.DataFrame) -> Claim:
    effects = [effect(f"Against {name(rival)}", lead(table, rival), above=0) for rival in RIVALS]
    return Claim(statement, source, "Their lead in points, averaged over the sweep.", effects)


def _rounding_cost(table: pd.DataFrame, column: str, model: object) -> "pd.Series[float]":
    soft, hard = (by_seed(table, column, model=model, bottleneck=kind) for kind in ("soft", "hard"))
    return soft - hard


def _slope(table: pd.DataFrame, model: str) -> "pd.Series[float]":
    scores = pd.concat([by_seed(table, model=model, signal=s) for s in SIGNALS], axis=1).dropna()
    return pd.Series(np.polyfit(SIGNALS, scores.T, 1)[0] / 10, scores.index)
