"""Our own claims, about ``Recipe.efficient``."""

from collections.abc import Iterator

import pandas as pd

from hcbm.analysis.verdicts import Claim
from hcbm.report.claims.measures import NO_WORSE, by_seed, effect, select
from hcbm.report.style import name
from hcbm.studies.replication import CLASSES, FEW, MANY
from hcbm.studies.tables import recorded


def best_network(runs: pd.DataFrame) -> str:
    """The model with the highest mean validation accuracy. The oracle is not a network."""
    return str(runs[runs["model"] != "oracle"].groupby("model")["val_accuracy"].mean().idxmax())


def on_less_data() -> Iterator[Claim]:
    ours, paper = recorded("efficient").runs, select(recorded("data_efficiency").runs, size=MANY)
    hybrid = {classes: by_seed(ours, classes=classes, model="cbm_res") for classes in CLASSES}
    effects = []
    for classes in CLASSES:
        best = best_network(select(paper, classes=classes))
        gap = hybrid[classes] - by_seed(paper, classes=classes, model=best)
        effects.append(effect(f"{classes} classes, against {name(best)}", gap, above=-NO_WORSE))
    yield Claim(
        "The efficient recipe needs a fifth of the images",
        "ours",
        f"Its CBM-Res at size {FEW}, less the paper's best network at {MANY}, in points.",
        effects,
    )
    yield Claim(
        "It scores at least 88% with 21 classes",
        "ours",
        f"Its CBM-Res's accuracy at size {FEW}, in percent.",
        [effect("21 classes", hybrid[21], above=88)],
    )
    authors = select(recorded("efficient_authors").runs, model="cbm_res")
    gap = by_seed(authors, training="efficient") - by_seed(authors, training="paper", size=MANY)
    yield Claim(
        "A fifth is enough on the authors' own images",
        "ours",
        f"Its CBM-Res at size {FEW}, less the paper's at {MANY} (trained on ours), in points.",
        [effect("10 classes", gap, above=-NO_WORSE)],
    )
    cells = select(recorded("efficient_wbcatt").runs, model="cbm_res")
    gap = by_seed(cells, training="efficient") - by_seed(cells, training="paper", size=MANY)
    yield Claim(
        "A fifth is enough on blood cells",
        "ours",
        f"The same, against the paper's untuned CBM-Res at size {MANY}.",
        [effect("WBCAtt", gap, above=-NO_WORSE)],
    )
    yield Claim(
        "Concepts still help under that recipe",
        "ours",
        "CBM-Res less the standard model, both with the efficient recipe, in points.",
        [
            effect(f"{c} classes", hybrid[c] - by_seed(ours, classes=c, model="standard"), above=0)
            for c in CLASSES
        ],
    )
