"""An audit's opening sentences. Models are chosen on validation images, and scored on test ones."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hcbm.analysis.intervals import Interval, recall_interval, t_interval
from hcbm.analysis.metrics import bayes_ceiling
from hcbm.data.dataset import Dataset
from hcbm.report.attacks import rate
from hcbm.report.audit.measures import guessing, main_metric
from hcbm.report.findings import completed, upper_first
from hcbm.report.style import name
from hcbm.support.text import plain

SMALL_LEAK = 0.05  # of CTL, below which the opening does not mention it
LOW_RECALL = 2 / 3  # below which a class is named as missed
MOST_NAMED = 8
# On validation images: the least share that a short list must certify, and the most it may trail.
MOSTLY, CLOSE = 0.8, 0.02


def choose(table: pd.DataFrame) -> tuple[str, str]:
    """The best model of all, and the best CBM; or, where there is none, the best hybrid."""
    means = table.groupby("model").agg(
        lost=("val_error", lambda errors: errors.isna().mean()), error=("val_error", "mean")
    )  # a model that sometimes diverges comes after those that never do
    ranking = list(means.dropna().sort_values(["lost", "error"]).index)
    with_concepts = [model for model in ranking if completed(table, model)["explains"].all()]
    pure = [model for model in with_concepts if not _is_hybrid(table, model)]
    return ranking[0], (pure or with_concepts)[0]


def interval(runs: pd.DataFrame, data: Dataset, metric: str) -> Interval:
    """For an accuracy, it covers the luck of the test set as well as that of training."""
    if metric == "accuracy":
        return recall_interval(runs[["accuracy"]], [len(data.test)])
    if metric == "balanced_accuracy":
        tested, counts = data.test.targets.unique(return_counts=True)
        return recall_interval(np.array([*runs["recalls"]])[:, tested.numpy()], counts.tolist())
    return t_interval(runs[metric])


def class_recalls(runs: pd.DataFrame, data: Dataset) -> dict[str, Interval]:
    """For each class that has test images."""
    table, (tested, counts) = (
        np.array([*runs["recalls"]]),
        data.test.targets.unique(return_counts=True),
    )
    return {
        data.class_names[label]: recall_interval(table[:, [label]], [count])
        for label, count in zip(tested.tolist(), counts.tolist(), strict=True)
    }


def percent(found: Interval) -> str:
    return f"{found.mean:.1%} ({100 * found.low:.1f} to {100 * found.high:.1f})"


def on_models(table: pd.DataFrame, data: Dataset, guess: Mapping[str, float]) -> list[str]:
    (best, explained), metric = choose(table), main_metric(data)

    def judged(model: str) -> tuple[str, bool]:
        mean, low, high = found = interval(runs := completed(table, model), data, metric)
        if data.regression:
            half = "" if np.isnan(low) else f" ± {(high - low) / 2:.2g}"
            ready = all(runs["beats_guessing"]) and not high >= guess[metric]
            return f"an RMSE of {mean:.3g}{half}", ready
        kind = "an accuracy" if metric == "accuracy" else "a balanced accuracy"
        return f"{kind} of {percent(found)}", low > guess[metric]

    guessed = f"{guess[metric]:.3g}" if data.regression else f"{guess[metric]:.1%}"
    score, ready = judged(best)
    if not ready:
        return [
            f"**No model is ready to use.** The best on the validation images, {name(best)}, has "
            f"{score} on the test images. That is not clearly better than guessing, which has "
            f"{guessed}.",
            *on_classes(table, data, best),
        ]
    first = (
        f"**For the best predictions, use {name(best)}.** It leads on the validation images, and "
        f"on the test images has {score}. Guessing has {guessed}."
    )
    if ties := _not_behind(table, best):
        first += f" Within seed noise of the lead: {', '.join(ties)}."
    sentences = [first, *on_classes(table, data, best)]
    if explained != best and not _is_hybrid(table, explained):
        score, ready = judged(explained)
        verdict = f"{name(explained)} is the best choice,** with"
        if not ready:
            verdict = f"no model is ready.** The best, {name(explained)}, has"
        second = f"**If the prediction must follow from the concepts, {verdict} {score}."
        sentences.append(" ".join([second, *on_classes(table, data, explained)]))
    return sentences


def on_short_lists(table: pd.DataFrame, data: Dataset) -> list[str]:
    """Recommend the best model with a short list, if that binds most images and costs little."""
    if "val_certified" not in table:
        return []
    means = completed(table).groupby("model")[["val_error", "val_certified"]].mean()
    listed = means.dropna().assign(loose=lambda rows: rows["val_certified"] < MOSTLY)
    model = str(listed.sort_values(["loose", "val_error"]).index[0])
    runs, metric = completed(table, model), main_metric(data)
    error, share = runs["val_error"].mean(), runs["val_certified"].mean()
    found, behind = interval(runs, data, metric), error - means["val_error"].min()
    if share < MOSTLY:
        fault = f"its list has one class on only {share:.0%} of the validation images"
    elif behind > CLOSE:
        fault = f"it trails the best model by {100 * behind:.1f} points on the validation images"
    elif found.low <= guessing(data)[metric]:
        fault = "it is not clearly better than guessing"
    else:
        advice = (
            f"**For accuracy with an explanation that binds, use {name(model)}.** On "
            f"{runs['certified'].mean():.0%} of the test images, its shown concepts allow only one "
            "class, so no attack can change the class and keep them. Its "
            f"{metric.replace('_', ' ')} is {percent(found)}."
        )
        return [" ".join([advice, *on_classes(table, data, model)])]
    return [f"{upper_first(name(model))} is no good choice for a binding explanation: {fault}."]


def on_classes(table: pd.DataFrame, data: Dataset, model: str) -> list[str]:
    """The classes that a model often misses, or else its weakest."""
    if data.regression:
        return []
    runs, who = completed(table, model), upper_first(name(model))
    found = sorted(class_recalls(runs, data).items(), key=lambda item: item[1].mean)
    counts = data.test.targets.bincount(minlength=len(data.class_names)).tolist()
    images = dict(zip(data.class_names, counts, strict=True))
    said = [f"{percent(i)} of the {images[c]:,} test images of *{plain(c)}*" for c, i in found]
    missed = sum(recall.mean < LOW_RECALL for _, recall in found)
    sentence = f"Its weakest class: {name(model)} finds {said[0]}."
    if missed:
        more = f", and as few in {missed - MOST_NAMED} more classes" * (missed > MOST_NAMED)
        names = ", ".join(plain(c) for c, _ in found[: min(missed, MOST_NAMED)])
        each = "; ".join(said[: min(missed, MOST_NAMED)])
        sentence = f"**{who} often misses {names}.** It finds {each}{more}."
    if untested := [plain(c) for c, count in images.items() if count == 0]:
        sentence += f" There are no test images of {', '.join(untested[:MOST_NAMED])}."
    return [sentence]


def on_concepts(table: pd.DataFrame, errors: pd.DataFrame) -> str:
    model, errors = choose(table)[1], errors.dropna()
    better, runs = int(errors["better"].sum()), completed(table, model)
    sentence = (
        f"{upper_first(name(model))} **reads {better} of the {len(errors)} attributes clearly "
        "better than guessing does**"
    )
    if "spoilt" not in runs:
        return f"{sentence}."
    return f"{sentence}, and {runs['spoilt'].mean():.0%} of its explanations have an error."


def on_reliance(table: pd.DataFrame, regression: bool) -> list[str]:
    """Whether corrections reach the chosen models' predictions."""
    sentences, form = [], ".3g" if regression else ".1%"
    for model in dict.fromkeys(reversed(choose(table))):
        runs = completed(table, model)
        if not runs["explains"].all():
            sentences.append(f"{upper_first(name(model))} gives no explanation at all.")
            continue
        before, *_, after = np.mean([*runs["random"]], axis=0)
        effect = "removes most of" if after < before / 2 else "removes only part of"
        effect = "adds to" if after > before else effect
        if abs(after - before) < (0.02 * before if regression else 0.001):
            effect = "hardly changes"
        sentence = (
            f"For {name(model)}, **correcting every concept {effect} the error**, which over all "
            f"test images goes from {before:{form}} to {after:{form}}."
        )
        if _is_hybrid(table, model) and not regression:
            sis = runs["sis"].mean()
            sentence += f" Its concepts alone give its class on {sis:.0%} of the images"
            sentence += "." if sis >= 0.9 else ", so do not offer them as its reasons."
        sentences.append(sentence)
    return sentences


def on_leakage(table: pd.DataFrame, data: Dataset) -> list[str]:
    """Whether the best CBM's concepts carry more than they say."""
    model = choose(table)[1]
    runs = completed(table, model)
    if data.regression or _is_hybrid(table, model):
        return []
    ceiling = 1 if data.concept_rates is None else bayes_ceiling(data)
    if interval(runs, data, "accuracy").low > ceiling:
        return [
            f"**{upper_first(name(model))} leaks:** it scores more than the {ceiling:.1%} that the "
            "true concepts allow, so its concepts carry more than they say."
        ]
    if not runs["ctl"].mean() >= SMALL_LEAK:
        return []
    return [
        f"**The concepts of {name(model)} carry more than their labels:** on average, each gives "
        f"away an extra {runs['ctl'].mean():.0%} of the information in the class (CTL)."
    ]


def on_attacks(table: pd.DataFrame, data: Dataset, attacked: pd.DataFrame) -> list[str]:
    """The attack on the chosen models, and any model that is proved safe from it."""
    sentences, metric = [], main_metric(data)
    for model, runs in [] if attacked.empty else attacked.groupby("model", sort=False):
        title, levels = name(model), 255 * runs["epsilon"].iloc[0]
        listed = "certified" in table and completed(table, str(model))["certified"].notna().any()
        if not listed and "safe" in runs and (runs["safe"] == runs["attacked"]).all():
            score = percent(interval(completed(table, str(model)), data, metric))
            sentence = (
                f"**The explanations of {title} cannot be faked** on the images tried: its class "
                f"cannot change unless a shown concept does. Its {metric.replace('_', ' ')} is "
                f"{score}."
            )
            sentences.append(" ".join([sentence, *on_classes(table, data, str(model))]))
        elif model in choose(table):
            sentences.append(
                f"Changing no pixel by more than {levels:.3g}/255 gave {title} **the same "
                f"explanation for another class on {rate(runs, 'after_rounding').mean:.0%} of the "
                "images** tried. A larger change or a stronger attack may reach more."
            )
    return sentences


def _is_hybrid(table: pd.DataFrame, model: str) -> bool:
    return bool(completed(table, model)["hybrid"].any())


def _not_behind(table: pd.DataFrame, best: str) -> list[str]:
    errors = completed(table).pivot_table("val_error", "seed", "model", sort=False)
    gaps = {m: t_interval((errors[m] - errors[best]).dropna()) for m in errors if m != best}
    return [name(model) for model, gap in gaps.items() if gap.low <= 0]
