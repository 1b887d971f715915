# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Accuracy against the amount of data
#
# This is the main experiment of {cite:t}`opsahl2024`. They report that the hybrids beat both the
# standard model and the CBM, above all when images are scarce. We run a **sweep**: we train every
# model on subsets of growing size, and test them all on the same images.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
subset_sizes = None  # training and validation images a class, such as 50,100
seeds = None  # a count or a list
classes = 10  # 10, 15 or 21
concepts = 9  # 5 or 9
signal = 0.98  # from 0.5 to 1
models = "standard,cbm,cbm_res,cbm_skip,scm,oracle"
rivals = None  # those to compare the others with; by default standard and cbm, or else the first
bottleneck = "soft"  # or hard
tuning = None  # defaults; once, to search at one size; or each, to search at every size
per_class = None
epochs = None
workers = None  # by default one a core
scheduler = None  # the address of a Dask cluster
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
from functools import cache
from itertools import product

import pandas as pd
from matplotlib.figure import Figure

import hcbm
from hcbm.book.parameters import read_parameters
from hcbm.data.subsets import draw_subset
from hcbm.report import findings, plots, style
from hcbm.report.page import bullets, save_tables, say, show_figure, show_source, show_table

by_profile = {"paper": {"tuning": "each"}}
settings = read_parameters(
    "sweep", profile, by_profile, tuning=tuning, subset_sizes=subset_sizes, seeds=seeds,
    classes=classes, concepts=concepts, signal=signal, models=models, bottleneck=bottleneck,
    per_class=per_class, epochs=epochs, workers=workers, scheduler=scheduler, device=device,
    out=out, rivals=rivals,
)  # fmt: skip

# %% [markdown]
# ## A fair comparison
#
# With so few images, *which* ones a model gets can matter as much as its architecture. So each seed
# shuffles the images of every class once, and a subset takes the first images in that order. All
# models see the same images, and a larger subset contains every smaller one.

# %% tags=["remove-input"]
show_source(draw_subset)

# %% [markdown]
# ## This build's sweep
#
# `hcbm.sweep(data, recipes, sizes, seeds)` trains every combination. The paper also **tunes** each
# model at each size, by searching for its best training settings. That takes hours, so only the
# `paper` profile does it. At its default settings, a model that needs tuning looks worse than it
# is. To add [a model of your own](own_model.ipynb), add its class to `models` below.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
fields = {"epochs": settings.epochs, "bottleneck": settings.bottleneck}
models = settings.models  # or [*settings.models, Mine]
chosen = [hcbm.Recipe.paper(model, **fields) for model in models]
recipes = {recipe.name: recipe for recipe in chosen}
rivals = settings.rivals or [m for m in ("standard", "cbm") if m in recipes] or [chosen[0].name]
rivals = rivals.replace(" ", "").split(",") if isinstance(rivals, str) else rivals
if not {*rivals} <= {*recipes}:
    raise ValueError(f"rivals must be among {', '.join(recipes)}, not {settings.rivals!r}.")
cluster = {"workers": settings.workers, "scheduler": settings.scheduler, "device": settings.device}


def tuned(size):
    searched = {name: recipe for name, recipe in recipes.items() if name != "oracle"}
    if settings.tuning == "defaults" or not searched:
        return recipes
    return recipes | hcbm.tune(data, searched, size, prune=True, **cluster).best


sizes, seeds = settings.subset_sizes, settings.seeds
if settings.tuning == "each":
    table = pd.concat(hcbm.sweep(data, tuned(size), size, seeds, **cluster) for size in sizes)
else:
    table = hcbm.sweep(data, tuned(min(100, max(sizes))), sizes, seeds, **cluster)

# %% [markdown]
# `hcbm.plot` draws such a table, and `hcbm.tabulate` gives its numbers. Their intervals usually
# cover the luck of the test images too. The paper's cover the seeds alone, so we ask for those.

# %%
panels = {"All models": table}
if "cbm" in recipes and len(recipes) > 1:
    panels["Closer, without the CBM"] = table[table["model"] != "cbm"]
figure = Figure((7.6, 3.7), layout="constrained")
for number, (title, runs) in enumerate(panels.items(), 1):
    ax = figure.add_subplot(1, len(panels), number, title=title)
    ax.axhline(100 * hcbm.bayes_ceiling(data), color="grey", ls=":", label="Bayes ceiling")
    hcbm.plot(runs, "accuracy", ax, interval="seeds")
numbers = hcbm.tabulate(table, "accuracy", interval="seeds")  # for a paper: numbers.to_latex()

# %% tags=["remove-input"]
save_tables(runs=table)
show_figure(
    style.with_legend(figure),
    "Test accuracy against subset size",
    f"{data.name}. {findings.TUNING_NOTES[settings.tuning]} {findings.seeds_note(table)}",
)
say("The same in numbers: test accuracy in percent, plus or minus half the interval.")
show_table(numbers.add_prefix("Size ").reset_index(names="Model"))

# %% [markdown]
# ## At full scale
#
# Here is the paper's Figure 7 in full. It is a replication, so the settings are chosen by the
# paper's own rule, in [its search](search.ipynb). We ran that search once for each model and data
# set, at size 100, where the paper runs it at every size.
#
# These 900 runs take hours, so the build only reads a table of their results. The cell below
# defines them, and `hcbm record data_efficiency` trains the rows that the table lacks. Every
# [recorded result](../book/manual/parameters.md#recorded-results) in the book is defined like this.

# %% tags=["definitions"]
HYBRIDS = ["cbm_res", "cbm_skip", "scm"]
MODELS = ["standard", "cbm", *HYBRIDS, "oracle"]
UNTUNED = {model: hcbm.Recipe.paper(model) for model in MODELS}
CLASSES, SIZES, SEEDS = [10, 15, 21], [50, 100, 150, 200, 250], range(10)
shapes = cache(hcbm.concept_shapes)


@hcbm.experiment("data_efficiency")
def full_sweep(plan):
    winners = {p: plan.recorded("search").winners(UNTUNED, classes=p) for p in CLASSES}
    for seed, p, size in product(SEEDS, CLASSES, SIZES):
        plan.sweep(shapes(p), winners[p], size, seed, classes=p, concepts=9, signal=0.98)


full = hcbm.recorded("data_efficiency")

# %%
figure = Figure((7.6, 3.7), layout="constrained")
for ax, (p, runs) in zip(figure.subplots(1, 3), full.rows.groupby("classes"), strict=True):
    hcbm.plot(runs, "accuracy", ax, interval="seeds").set(title=f"{p} classes")

# %% tags=["remove-input"]
sets = style.panels(full.rows, "classes", "{} classes")
show_figure(
    style.with_legend(figure),
    "Test accuracy against subset size, tuned by the paper's rule",
    f"Nine concepts and s = 0.98. {findings.seeds_note(full.rows)} Each panel has its own scale.",
    full,
)
for title, rows in sets.items():
    show_table(findings.accuracy_table(rows).rename(columns={"Model": title}))

# %% [markdown]
# ## Is the gap real?
#
# Whether the error bars overlap does not answer that. The models share their subsets, so a lucky
# subset helps them all. It is more precise to **pair by seed**: take the difference $d_i$ between
# two models' accuracies at each seed $i$, and compute a Student's t interval for the mean of the
# $n$ differences:
#
# $$
# \bar d \pm t_{0.975,\, n-1} \, \frac{\operatorname{sd}(d)}{\sqrt n}.
# $$

# %%
gaps = hcbm.paired_difference(
    full.rows.query("classes == 21"), "cbm_res", "standard", interval="seeds"
)

# %% tags=["remove-input"]
show_table(
    (100 * gaps.set_index("size")[["mean", "low", "high"]]).round(1).reset_index(),
    "CBM-Res's lead over the standard model with 21 classes, in points, with its 95% interval over "
    "seeds.",
    full,
)
others = [model for model in recipes if model not in (*rivals, "oracle")] or rivals[1:]
if others:
    show_figure(
        plots.advantage_by_size({"": table}, others, rivals[0]),
        f"The advantage over {style.label(rivals[0])} in this build's sweep",
        "Paired by seed, with 95% intervals over seeds. Above the line, a model is ahead.",
    )
    who = "hybrids" if {*others} <= {*HYBRIDS} else "other models"
    bullets(*(findings.tally(table, others, rival, who) for rival in rivals if rival not in others))
show_figure(
    plots.advantage_by_size(sets, HYBRIDS, "standard"),
    "The hybrids' advantage at full scale",
    "Tuned by the paper's rule, and paired by seed, with 95% intervals over seeds.",
    full,
)
bullets(*(findings.tally(full.rows, HYBRIDS, rival) for rival in ("standard", "cbm")))

# %% [markdown]
# ## Is the baseline at its best?
#
# The paper's rule picks the settings with the lowest validation *loss* at any epoch, and we ran it
# at one size. But the model that is tested is the last epoch's, and its score is *accuracy*. A weak
# standard model would exaggerate the hybrids' lead. So we choose again, for every model at every
# size, by the validation accuracy of the model that is tested:
#
# 1. The search's winner meets a **challenger**, the model's default settings, on two seeds. The
#    standard model's challengers also include its winners on the other two sets.
# 2. If the best challenger is ahead on those seeds, it is a **finalist**, and trains on all ten.
# 3. Of the settings with ten seeds, we keep those with the highest mean validation accuracy.
#
# We made this rule after seeing the results above, and before running the challengers. The test
# images play no part in it.


# %% tags=["definitions"]
SHAPES = {"concepts": 9, "signal": 0.98}
FIRST_SEEDS, EACH = [0, 1], ["classes", "size", "model"]
ROUNDS = ["data_efficiency", "untuned_standard", "challengers", "finalists"]


def challengers_of(search, p):
    """By their description, which is how a table names them."""
    winners = {q: search.winners(UNTUNED, classes=q)["standard"] for q in CLASSES}
    others = [recipe for recipe in winners.values() if recipe != winners[p]]
    defaults = [UNTUNED[model] for model in MODELS if model != "oracle"]
    return {str(recipe): recipe for recipe in defaults + others}


def runs_in(plan, tables):
    """Where two tables hold a run of the same recipe and seed, the first counts."""
    runs = pd.concat(plan.recorded(name).rows for name in tables)
    return runs.drop_duplicates([*EACH, "recipe", "seed"])


@hcbm.experiment("untuned_standard")
def at_its_defaults(plan):
    """The comparison that matters most has all ten seeds, whatever the first two say."""
    for seed, p in product(SEEDS, CLASSES):
        plan.sweep(shapes(p), UNTUNED["standard"], 50, seed, classes=p, **SHAPES)


@hcbm.experiment("challengers")
def first_round(plan):
    for p in CLASSES:
        for recipe in challengers_of(plan.recorded("search"), p).values():
            plan.sweep(shapes(p), recipe, SIZES, FIRST_SEEDS, classes=p, **SHAPES)


@hcbm.experiment("finalists")
def second_round(plan):
    runs = runs_in(plan, ROUNDS[:-1])
    ahead = hcbm.best_on_validation(runs[runs["seed"].isin(FIRST_SEEDS)], by=EACH)
    for p, size, name in ahead[["classes", "size", "recipe"]].drop_duplicates().to_numpy():
        done = runs["seed"][(runs[["classes", "size", "recipe"]] == [p, size, name]).all(axis=1)]
        if seeds := sorted({*SEEDS} - {*done}):
            recipe = challengers_of(plan.recorded("search"), p)[name]
            plan.sweep(shapes(p), recipe, size, seeds, classes=p, **SHAPES)


# %% tags=["remove-input"]
best, sources = findings.retuned(ROUNDS)
changed = best[~best["key"].isin(full.rows["key"])].drop_duplicates(["classes", "size", "model"])
counts = changed["model"].value_counts()
say(
    f"Each model has {len(CLASSES) * len(SIZES)} combinations of a set and a size. A challenger "
    f"wins {', '.join(f'{counts.get(m, 0)} for {style.name(m)}' for m in MODELS[:-1])}."
)
show_figure(
    plots.advantage_by_size(style.panels(best, "classes", "{} classes"), HYBRIDS, "standard"),
    "The hybrids' advantage, with every model at its best",
    "Settings chosen by validation accuracy. Paired by seed, with 95% intervals over seeds.",
    sources,
)
say(findings.tally(best, HYBRIDS, "standard"))

# %% tags=["remove-input"]
rows = []
for p, (rule, runs) in product(CLASSES, {"The paper's": full.rows, "Ours": best}.items()):
    row = {"Set": f"{p} classes", "Rule": rule}
    for size in SIZES:
        lead = findings.lead(runs, "standard", scale=1, classes=p, size=size)
        row[f"Size {size}"] = findings.estimate(lead)
    rows.append(row)
show_table(
    pd.DataFrame(rows),
    "The three hybrids' mean lead over the standard model, in points, under each rule for choosing "
    f"settings. {findings.seeds_note(best)}",
    sources,
)

# %% [markdown]
# With 15 classes at size 50, ten seeds cannot tell the lead from chance. Adding seeds until it
# shows would bias the test. So we fixed a new sample of 30 seeds, ran it once with the settings
# that each rule had chosen, and judge that sample alone.


# %% tags=["definitions"]
@hcbm.experiment("scarce_fresh")
def on_new_seeds(plan):
    search, models = plan.recorded("search"), ["standard", *HYBRIDS]
    winners = search.winners(UNTUNED, classes=15)
    papers = {str(winners[model]): winners[model] for model in models}
    known = challengers_of(search, 15) | papers
    runs = runs_in(plan, ROUNDS).query("classes == 15 and size == 50")
    ours = hcbm.best_on_validation(runs[runs["model"].isin(models)])
    for seed, name in product(range(10, 40), sorted({*papers, *ours["recipe"]})):
        plan.sweep(shapes(15), known[name], 50, seed, classes=15, **SHAPES)


# %% tags=["remove-input"]
fresh, rows = hcbm.recorded("scarce_fresh"), []
for rule, runs in {"The paper's": full.rows, "Ours": best}.items():
    lead = findings.lead(findings.with_settings_of(fresh.rows, runs), "standard", scale=1)
    rows.append({"Rule": rule, "Lead": findings.estimate(lead)})
show_table(
    pd.DataFrame(rows),
    f"The same lead on new seeds, with 15 classes at size 50. {findings.seeds_note(fresh.rows)}",
    fresh,
)

# %% [markdown]
# Both intervals end very near zero, so any lead on this set is small.
#
# ## What to take away
#
# - Judge a gap by its paired interval, and not by which mean is higher. Among many intervals some
#   miss by chance, so the [verdicts](verdicts.ipynb) widen them all.
# - An interval that includes zero does not show that two models are equal. More seeds narrow the
#   interval.
# - What concepts are worth depends on the task. To try another:
#
# ```bash
# papermill sweep.ipynb out.ipynb -p classes 21 -p subset_sizes 50,100
# ```
#
# The [next chapter](search.ipynb) shows where the tuned settings come from.
