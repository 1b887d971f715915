"""An audit's opening sentences. Models are chosen on validation images, and scored on test ones."""

from collections.abc import Mapping

import pandas as pd

from hcbm.analysis.intervals import t_interval
from hcbm.report.attacks import rate
from hcbm.report.control import with_corrected
from hcbm.report.findings import completed, estimate, upper_first
from hcbm.report.style import HYBRIDS, name

SMALL_LEAK = 0.05  # of CTL, below which the opening does not mention it


def choose(table: pd.DataFrame) -> tuple[str, str]:
    """The best model of all, and the best CBM; or, where there is none, the best hybrid."""
    means = table.groupby("model").agg(
        lost=("val_error", lambda errors: errors.isna().mean()), error=("val_error", "mean")
    )  # a model that sometimes diverges comes after those that never do
    ranking = list(means.dropna().sort_values(["lost", "error"]).index)
    with_concepts = [model for model in ranking if not model.startswith("standard")]
    pure = [model for model in with_concepts if not model.startswith(HYBRIDS)]
    return ranking[0], (pure or with_concepts)[0]


def on_models(table: pd.DataFrame, guess: Mapping[str, float]) -> list[str]:
    best, explained = choose(table)
    regression, runs = "rmse" in guess, completed(table, best)
    sentences = [
        f"**For the best predictions, use {name(best)}.** It leads on the validation images, and "
        f"on the test images has {_score(runs['error'], regression)}. Guessing has "
        f"{_score(pd.Series([guess['error']]), regression)}."
    ]
    if not _beats(runs["error"], guess["error"]):
        sentences = [
            f"**No model is ready to use.** The best on the validation images, {name(best)}, has "
            f"{_score(runs['error'], regression)} on the test images, which is not clearly better "
            f"than guessing, with {_score(pd.Series([guess['error']]), regression)}."
        ]
    elif ties := _not_behind(table, best):
        sentences[0] += f" Within seed noise of the lead: {_join(ties)}."
    if explained != best and not explained.startswith(HYBRIDS):
        errors = completed(table, explained)["error"]
        verdict = f"{name(explained)} is the best choice,** with"
        if not _beats(errors, guess["error"]):
            verdict = f"no model is ready.** The best, {name(explained)}, has"
        sentences.append(
            f"**If the prediction must follow from the concepts, {verdict} "
            f"{_score(errors, regression)}."
        )
    return sentences


def on_concepts(table: pd.DataFrame, errors: pd.DataFrame) -> str:
    model, errors = choose(table)[1], errors.dropna()
    better, runs = int((errors["error"] < errors["guess"]).sum()), completed(table, model)
    sentence = (
        f"{upper_first(name(model))} **reads {better} of the {len(errors)} attributes better than "
        "guessing does**"
    )
    if "mpo_1" not in runs:
        return f"{sentence}."
    return (
        f"{sentence}, and {runs['mpo_1'].mean():.0%} of its explanations have at least one error."
    )


def on_reliance(table: pd.DataFrame, regression: bool) -> list[str]:
    """Whether corrections reach the chosen models' predictions."""
    sentences, form = [], ".3g" if regression else ".1%"
    for model in dict.fromkeys(reversed(choose(table))):
        runs = with_corrected(completed(table, model))
        if model.startswith("standard"):
            sentences.append(f"{upper_first(name(model))} gives no explanation at all.")
            continue
        before, after = runs["error"].mean(), runs["corrected"].mean()
        effect = "removes most of" if after < before / 2 else "removes only part of"
        effect = "adds to" if after > before else effect
        if abs(after - before) < (0.02 * before if regression else 0.001):
            effect = "hardly changes"
        sentence = (
            f"For {name(model)}, **correcting every concept {effect} the error**, which goes from "
            f"{before:{form}} to {after:{form}}."
        )
        if model.startswith(HYBRIDS) and not regression:
            sis = runs["sis"].mean()
            sentence += f" Its concepts alone give its class on {sis:.0%} of the images"
            sentence += "." if sis >= 0.9 else ", so do not offer them as its reasons."
        sentences.append(sentence)
    return sentences


def on_leakage(table: pd.DataFrame) -> list[str]:
    """Whether the best CBM's concepts carry more than they say."""
    model = choose(table)[1]
    runs = completed(table, model)
    if "ctl" not in runs or model.startswith(HYBRIDS):
        return []
    if t_interval(runs["accuracy"]).low > (ceiling := runs["ceiling"].iloc[0]):
        return [
            f"**{upper_first(name(model))} leaks:** it scores more than the {ceiling:.1%} that the "
            "true concepts allow, so its concepts carry more than they say."
        ]
    if runs["ctl"].mean() < SMALL_LEAK:
        return []
    return [
        f"**The concepts of {name(model)} carry more than their labels:** on average, each gives "
        f"away an extra {runs['ctl'].mean():.0%} of the information in the class (CTL)."
    ]


def on_attacks(table: pd.DataFrame, attacked: pd.DataFrame) -> list[str]:
    """The attack on the chosen models, and any model that is proved safe from it."""
    sentences = []
    for model, runs in [] if attacked.empty else attacked.groupby("model", sort=False):
        title, levels = name(str(model)), 255 * runs["epsilon"].iloc[0]
        if "safe" in runs and (runs["safe"] == runs["attacked"]).all():
            sentences.append(
                f"**The explanations of {title} cannot be faked** on the images tried: its class "
                f"cannot change unless a concept does. It has {_score(runs['error'], False)}."
            )
        elif model in choose(table):
            sentences.append(
                f"Changing no pixel by more than {levels:.3g}/255 gave {title} **the same "
                f"explanation for another class on {rate(runs, 'after_rounding').mean:.0%} of the "
                "images** tried. A larger change or a stronger attack may reach more."
            )
    return sentences


def _beats(errors: pd.Series, guess: float) -> bool:
    mean, _, high = t_interval(errors)
    return (high if len(errors) > 1 else mean) < guess


def _score(errors: pd.Series, regression: bool) -> str:
    if not regression:
        return f"an accuracy of {estimate(1 - errors)}%"
    mean, low, high = t_interval(errors)
    return f"an RMSE of {mean:.3g}" + (f" ± {(high - low) / 2:.2g}" if len(errors) > 1 else "")


def _not_behind(table: pd.DataFrame, best: str) -> list[str]:
    errors = completed(table).pivot_table("val_error", "seed", "model", sort=False)
    gaps = {m: t_interval((errors[m] - errors[best]).dropna()) for m in errors if m != best}
    return [name(str(model)) for model, gap in gaps.items() if gap.low <= 0]


def _join(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
