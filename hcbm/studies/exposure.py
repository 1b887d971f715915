"""How exposed models are to concept attacks: the paper's protocol, and what goes beyond it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from hcbm.attacks.attack import EPSILON
from hcbm.attacks.certify import ATTACKABLE, SAFE, UNKNOWN
from hcbm.attacks.success import Outcome
from hcbm.data.dataset import Dataset
from hcbm.experiments.attacks import attack_run, certificates
from hcbm.experiments.run import Run
from hcbm.models.architectures import CBM
from hcbm.studies.regimes import run_row
from hcbm.studies.remember import Row, remembered
from hcbm.training.recipe import Recipe

VICTIM, VICTIM_SIZE = Recipe("cbm", lr=0.005, dropout=0.2), 250
FAILURES = [o.name.lower() for o in Outcome if o not in (Outcome.SUCCESS, Outcome.MISCLASSIFIED)]
# The paper's steps are in normalised pixels, whose SD is 0.5 on ConceptShapes and 0.226 on CUB.
ALPHAS, GAMMAS = (0.0015, 0.0005, 0.000375), (0.1, 0.05, 0.01)
BETAS = (0.1, 0.0, -0.1, -0.3, -0.5, -0.7, -1.0)
PAPER_SETTINGS = {"alpha": 0.0005, "beta": -0.1, "gamma": 0.1}
CUB_SETTINGS: dict[str, Any] = {"alpha": 1.7e-5, "beta": -0.1, "gamma": 0.1, "steps": 300}


def authors_gamma(classes: int) -> float:
    return 0.05 if classes == 21 else PAPER_SETTINGS["gamma"]


def victims() -> dict[str, Recipe]:
    """CBMs that differ only in regime and rounding, and the hybrids."""
    return {
        "cbm": VICTIM,
        "cbm_hard": replace(VICTIM, bottleneck="hard"),
        "sequential": replace(VICTIM, regime="sequential"),
        "independent": replace(VICTIM, regime="independent"),
        "hard": replace(VICTIM, regime="independent", bottleneck="hard"),
    } | {model: replace(VICTIM, model=model) for model in ("cbm_res", "cbm_skip", "scm")}


def exposure(
    name: str, run: Run, data: Dataset, count: int | None, split: str = "test", **options: Any
) -> Row:
    """One attack on one run, summed up. Changes are medians over successes, in levels of 255."""
    table = attack_run(run, data, count, split, **options).table
    outcomes, won = Counter(table["outcome"]), table[table["outcome"] == "success"]
    return run_row(name, run) | {"split": split, "epsilon": EPSILON} | options | {
        "attacked": len(table),
        "success": len(won),
        "after_rounding": int(table["fools_as_png"].sum()),
        **{failure: outcomes[failure] for failure in FAILURES},
        "zero_gradient": int(table["zero_gradient"].sum()),
        "passes": table["passes"].mean(),
        "change": 255 * won["change"].median(),
        "mean_change": 255 * won["mean_change"].median(),
    }  # fmt: skip


def certified(run: Run, data: Dataset, rows: Sequence[int]) -> Row:
    """How many of some test images get each verdict. A hybrid gets none."""
    if not isinstance(model := run.model, CBM):
        return {}

    def measure() -> list[Row]:
        verdicts = Counter(certificates(model, data.test, rows))
        return [{verdict: verdicts[verdict] for verdict in (SAFE, ATTACKABLE, UNKNOWN)}]

    return remembered([run], ["certified", list(rows)], measure)[0]


def with_limit(name: str, run: Run, data: Dataset, count: int | None, **options: Any) -> Row:
    """An attack on test images, beside the exact limit for the same images."""
    rows = attack_run(run, data, count, **options).table["row"].tolist()
    return exposure(name, run, data, count, **options) | certified(run, data, rows)


def search_attack(run: Run, data: Dataset, count: int = 200, steps: int = 800) -> pd.DataFrame:
    """The paper's grid over α and γ, then its line search over β, on training images."""
    trial = partial(exposure, "cbm", run, data, count, "train", method="masked", steps=steps)
    grid = pd.DataFrame(trial(alpha=a, gamma=g, beta=-0.3) for a, g in product(ALPHAS, GAMMAS))
    line = pd.DataFrame(trial(**best_settings(grid) | {"beta": beta}) for beta in BETAS)
    return pd.concat([grid.assign(stage="grid"), line.assign(stage="line")], ignore_index=True)


def best_settings(trials: pd.DataFrame) -> dict[str, Any]:
    """Those of the most successful trial. A tie goes to the one nearest the paper's winner."""
    gaps = sum((trials[name] / value - 1).abs() for name, value in PAPER_SETTINGS.items())
    best = trials.assign(gap=gaps).sort_values(["success", "gap"], ascending=[False, True]).iloc[0]
    return {name: float(best[name]) for name in PAPER_SETTINGS}
