# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Verdicts
#
# We set out to test two promises: that concepts make a model's reasons readable, and that they let
# it learn from fewer images. This page takes each empirical claim of the two papers, and says
# whether it held in our recorded experiments. Each verdict is computed from the tables that it
# links to, and a reader's parameters do not change it.

# %% tags=["parameters"]
profile = "quick"  # this chapter trains nothing, so every profile gives the same page
out = None  # a folder for this chapter's tables and figures

# %%
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import permutations, product

import numpy as np
import pandas as pd

import hcbm
from hcbm.book.parameters import read_parameters
from hcbm.report import attacks, style
from hcbm.report.findings import (
    CANDIDATES,
    CUB_CANDIDATES,
    by_seed,
    lead,
    mpo_at,
    retuned,
    select,
    span,
    t_interval,
    with_settings_of,
)
from hcbm.report.page import save_tables, say, show_source

settings = read_parameters("verdicts", profile, out=out)


# %% tags=["definitions", "remove-input"]
HOLDS, FAILS, OPEN, UNTESTED = "Holds", "Does not hold", "Inconclusive", "Not tested here"
DIFFERS, SMALL = "Differs in a stand-in", "No large difference"
MARKS = {HOLDS: "✓", FAILS: "✗", DIFFERS: "≠", SMALL: "≈", OPEN: "?", UNTESTED: "–"}
OWN, STAND_IN, OURS = "The paper's setting", "A stand-in", "Our own experiment"
ASIDES = EXTENSION, POOLED = "Our extension", "Pooled afterwards"  # shown, but decide nothing
PAPERS_RULE = ", the paper's rule"  # ends the title of an effect with the paper's tuning
FALSE_SHARE = 0.05
NO_WORSE, NOT_MUCH = 1.0, 2.0  # points that count as no loss, and as little change


@dataclass(frozen=True)
class Effect:
    """A measured quantity, which a claim puts between ``above`` and ``below``."""

    title: str
    interval: Callable  # from a level to the mean and the two ends
    basis: str  # what the interval is over, such as "5 seeds"
    above: float = -math.inf
    below: float = math.inf
    kind: str = ""  # of evidence, if it is not the same as its claim's
    little: float = 0  # a lead that would be small beside the one which the paper reports

    def verdict(self, level):
        _, low, high = self.interval(level)
        if self.above < low and high < self.below:
            return HOLDS
        return FAILS if high <= self.above or self.below <= low else OPEN

    def bound(self, level):
        """For a lead whose sign is not settled: the most that it can be, if that is little."""
        _, low, high = self.interval(level)
        if -self.little < low <= 0 < high < self.little:
            return max(-low, high)
        return None


@dataclass(frozen=True)
class Setting:
    scope: str  # what the claim is made about
    kind: str = "None"  # of our evidence
    ours: str = ""  # how our experiment differs


@dataclass(frozen=True)
class Place:
    """A section of a chapter, and the recorded tables that it shows."""

    chapter: str
    heading: str
    tables: Sequence[str]


@dataclass(frozen=True)
class Claim:
    """What a paper says. ``test`` is how it is measured, or why it is not."""

    statement: str
    source: str
    setting: Setting
    test: str
    effects: Sequence[Effect] = ()
    _: KW_ONLY
    see: Sequence[Place] = ()
    note: str = ""
    settle: str = ""  # what would settle it, shown while it is open

    def verdict(self, level):
        """It is as good as its worst effect. Only the paper's own setting can fail a paper."""
        found = set()
        for each in self.effects:
            kind, verdict = each.kind or self.setting.kind, each.verdict(level)
            if verdict == FAILS and kind == STAND_IN:
                verdict = DIFFERS
            if kind not in ASIDES:
                found.add(SMALL if each.bound(level) else verdict)
        return next((v for v in (FAILS, DIFFERS, OPEN, SMALL, HOLDS) if v in found), UNTESTED)

    def holds_only_by_the_papers_rule(self, level):
        theirs = [each for each in self.effects if each.title.endswith(PAPERS_RULE)]
        return replace(self, effects=theirs).verdict(level) == HOLDS != self.verdict(level)


def adjusted_level(effects):
    """Benjamini and Yekutieli's level: 1 - 0.05 R / m, for the most R that it settles of m."""
    for settled in range(len(effects), 0, -1):
        level = 1 - FALSE_SHARE * settled / len(effects)
        if sum(effect.verdict(level) != OPEN for effect in effects) >= settled:
            break
    return level


def effect(title, values, **rule):
    """From one number a seed."""
    known = values.dropna().tolist()
    seeds = f"{len(known)} seed" + "s" * (len(known) != 1)
    return Effect(title, partial(t_interval, known), seeds, **rule)


def success_rate(row, level):
    """An attack's rate in percent, with Clopper and Pearson's exact interval."""
    return 100 * np.array(attacks.share_interval(int(row["success"]), int(row["attacked"]), level))


def difference(first, second, level):
    """One attack's rate minus another's, by Newcombe's square-and-add of their intervals."""
    (a, a_low, a_high), (b, b_low, b_high) = (success_rate(row, level) for row in (first, second))
    below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
    return a - b, a - b - below, a - b + above


def widest_gap(won, level):
    """From attacks x images. Only an image that one attack wins and the other loses can count."""
    gaps = []
    for a, b in permutations(won, 2):
        alone = ({"success": each.sum(), "attacked": len(a)} for each in (a & ~b, b & ~a))
        gaps.append(difference(*alone, level))
    return max(gaps, key=lambda interval: interval[2])


# %% tags=["definitions", "remove-input"]
HYBRIDS, RIVALS = ["cbm_res", "cbm_skip", "scm"], ["standard", "cbm"]
CONCEPT_MODELS, MODELS = ["cbm", *HYBRIDS], [*RIVALS, *HYBRIDS, "oracle"]
CLASSES, SIGNALS = [10, 15, 21], [0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
ENDS = FEW, MANY = 50, 250
LATE = "We chose to take this mean after seeing the results."

FIFTY = "50 of the 200 classes, with other pretrained weights"
BIRDS = Setting("CUB", STAND_IN, FIFTY)
SHAPES = Setting("ConceptShapes with nine concepts", OWN, "tuned at one size, not at each")
RETUNED = Setting(SHAPES.scope, OWN, "searched at one size, then checked against defaults at each")
FIVE = Setting("ConceptShapes with five concepts", OWN, "two sizes, tuned for nine concepts")
WEAKENED = Setting(
    "ConceptShapes with 10 classes and, by its caption, five concepts",
    STAND_IN,
    "nine concepts, as the authors' own runs used, and tuned at s = 0.98",
)

FULL_SWEEP = Place("sweep", "At full scale", ["data_efficiency"])
BASELINE = Place("sweep", "Is the baseline at its best?", CANDIDATES[1:])
BIRD_SWEEP = Place("cub", "Accuracy against the amount of data", ["cub"])
BIRD_CONCEPTS = Place("cub", "Are the concepts learned?", ["cub"])


def rows_of(table):
    return hcbm.recorded(table).rows


def number(value, extra=0):
    digits = 1 if abs(value) >= 1 else 3 if 0 < abs(value) < 0.005 else 2
    return f"{value:.{digits + extra}f}".replace("-", "−")


def some_of(count, total):
    return {0: f"none of the {total}", total: f"all {total}"}.get(count, f"{count} of the {total}")


def extreme(kind, series):
    """At each seed, the min or the max of several."""
    return pd.concat(series, axis=1).dropna().agg(kind, axis=1)


def on_accuracy():
    shapes, birds = rows_of("data_efficiency"), select(rows_of("cub"), bottleneck="soft")
    best, _ = retuned(CANDIDATES)
    bird_rules = {"": retuned(CUB_CANDIDATES)[0], PAPERS_RULE: birds}
    bird_places = [BIRD_SWEEP, Place("cub", BASELINE.heading, CUB_CANDIDATES[1:])]
    rules, aside = {"": best, PAPERS_RULE: shapes}, {"above": 0, "kind": EXTENSION}

    def by_set(rival, fresh=()):
        for (rule, runs), c in product(rules.items(), CLASSES):
            if c in fresh:
                runs = with_settings_of(rows_of("scarce_fresh"), runs)
            yield effect(f"{c} classes{rule}", lead(runs, rival, classes=c, size=FEW), above=0)

    new = with_settings_of(rows_of("scarce_fresh"), best)
    both_samples = (lead(runs, "standard", classes=15, size=FEW) for runs in (best, new))
    yield Claim(
        "Hybrids beat the standard model on every set when data is scarcest",
        "abstract and §5.1",
        RETUNED,
        f"The hybrids' lead in accuracy at size {FEW}, in points. Every model's settings are "
        "chosen by validation accuracy, or where a row says so, by the paper's rule.",
        [
            *by_set("standard", fresh=[15]),
            effect("15 classes, old and new seeds", pd.concat(both_samples), above=0, kind=POOLED),
            *(
                effect(f"blood cells on {name}, size 25", lead(runs, "standard"), **aside)
                for name, runs in select(rows_of("backbones_wbcatt"), size=25).groupby("features")
            ),
        ],
        see=[
            FULL_SWEEP,
            replace(BASELINE, tables=[*BASELINE.tables, "scarce_fresh"]),
            Place("wbcatt", "And on better features?", ["backbones_wbcatt"]),
        ],
        note="Only one deciding row is open, and narrowly. The first ten seeds left 15 classes "
        f"open, so those rows are from a new sample. Size {FEW} on every set is our strict "
        "reading. The paper counts all its sizes as small, and on that reading the claim holds: "
        "see *Hybrids generally do best on ConceptShapes*.",
        settle="a still larger sample with 15 classes",
    )
    yield Claim(
        "Hybrids beat the CBM when data is scarce",
        "abstract and §5.1",
        RETUNED,
        f"Their lead at size {FEW}, in points.",
        [*by_set("cbm")],
        see=[FULL_SWEEP, BASELINE],
    )
    early, late = (partial(lead, rival="standard", size=size) for size in ENDS)
    yield Claim(
        "The hybrids' lead is greatest when data is scarce",
        "abstract",
        RETUNED,
        f"Their lead over the standard model at size {FEW}, minus that at {MANY}, in points, as a "
        "mean of the three sets.",
        [effect(f"Three sets{r}", early(runs) - late(runs), above=0) for r, runs in rules.items()],
        see=[FULL_SWEEP, BASELINE],
        note="It holds by the paper's rule, which handicaps the standard model at small sizes.",
        settle="more seeds",
    )
    yield Claim(
        "Hybrids generally do best on ConceptShapes",
        "§5.1 and Figure 7",
        RETUNED,
        "Their lead in points, as a mean over the sets and sizes.",
        under_each(rules),
        see=[FULL_SWEEP, BASELINE],
    )
    yield Claim(
        "Hybrids generally do best on CUB",
        "§5.1 and Figure 5",
        BIRDS,
        f"Their lead in points, as a mean over the sizes. {LATE}",
        under_each(bird_rules),
        see=bird_places,
        note="Not every hybrid leads the standard model. By the paper's rule, the SCM's lead is "
        f"{number((by_seed(birds, model='scm') - by_seed(birds, model='standard')).mean())}.",
        settle="more seeds",
    )
    fresh = {r: with_settings_of(rows_of("cub_scarce_fresh"), t) for r, t in bird_rules.items()}
    yield Claim(
        "On CUB too, hybrids lead when data is scarce",
        "§5.1 and Figure 5",
        BIRDS,
        "Their lead at size 5, in points.",
        under_each(fresh),
        see=[BIRD_SWEEP, Place("cub", BASELINE.heading, ["cub_scarce_fresh"])],
        note="The first three seeds left this open, so these rows are from a new sample. The "
        "hybrids differ a lot, and the chapter shows each one.",
        settle="more seeds",
    )
    yield Claim(
        "The oracle gets every CUB image right",
        "Figure 5",
        Setting("CUB", STAND_IN, "50 of the 200 classes"),
        "Its accuracy in percent.",
        [effect("Every size", by_seed(birds, model="oracle"), above=100 - NO_WORSE)],
        see=[BIRD_SWEEP],
    )


def on_variations():
    signal, five = rows_of("signal"), rows_of("five_concepts")
    nine = select(rows_of("data_efficiency"), size=ENDS)
    weaker = [Place("variations", "A weaker signal", ["signal"])]
    fewer = [Place("variations", "Fewer concepts", ["five_concepts", "data_efficiency"])]
    useless = rows_of("useless_fresh")
    means = useless.pivot_table("accuracy", "size", "model")
    behind = means[HYBRIDS].lt(means["standard"], axis=0).all().sum()
    yield Claim(
        "Hybrids lose nothing when the concepts are useless",
        "§A.2",
        WEAKENED,
        "Their lead over the standard model at s = 0.5, in points.",
        [effect(f"Size {n}", lead(useless, "standard", size=n), above=-NO_WORSE) for n in ENDS],
        see=[replace(weaker[0], tables=["useless_fresh"])],
        note="The first five seeds left this open, so these rows are from a new sample. "
        f"On average, {some_of(behind, len(HYBRIDS))} hybrids trail at both sizes.",
        settle="more seeds, with every model tuned at s = 0.5",
    )
    yield Claim(
        "Hybrids give useless concepts little weight",
        "§A.2",
        Setting(WEAKENED.scope),
        "The paper only suggests this. We measure reliance on concepts only at s = 0.98.",
    )
    yield Claim(
        "Every model improves as the signal s rises",
        "§A.2",
        WEAKENED,
        "The least-squares slope of accuracy, in points for each 0.1 of s.",
        [effect("The flattest model", extreme("min", [slope(signal, m) for m in MODELS]), above=0)],
        see=weaker,
    )
    fall = by_seed(nine, model="oracle") - by_seed(five, model="oracle")
    yield Claim(
        "With five concepts the oracle does worse",
        "§A.2",
        FIVE,
        "Its accuracy with nine concepts, minus that with five, in points.",
        [effect("Mean of the three sets", fall, above=0)],
        see=fewer,
    )
    narrowing = lead(nine, "standard") - lead(five, "standard")
    new_lead = lead(rows_of("five_fresh"), "standard").mean()
    yield Claim(
        "With five concepts the hybrids' lead narrows a little",
        "§A.2",
        FIVE,
        "Their lead over the standard model with nine concepts, minus that with five, in points.",
        [effect("Mean of the three sets", narrowing, above=0)],
        see=fewer,
        note="The next claim's new sample was not planned for this test, but points against a "
        f"narrowing. Its lead is {number(new_lead)} points, and the lead with nine concepts is "
        f"{number(lead(nine, 'standard').mean())}.",
        settle="many more seeds, since the claimed change is small beside this interval",
    )
    yield Claim(
        "With five concepts hybrids still do best in general",
        "§A.2",
        FIVE,
        "Their lead in points, as a mean over the sets and sizes.",
        [
            effect(f"Against {style.name(rival)}", lead(runs, rival), above=0)
            for rival, runs in zip(RIVALS, [rows_of("five_fresh"), five], strict=True)
        ],
        see=[replace(fewer[0], tables=["five_fresh", "five_concepts"])],
        note="The first five seeds left the first row open, so it is from a new sample.",
        settle="the paper's five sizes, with every model tuned for five concepts",
    )

    def costs(title, table, kind=""):
        cbm, hybrids = (rounding_cost(table, "accuracy", model) for model in ("cbm", HYBRIDS))
        yield effect(f"{title}, the CBM", cbm, above=0, kind=kind, little=NOT_MUCH)
        yield effect(f"{title}, the hybrids", hybrids, above=-NOT_MUCH, below=NOT_MUCH, kind=kind)

    shapes = pd.concat([select(nine, classes=10), rows_of("hard_bottleneck")])
    yield Claim(
        "A hard bottleneck hurts the CBM, and hardly changes the hybrids",
        "§A.1",
        BIRDS,
        "Accuracy with a soft bottleneck minus that with a hard one, in points, as a mean over the "
        f"sizes. {LATE}",
        [*costs("CUB", rows_of("cub")), *costs("ConceptShapes", shapes, EXTENSION)],
        see=[
            Place("cub", "What does rounding cost?", ["cub"]),
            Place("variations", "Rounded concepts", ["hard_bottleneck", "data_efficiency"]),
        ],
    )


def on_concepts():
    shapes, cub = select(rows_of("data_efficiency"), size=MANY), hcbm.recorded("cub")

    def worst(classes):
        scores = [
            by_seed(shapes, "concept_accuracy", classes=classes, model=m) for m in CONCEPT_MODELS
        ]
        return extreme("min", scores)

    yield Claim(
        "ConceptShapes' concepts are learned",
        "§5.2 and Figure 8",
        SHAPES,
        f"The worst model's concept accuracy at size {MANY}, in percent.",
        [effect(f"{classes} classes", worst(classes), above=95) for classes in CLASSES],
        see=[Place("mpo", "The experiment", ["data_efficiency"])],
    )
    birds = select(cub.rows, size="all")
    guessing = sum(cub.data["mpo_all_absent"]) / cub.data["concepts"]
    errors = birds.assign(errors=(1 - birds["concept_accuracy"]) / guessing)
    best = extreme(
        "min", [by_seed(errors, "errors", model=m, bottleneck="soft") for m in CONCEPT_MODELS]
    )
    soft = select(birds, model=CONCEPT_MODELS, bottleneck="soft")
    with_error = soft.groupby("model")["mpo_1"].mean()
    yield Claim(
        "CUB's concepts are predicted about as well as by random guessing",
        "§5.2",
        BIRDS,
        "The paper does not say how it would guess, so we guess that every concept is absent. The "
        "effect is the best model's concept errors, as a percentage of that guess's.",
        [effect("All the images", best, above=90)],
        see=[BIRD_CONCEPTS],
        note="CUB's concepts are fixed by the class, so fewer classes may make them easier. Only "
        "a run on all 200 can confirm or refute the paper. Its wider point, that the concepts are "
        f"not learned properly, has support here: {span(with_error)} of the images, depending on "
        "the model, have at least one wrong concept.",
    )
    many = by_seed(soft.assign(many=mpo_at(soft, 15)), "many")
    yield Claim(
        "About half of CUB's images have 15 or more wrong concepts",
        "§5.2 and Figure 6",
        BIRDS,
        "That share in percent, as a mean over the models.",
        [effect("All the images", many, above=40, below=60)],
        see=[BIRD_CONCEPTS],
        note="As above, only a run on all 200 classes can confirm or refute the paper.",
    )
    change = rounding_cost(birds, "concept_accuracy", CONCEPT_MODELS)
    yield Claim(
        "A hard bottleneck hardly changes how well concepts are learned",
        "§A.1",
        BIRDS,
        "Concept accuracy with a soft bottleneck minus that with a hard one, in points, as a mean "
        f"over the models. {LATE}",
        [effect("All the images", change, above=-NOT_MUCH, below=NOT_MUCH)],
        see=[BIRD_CONCEPTS],
    )
    yield Claim(
        "CUB's concept labels are ambiguous, and ConceptShapes' are not",
        "§1 and §5.2",
        Setting("both data sets"),
        "That needs people to label the images again.",
    )


def against_rivals(table, case=""):
    return [effect(f"Against {style.name(r)}{case}", lead(table, r), above=0) for r in RIVALS]


def under_each(rules):
    return [each for rule, runs in rules.items() for each in against_rivals(runs, rule)]


def rounding_cost(table, column, model):
    soft, hard = (by_seed(table, column, model=model, bottleneck=kind) for kind in ("soft", "hard"))
    return soft - hard


def slope(table, model):
    scores = pd.concat([by_seed(table, model=model, signal=s) for s in SIGNALS], axis=1).dropna()
    return pd.Series(np.polyfit(SIGNALS, scores.T, 1)[0] / 10, scores.index)


# %% tags=["definitions", "remove-input"]
UNSEEN = 8  # levels of 255: the customary budget for a change that is not to be noticed
ALIKE = 95  # SSIM in percent


def on_the_attack():
    runs, cub = rows_of("attack_table"), rows_of("attack_cub")
    fresh = rows_of("attack_fresh")  # for its set, it takes the place of the first three models
    runs = pd.concat([fresh, runs[~runs["data"].isin(fresh["data"])]])
    shapes = style.panels(
        runs.eval("rate = success / attacked \n saved = after_rounding / attacked")
    )
    birds = {
        f"CUB, {pixels} pixels": [select(rows, method=m).iloc[0] for m in ("masked", "pgd")]
        for pixels, rows in cub.groupby("pixels")
    }
    both, two_sets = "CUB and two ConceptShapes sets", "two ConceptShapes sets"

    def shown(*tables):
        return [Place("attack", "The paper's whole protocol", tables)]

    more = [Place("attack", "More models, and the same images", ["attack_fresh"])]
    rates = {title: by_seed(rows, "rate", method="masked") for title, rows in shapes.items()}
    won, kept = select(cub, method="masked")[["success", "after_rounding"]].sum()
    undone = f"On CUB, saving the image undoes {some_of(won - kept, won)} successes"
    yield Claim(
        "An image can be altered so that its class changes and its concepts do not",
        "abstract, §3.3 and appendix C",
        Setting("CBMs whose concepts are not rounded", OWN, "untuned models, on ConceptShapes"),
        "The percentage of images on which the paper's attack, Algorithm 1, does this. Here we "
        "count only the images that still fool the model after being saved as a file.",
        [effect(t, by_seed(rows, "saved", method="masked"), above=0) for t, rows in shapes.items()],
        see=shown("attack_table") + more,
    )
    yield Claim(
        "The attack succeeds on a substantial share of ConceptShapes images",
        "§5.3",
        Setting(two_sets, OWN, "untuned models"),
        "Algorithm 1's success rate in percent. As in the paper, the images are not rounded to "
        "the 256 levels of a saved file.",
        [effect(title, rate, above=10) for title, rate in rates.items()],
        see=shown("attack_table") + more,
        note="The paper's tuned models give 35.5% with 10 classes, and 26.6% with 21.",
    )
    yield Claim(
        "The attack succeeds on a substantial share of CUB images",
        "§5.3",
        Setting("CUB", STAND_IN, f"{FIFTY}, and the paper's settings without a search of our own"),
        "The same, for one model at each resolution.",
        [
            Effect(title, partial(success_rate, masked), basis(masked), above=10)
            for title, (masked, _) in birds.items()
        ],
        see=shown("attack_cub"),
        note=f"{undone}. The paper makes no claim about saved images. At 224 pixels a first 32 "
        "birds left this open, so we fixed a sample of 160, which includes them.",
        settle="more birds at 224 pixels",
    )
    gains = {t: rates[t] - by_seed(rows, "rate", method="pgd") for t, rows in shapes.items()}
    yield Claim(
        "The attack beats PGD on ConceptShapes",
        "§5.3 and Table 1",
        Setting(two_sets, OWN, "untuned models"),
        "Its success rate minus PGD's on the same model, in points.",
        [effect(title, gain, above=0) for title, gain in gains.items()],
        see=shown("attack_table") + more,
        note="We find a lead with 21 classes, and no clear lead with 10. Both are below the "
        "paper's 4.1 points, but its models were tuned and ours are not.",
        settle="more models with 10 classes, where the sign changes from one to the next",
    )
    yield Claim(
        "The attack beats PGD on CUB",
        "§5.3 and Table 1",
        BIRDS,
        "The same, for one model at each resolution. The interval treats the two attacks' images "
        "as separate samples, so it is wider than it need be.",
        [
            Effect(t, partial(difference, *pair), basis(pair[0]), above=0)
            for t, pair in birds.items()
        ],
        see=shown("attack_cub"),
        settle="more birds at 224 pixels, with the two attacks paired by image",
    )
    yield Claim(
        "Attacked images look identical to the originals",
        "§3.3 and Figure 1",
        Setting(both, EXTENSION),
        "We showed the images to nobody, and have two measures in their place. One is the "
        "structural similarity (SSIM) of a saved pair, in percent. The other is the largest change "
        "to a pixel, in levels of 255. Both are medians over the successes. Both limits are ours: "
        "the paper uses neither. On CUB the interval runs from zero to the largest change that "
        "the attack's steps allow.",
        [effect("SSIM, 10 classes", by_seed(fresh, "ssim", method="masked"), above=ALIKE)]
        + [
            effect(t, by_seed(rows, "change", 1, method="masked"), below=UNSEEN)
            for t, rows in shapes.items()
        ]
        + [Effect(t, reach(row), basis(row), below=UNSEEN) for t, (row, _) in birds.items()],
        see=shown("attack_table", "attack_cub") + more,
        note=f"{undone}, because the changes are a small part of one level.",
        settle="showing people pairs of images drawn at random",
    )

    effects = []
    for title, line in style.panels(rows_of("attack_betas")).items():
        for seed, rows in line.groupby("seed"):
            gap = partial(widest_gap, np.array([*rows["won"]], dtype=bool))
            effects.append(Effect(f"{title}, seed {seed}", gap, basis(rows.iloc[0]), below=5))
    yield Claim(
        "The attack does about as well with any β",
        "appendix C",
        Setting("its search over seven values of β", OWN, "untuned models, ConceptShapes only"),
        "One β's success rate minus another's on the same images, in points. Of all the pairs, we "
        "show the one whose interval reaches highest.",
        effects,
        see=[Place("attack", more[0].heading, ["attack_betas"])],
        note="We chose this test after seeing the two models with seed 0. The model with seed 1 is "
        "a new sample.",
        settle="more images",
    )


def basis(row):
    return f"{row['attacked']} images"


def reach(row):
    return lambda _: (row["change"], 0, 255 * row["alpha"] * row["steps"])


# %% tags=["definitions", "remove-input"]
UNITS = "in hundredths of RMSE for the grade, and in points for classes"
KNEES = Setting("grading knee X-rays", STAND_IN, "a synthetic grade, and a small network")
FROZEN = "50 of the 200 classes, and a frozen ResNet-18"


def kind_of(title):
    """The second paper has X-ray grades and birds. Classes of shapes are our addition."""
    return "" if title in ("Graded ConceptShapes", "CUB") else EXTENSION


def by_data(table, measure, case="", **rule):
    """One effect for each data set in a table."""
    return [
        effect(title + case, measure(rows), kind=kind_of(title), **rule)
        for title, rows in style.panels(table).items()
    ]


def on_the_bottleneck():
    runs = rows_of("one_concept")
    usual = select(runs, weight=1)
    single, every = usual[usual["concept"] != "all"], select(usual, concept="all")
    table_one = [Place("regimes", "One concept at a time", ["one_concept"])]
    yield Claim(
        "A joint CBM with one concept beats the oracle",
        "§3 and Table 1",
        KNEES,
        f"The oracle's error minus its own, {UNITS}, as a mean over the concepts. {LATE}",
        by_data(single, partial(gain, model="joint"), above=0),
        see=table_one,
    )
    yield Claim(
        "With one concept, sequential and independent CBMs do about as well as the oracle",
        "§3 and Table 1",
        KNEES,
        "How far their error is below the oracle's, as a percentage of how far the joint CBM's is. "
        "So 0 means that they match the oracle, and 100 that they match the joint CBM.",
        [
            each
            for m in ("sequential", "independent")
            for each in by_data(single, partial(share_of_gain, m), f", {m}", above=-50, below=50)
        ],
        see=table_one,
    )
    yield Claim(
        "All ten concepts together capture the knee's grade well",
        "§3 and Table 1",
        Setting("the knee X-rays", EXTENSION),
        "This is a statement about the X-rays, so no other data can test it. There the oracle "
        f"beats the joint CBM by 26 hundredths of RMSE. Here is the same gap on our sets, {UNITS}.",
        by_data(every, lambda rows: -gain(rows, "joint"), above=0),
        see=table_one,
        note="Our grade depends partly on shapes that no concept names, which the joint CBM can "
        "see and the oracle cannot.",
    )
    wrong = runs["concept_rmse"].fillna(1 - runs["concept_accuracy"])
    yield Claim(
        "A larger λ enforces the concepts more",
        "§A.1",
        Setting("joint training, without an experiment", STAND_IN, KNEES.ours),
        f"One concept's error at λ = 0.01 minus that at 100, {UNITS}.",
        by_data(
            runs.assign(wrong=wrong)[runs["weight"] != 1],
            lambda rows: by_seed(rows, "wrong", weight=0.01) - by_seed(rows, "wrong", weight=100),
            above=0,
        ),
        see=[Place("regimes", "Does a larger λ close the leak?", ["one_concept"])],
    )
    yield Claim(
        "The one-concept findings hold on the knee X-rays themselves",
        "Table 1",
        Setting(KNEES.scope),
        "Access to the X-rays needs an application.",
    )


def on_the_use_of_concepts():
    agreement = select(with_cub("attribution"), first="oracle")
    alike = select(rows_of("attribution_cub"), first="sequential")["r2"].mean()
    yield Claim(
        "Joint and sequential heads weigh concepts unlike the oracle",
        "§3",
        Setting("CUB", STAND_IN, FROZEN),
        "R² with the oracle's attributions, in percent. The paper counts R² = 0.47 as low.",
        [
            each
            for m in ("joint", "sequential")
            for each in by_data(
                agreement, partial(by_seed, column="r2", second=m), f", {m}", below=50
            )
        ],
        see=[Place("regimes", "Do the heads use the concepts alike?", both_tables("attribution"))],
        note=f"Our joint and sequential heads agree with each other (R² = {alike:.2f}) far more "
        "than the paper's do (0.07). It draws no conclusion from how its pairs rank.",
    )
    runs = with_cub("reliance")
    errors = select(rows_of("reliance_cub"), model=["independent", "cbm"]).groupby("model")
    ends = errors["random"].agg(
        lambda curves: f"from {curves.str[0].mean():.0%} to {curves.str[-1].mean():.0%}"
    )
    yield Claim(
        "Independent training responds best to interventions",
        "§3 and Figure 1",
        Setting("the CBMs of Koh et al., whose figure it quotes", STAND_IN, f"CUB with {FROZEN}"),
        "Its fall in error when every concept is corrected, minus a rival's, in points. The "
        "paper's rivals, joint and sequential, take logits, and we use the better one. No logit "
        "means *certainly yes*, so the size of their corrections is a choice, and for rare "
        "concepts [ours departs](../book/method.md) from that of Koh et al. So we add a joint CBM "
        "on probabilities, which needs no such choice. We have no such sequential CBM.",
        by_data(runs, partial(extra_fall, ["joint", "sequential"]), ", against logits", above=0)
        + by_data(runs, partial(extra_fall, ["cbm"]), ", against probabilities", above=0),
        see=[Place("leakage", "Correcting concepts", both_tables("reliance"))],
        note=f"A model that starts worse has more to gain. On CUB the independent CBM's error "
        f"goes {ends['independent']}, and that of the joint CBM on probabilities {ends['cbm']}. "
        "The caption of the paper's Figure 1 says the opposite of its text, and we test the text.",
        settle="more seeds, with joint and sequential heads that both take probabilities",
    )
    yield Claim(
        "Only independent training may give an interpretable, predictable and intervenable model",
        "§1 and §5",
        Setting("both of its data sets"),
        "This sums up the claims above, and has no test of its own.",
    )
    yield Claim(
        "One-hot concepts are likely why joint and sequential CBMs respond worse",
        "§3",
        Setting("the same CBMs"),
        "The paper leaves this to future work, and we encode each data set's concepts in one way.",
    )


def on_saliency():
    runs = with_cub("saliency")
    maps = select(runs[runs["method"] != "masking"], radius=1)
    uniform = {title: rows["uniform"].mean() for title, rows in style.panels(maps).items()}
    setting = Setting("maps of birds, judged by eye", STAND_IN, f"scores on {FROZEN}")
    models = "joint", "independent"
    places = [
        Place("saliency", "Birds", ["saliency_cub"]),
        Place("saliency", "Scoring the maps", ["saliency"]),
    ]

    def inside(model, rows):
        return by_seed(rows, "share", model=model)

    def learned(model, rows):
        return inside(model, rows) - inside("untrained", rows)

    def own_part(model):
        rows = select(rows_of("saliency_parts_cub"), model=model)
        own = rows["attribute"] == rows["part"]
        return by_seed(rows[own], "share") - by_seed(rows[~own], "share")

    def for_both(measure, case, below):
        return [
            each
            for m in models
            for each in by_data(maps, partial(measure, m), f", {m}{case}", below=below)
        ]

    yield Claim(
        "Saliency falls mostly outside the concept's region",
        "§4 and appendix B",
        setting,
        f"The percentage of a map that is inside, as a mean over concepts and methods. {LATE}",
        for_both(inside, "", 50),
        see=places,
        note=f"This is easy to meet: on CUB even a uniform map has {uniform['CUB']:.0%} inside.",
    )
    yield Claim(
        "A concept's map hardly favours its own part",
        "abstract, §4 and §5",
        setting,
        "The paper says that concepts correspond to nothing semantically meaningful, because a "
        "wing's map covers the whole bird. We test only that observation. The effect is the "
        "percentage of a concept's map that lies on its own part, minus the percentage of other "
        "concepts' maps that lies on that part, in points.",
        [effect(f"CUB, {m}", own_part(m), below=NOT_MUCH) for m in models]
        + [replace(e, kind=EXTENSION) for e in for_both(learned, ", against untrained", NOT_MUCH)],
        see=[Place("saliency", "The part, or the whole bird?", ["saliency_parts_cub"]), *places],
        note="We first compared with an untrained network. Those rows now decide nothing, because "
        "a map of the whole bird, which is what the paper reports, also beats that control. The "
        "paper allows that the fault may lie with the saliency methods.",
        settle="more seeds, and more birds for each attribute",
    )


def both_tables(table):
    return [f"{table}_cub", table]


def with_cub(table):
    return pd.concat(map(rows_of, both_tables(table)), ignore_index=True)


def gain(rows, model):
    return by_seed(rows, "error", model="oracle") - by_seed(rows, "error", model=model)


def share_of_gain(model, rows):
    return 100 * gain(rows, model) / gain(rows, "joint")


def extra_fall(rivals, rows):
    rows = rows.assign(fall=rows["random"].str[0] - rows["random"].str[-1]).astype({"fall": float})
    others = [by_seed(rows, "fall", model=model) for model in rivals]
    return by_seed(rows, "fall", model="independent") - extreme("max", others)


# %% tags=["definitions", "remove-input"]
def best_network(runs):
    """The model with the highest mean validation accuracy. The oracle is not a network."""
    return str(runs[runs["model"] != "oracle"].groupby("model")["val_accuracy"].mean().idxmax())


def on_less_data():
    ours, paper = rows_of("efficient"), select(retuned(CANDIDATES)[0], size=MANY)
    ours = ours.query("classes != 10 or seed >= 5")  # the first five left that set open
    hybrid = {classes: by_seed(ours, classes=classes, model="cbm_res") for classes in CLASSES}
    effects = []
    for classes in CLASSES:
        best = best_network(select(paper, classes=classes))
        gap = hybrid[classes] - by_seed(paper, classes=classes, model=best)
        effects.append(
            effect(f"{classes} classes, against {style.name(best)}", gap, above=-NO_WORSE)
        )
    augmented = select(rows_of("efficient_training"), size=MANY)
    for classes in CLASSES:
        first = by_seed(rows_of("efficient"), classes=classes, model="cbm_res")
        gap = first - by_seed(augmented, classes=classes)
        title = f"{classes} classes, against CBM-Res with our training"
        effects.append(effect(title, gap, above=-NO_WORSE, kind=EXTENSION))
    against_res = effect("", hybrid[10] - by_seed(paper, classes=10, model="cbm_res"))
    mean, low, high = map(number, against_res.interval(0.95))
    shapes = Setting(SHAPES.scope, OURS)
    main = [Place("efficient", "Against the paper's networks", ["efficient", *CANDIDATES])]
    yield Claim(
        "With a fifth of the images, the efficient recipe loses at most one point",
        "ours",
        shapes,
        f"Its CBM-Res at size {FEW}, minus the paper's best model at {MANY}, in points. That "
        "rival and its settings are chosen by validation accuracy.",
        effects,
        see=[*main, Place("efficient", "The training, or the network?", ["efficient_training"])],
        note="The first row is from a new sample, and is close: against the paper's CBM-Res, which "
        f"scores higher on the test set, the effect would be {mean} (95% interval {low} to "
        f"{high}), and so inconclusive. The recipe changes both the network and its training. The "
        "last three rows ask another question: is our network alone worth five times the images? "
        "They do not show it, and we do not claim it.",
        settle="more seeds with 10 classes",
    )
    yield Claim(
        "The efficient recipe scores at least 88% with 21 classes",
        "ours",
        shapes,
        f"Its CBM-Res's accuracy at size {FEW}, in percent.",
        [effect("21 classes", hybrid[21], above=88)],
        see=main,
        note="We set this target before we developed the recipe.",
    )
    authors = select(rows_of("efficient_authors"), model="cbm_res").query("seed >= 5")
    gap = by_seed(authors, training="efficient") - by_seed(authors, training="paper", size=MANY)
    yield Claim(
        "A fifth comes within one point on the authors' own images",
        "ours",
        Setting("a sample from their generator", OURS),
        f"Its CBM-Res at size {FEW}, minus the paper's at {MANY} (trained on ours), in points.",
        [effect("10 classes", gap, above=-NO_WORSE)],
        see=[Place("efficient", "On other images", ["efficient_authors"])],
        note="The first five seeds left this open, so the row is from a new sample. Our model is "
        "a little worse on average, although its rival never trained on the authors' images.",
        settle="more seeds, and enough of their images to train both models on",
    )
    cells = select(rows_of("efficient_wbcatt"), model="cbm_res")
    gap = by_seed(cells, training="efficient") - by_seed(cells, training="paper", size=MANY)
    yield Claim(
        "A fifth is enough on blood cells, against an untuned rival",
        "ours",
        Setting("WBCAtt", OURS),
        f"The same, against the paper's CBM-Res at size {MANY} with its default settings.",
        [effect("WBCAtt", gap, above=-NO_WORSE)],
        see=[Place("efficient", "On other images", ["efficient_wbcatt"])],
    )
    yield Claim(
        "CBM-Res still beats the standard model under that recipe",
        "ours",
        shapes,
        "Its lead in points, when both have the efficient recipe.",
        [
            effect(f"{c} classes", hybrid[c] - by_seed(ours, classes=c, model="standard"), above=0)
            for c in CLASSES
        ],
        see=[Place("efficient", "What do the concepts add?", ["efficient"])],
        note="The first row is from a new sample. The two differ in their heads too, so the lead "
        "may not all come from the concepts.",
        settle="more seeds",
    )


# %% tags=["definitions", "remove-input"]
claims = {
    "accuracy": [*on_accuracy()],
    "variations": [*on_variations()],
    "concepts": [*on_concepts()],
    "attack": [*on_the_attack()],
    "bottleneck": [*on_the_bottleneck(), *on_the_use_of_concepts()],
    "saliency": [*on_saliency()],
    "efficient": [*on_less_data()],
}
every = [claim for group in claims.values() for claim in group]
# A mean that was taken afterwards repeats other effects, and must not narrow their intervals.
effects = [each for claim in every for each in claim.effects if each.kind != POOLED]
level = adjusted_level(effects)


# %% tags=["definitions", "remove-input"]
def slug(title):
    """The anchor that a heading with this title gets."""
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def unbroken(text):
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def marked(verdict):
    return f"{MARKS[verdict]}\N{NO-BREAK SPACE}{verdict}"


def conclusion(claim):
    """The verdict, and whether it differs when the models are tuned as the paper tuned them."""
    aside = " with our tuning, and holds with the paper's"
    return marked(claim.verdict(level)) + aside * claim.holds_only_by_the_papers_rule(level)


def say_table(header, rows):
    """A table whose cells are Markdown."""
    say("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]))


def show_overview(some):
    tally = Counter(claim.verdict(level) for claim in some)
    parts = (f"*{verdict.lower()}*, {tally[verdict]}" for verdict in MARKS if tally[verdict])
    say(f"The verdicts on {len(some)} claims: {'; '.join(parts)}.")
    rows = (
        [
            f'<a href="#{slug(c.statement)}">{c.statement}</a>',
            c.setting.kind,
            conclusion(c),
        ]
        for c in some
    )
    say_table(["Claim", "Evidence", "Verdict"], rows)


def row_of(each, kind):
    mean, low, high = each.interval(level)
    limits = {"above": each.above, "below": each.below}
    needs = " and ".join(unbroken(f"{w} {at:g}") for w, at in limits.items() if math.isfinite(at))
    case, result = f"{each.title} ({unbroken(each.basis)})", marked(each.verdict(level))
    if bound := each.bound(level):
        result = f"No difference larger than {math.ceil(10 * bound) / 10}"
    elif kind == STAND_IN and each.verdict(level) == FAILS:
        result = marked(DIFFERS)
    elif kind in ASIDES:
        result = {HOLDS: "Met", FAILS: "Not met", OPEN: OPEN}[each.verdict(level)]
    # An end that would read the same as its limit gets more digits.
    at_limits = {number(at) for at in limits.values()}
    low, high = (number(end, extra=2 * (number(end) in at_limits)) for end in (low, high))
    interval = unbroken(f"({low} to") + f" {high})"
    label = f"*{kind}:* " * (kind in ASIDES)
    return [label + case, f"**{number(mean)}** {interval}", needs.replace("-", "−"), result]


def links(places):
    sections = (f"[{p.heading}]({p.chapter}.ipynb#{slug(p.heading)})" for p in places)
    tables = dict.fromkeys(table for place in places for table in place.tables)
    files = (f"[{table}.csv](../book/results/{table}.csv)" for table in tables)
    return f"**See:** {' · '.join([*sections, *files])}"


def show_claims(group):
    for claim in claims[group]:
        setting, verdict = claim.setting, claim.verdict(level)
        about = [
            f"**Claim:** {claim.source}, about {setting.scope}.",
            f"**Evidence:** {setting.kind.lower()}"
            + f" ({setting.ours})" * bool(setting.ours)
            + ".",
            links(claim.see) if claim.see else "",
        ]
        say(
            f'<span class="claim" id="{slug(claim.statement)}">**{claim.statement}.** '
            f"{conclusion(claim)}.</span>"
        )
        say(f"<small>{' '.join(about)}</small>")
        say(claim.test)
        if claim.effects:
            deciding_first = sorted(claim.effects, key=lambda each: each.kind in ASIDES)
            rows = (row_of(each, each.kind or setting.kind) for each in deciding_first)
            say_table(["Case", "Effect (interval)", "Must be", "Result"], rows)
        unsettled = claim.settle and verdict in (OPEN, UNTESTED)
        if after := claim.note + f" **To settle it:** {claim.settle}." * bool(unsettled):
            say(after.strip())


# %% tags=["remove-input"]
rows = ([c.statement, c.source, c.verdict(level), c.setting.scope, c.setting.kind] for c in every)
save_tables(claims=pd.DataFrame(rows, columns=["claim", "source", "verdict", "scope", "evidence"]))

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
shapes, birds = (retuned(tables)[0] for tables in (CANDIDATES, CUB_CANDIDATES))
few = select(shapes, size=FEW)
efficient = by_seed(rows_of("efficient"), model="standard") - by_seed(few, model="standard")
say(
    "**Do concepts save images?** Averaged over the sweeps, the hybrids lead the standard "
    f"model by {lead(shapes, 'standard').mean():.1f} points on ConceptShapes, and by "
    f"{lead(birds, 'standard').mean():.1f} on 50 classes of CUB. Our "
    "[efficient recipe](efficient.ipynb) is a better network with better training. On the shapes, "
    f"with {FEW} images a class and no concepts, it raises the standard model's accuracy by "
    f"{efficient.mean():.1f} points."
)
joint = select(style.panels(rows_of("reliance"))["21 classes, 5 concepts"], model="joint")
attacked = select(rows_of("attack_models"), method="planned")
budgets = select(rows_of("attack_ceiling"), method="planned")
small = attacks.rate(budgets[(255 * budgets["epsilon"]).round() == UNSEEN], "success").mean
soft = select(attacked, model="cbm")
say(
    "**Are the concepts the model's reasons?** Where the concepts alone allow "
    f"{joint['ceiling'].iloc[0]:.0%}, one concept bottleneck model (CBM) [scores](leakage.ipynb) "
    f"{joint['accuracy'].mean():.0%}, so it uses more than its concepts. When pixels may change a "
    "lot, [our version](planned.ipynb) of Opsahl and Antun's attack alters a CBM's class, and none "
    f"of its concepts, on {attacks.rate(soft, 'after_rounding').mean:.0%} of the shapes. With "
    f"changes of at most {UNSEEN} of 255 levels, it does so on {small:.0%} of one set. A CBM "
    "whose concepts are rounded to yes or no cannot be fooled in this way, because the same "
    "concepts always give the same class."
)

# %% [markdown]
# ## Claim by claim
#
# Each claim links to its details. The **evidence** is of three kinds:
#
# - **The paper's setting** is our rebuild of its data and models, with any departures in brackets.
#   Only this can show that a claim *does not hold*.
# - **A stand-in** is a substitute for a setting that we could not run, such as 50 of CUB's 200
#   classes. If its result goes against the claim, the verdict is *differs in a stand-in*.
# - **Our extension** uses data or a measure that the paper never used. We show it beside the claim,
#   and it never decides a verdict.
#
# The *standard model* sees no concept labels, and the *oracle* is given the true concepts in place
# of the image. A *size* is a number of images for each class.
#
# ### Hybrids, ConceptShapes and the attack
#
# These are the claims of {cite:t}`opsahl2024`.

# %% tags=["remove-input"]
show_overview(claims["accuracy"] + claims["variations"] + claims["concepts"] + claims["attack"])

# %% [markdown]
# ### Do bottlenecks learn as intended?
#
# These are the claims of {cite:t}`margeloiu2021`.

# %% tags=["remove-input"]
show_overview(claims["bottleneck"] + claims["saliency"])

# %% [markdown]
# ### Five times less data
#
# These are our own, and are held to the same rules.

# %% tags=["remove-input"]
show_overview(claims["efficient"])

# %% [markdown]
# ## How a verdict is reached
#
# Each claim becomes one or more **effects**: measured numbers, each with a range in which it must
# lie. An effect is computed at each seed, so models are compared on the same images, and gets a
# Student's t interval. (Where there is only one model, the interval is over its images.) "The
# hybrids" means the mean of the three, and a *point* is a percentage point.
#
# - An effect **holds** if its whole interval is inside the range.
# - It **does not hold** if the whole interval is outside.
# - Where a paper reports a large lead, as for the cost of rounding to the CBM, and our interval
#   includes zero and stays within 2 points of zero, there is **no large difference**. The row gives
#   the limit. The hybrids' reported leads are small, so this rule cannot settle them.
# - Otherwise it is **inconclusive**. That is not evidence that the claim is false.
#
# A claim gets the verdict of its worst effect. Rows marked *our extension* do not count, and say
# only whether the range is met. Nor does a row marked *pooled afterwards*: it is a mean that we
# took later, and it cannot overrule a test of each set that we had fixed beforehand. If we had
# planned no test, a mean that we chose later decides, and we say so. Where a paper uses a word like
# *substantial*, the threshold that we chose is in the table, so you can apply your own.
#
# With so many intervals, some would miss by chance. So we widen them all by the rule of
# {cite:t}`benjamini2005`, which aims for this: of the intervals that settle an effect, at most 5%
# miss the true value.

# %% tags=["remove-input"]
say(f"There are {len(effects)} effects, and each interval is at {level:.1%}.")

# %% [markdown]
# Some cautions:
#
# - The rules for the tuned sweeps on ConceptShapes were fixed before those ran. Those for CUB, the
#   attack and Margeloiu et al. were written after we had seen the results. So were the three kinds
#   of evidence, *no large difference*, and the rows with a stronger rival.
# - Some verdicts were open after our first experiments, so we ran more seeds, models or images for
#   them. Each new sample's size and test were fixed before it ran. New seeds are judged
#   without the old ones, for the papers' claims and for ours.
# - The efficient recipe is ours, and [we tried many](efficient.ipynb) before we settled on it. We
#   chose it on more validation images than a subset holds, and one earlier version was also scored
#   on the test sets.
# - Intervals over seeds cover the subset and the training, but not the choice of test images. With
#   few seeds, an interval can include impossible values, such as a rate below zero.
# - Even in the paper's setting, we make [some departures](../book/method.md).
#
# ## Accuracy

# %% tags=["remove-input"]
show_claims("accuracy")

# %% [markdown]
# ## Weaker concepts

# %% tags=["remove-input"]
show_claims("variations")

# %% [markdown]
# ## Whether the concepts are learned

# %% tags=["remove-input"]
show_claims("concepts")

# %% [markdown]
# ## The attack

# %% tags=["remove-input"]
show_claims("attack")

# %% [markdown]
# ## Whether there is a bottleneck

# %% tags=["remove-input"]
show_claims("bottleneck")

# %% [markdown]
# ## Where concepts look

# %% tags=["remove-input"]
show_claims("saliency")

# %% [markdown]
# ## The efficient recipe

# %% tags=["remove-input"]
show_claims("efficient")

# %% [markdown]
# ## The rules
#
# Every verdict on this page comes from the code below. No rule is to be changed for the sake of its
# result.

# %% tags=["remove-input", "hide-output"]
show_source(
    on_accuracy, on_variations, on_concepts, on_the_attack, on_the_bottleneck,
    on_the_use_of_concepts, on_saliency, on_less_data,
)  # fmt: skip
