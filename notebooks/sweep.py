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
# standard model and the CBM, above all when images are scarce. We train every model on subsets of
# growing size, and test them all on the same images.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
subset_sizes = None  # training and validation images a class, such as 50,100
seeds = None  # a count or a list
classes = 10  # 10, 15 or 21
concepts = 9  # 5 or 9
signal = 0.98  # from 0.5 to 1
models = "standard,cbm,cbm_res,cbm_skip,scm,oracle"
bottleneck = "soft"  # or hard
tuning = None  # defaults; once, to search at one size; or each, to search at every size
per_class = None
epochs = None
workers = None  # by default one a core
scheduler = None  # the address of a Dask cluster

# %%
import hcbm
from hcbm.data.subsets import draw_subset
from hcbm.report import findings, plots, recorded, scarcity
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.report.style import HYBRIDS
from hcbm.studies import tables
from hcbm.studies.replication import FEW, SEARCH_SIZE
from hcbm.studies.sweeps import tuned_rows

by_profile = {"paper": {"tuning": "each"}}
settings = read_parameters(
    profile, by_profile, tuning=tuning, subset_sizes=subset_sizes, seeds=seeds, classes=classes,
    concepts=concepts, signal=signal, models=models, bottleneck=bottleneck, per_class=per_class,
    epochs=epochs, workers=workers, scheduler=scheduler,
)  # fmt: skip

# %% [markdown]
# ## A fair comparison
#
# With so few images, *which* ones a model gets can matter as much as its architecture. So each
# seed shuffles every class once, and a subset takes the first images of that order. All models see
# the same images, and a larger subset contains every smaller one.

# %% tags=["remove-input"]
show_source(draw_subset)

# %% [markdown]
# ## This build's sweep
#
# `hcbm.sweep(data, recipes, sizes, seeds)` trains every combination. The paper also tunes each
# model at each size, which takes hours, so only the `paper` profile does that. At its default
# settings, a model that needs tuning looks worse than it is.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
recipes = [
    hcbm.Recipe(model, epochs=settings.epochs, bottleneck=settings.bottleneck)
    for model in settings.models
]
cluster = {"workers": settings.workers, "scheduler": settings.scheduler}
table = tuned_rows(
    data, recipes, settings.subset_sizes, settings.seeds, settings.tuning, SEARCH_SIZE, **cluster
)

# %% tags=["remove-input"]
panels = {"All models": table}
rest = table[table["model"] != "cbm"]
if 0 < len(rest) < len(table):
    panels["Closer, without the CBM"] = rest
show_figure(
    plots.accuracy_by_size(panels, hcbm.bayes_ceiling(data)),
    "Test accuracy against subset size",
    f"{data.name}. {findings.TUNING_NOTES[settings.tuning]} {findings.seeds_note(table)}",
    settings.profile,
)
say("The same in numbers: test accuracy in percent, plus or minus half the interval.")
show_table(findings.accuracy_table(table))

# %% [markdown]
# ## At full scale
#
# Here is the paper's Figure 7 in full, with the winners of [its search](search.ipynb). We ran that
# search once for each model and set, at size 100, where the paper runs it at every size.

# %% tags=["remove-input"]
full = tables.recorded("data_efficiency")
sets = recorded.by_classes(full.runs)
show_figure(
    plots.accuracy_by_size(sets),
    "Test accuracy against subset size, with tuned models",
    f"Nine concepts and s = 0.98. {findings.seeds_note(full.runs)} Each panel has its own scale.",
    full.origin,
)
for title, rows in sets.items():
    show_table(findings.accuracy_table(rows).rename(columns={"Model": title}))

# %% [markdown]
# ## Is the gap real?
#
# Overlapping bars do not settle that, because the models share their subsets and so are lucky or
# unlucky together. It is sharper to take the difference $d_i$ between two models at each seed $i$,
# and give the mean of the $n$ differences a Student's t interval:
#
# $$
# \bar d \pm t_{0.975,\, n-1} \, \frac{\operatorname{sd}(d)}{\sqrt n}.
# $$
#
# `hcbm.paired_difference(table, "cbm_res", "standard")` computes it.

# %% tags=["remove-input"]
hybrids = [model for model in HYBRIDS if model in settings.models]
rivals = [model for model in ("standard", "cbm") if model in settings.models]
if hybrids and rivals:
    show_figure(
        plots.advantage_by_size({"": table}, hybrids, rivals[0]),
        "The hybrids' advantage in this build's sweep",
        "Differences paired by seed, with 95% intervals. Above the line, the hybrid is ahead.",
        settings.profile,
    )
    say(findings.bullets(*(findings.tally(table, hybrids, rival) for rival in rivals)))
else:
    say("This run has no hybrid and rival to compare.")
show_figure(
    plots.advantage_by_size(sets, HYBRIDS, "standard"),
    "The hybrids' advantage at full scale",
    "The tuned models, paired by seed, with 95% intervals.",
    full.origin,
)
say(findings.bullets(*(findings.tally(full.runs, HYBRIDS, rival) for rival in ("standard", "cbm"))))

# %% [markdown]
# ## Is the baseline at its best?
#
# The search picks the lowest validation loss at one size. That need not give the highest accuracy
# at another, and a weak baseline would flatter the hybrids. So we also compare the tuned hybrids
# with the standard model at its defaults. We added this check after seeing the results, so no
# verdict rests on it.

# %% tags=["remove-input"]
untuned = tables.recorded("untuned_standard").runs
show_table(
    scarcity.baselines_table(full.runs, untuned),
    f"Size {FEW}. The lead is the three hybrids' mean, paired by seed. "
    f"{findings.seeds_note(untuned)}",
    tables.origin("data_efficiency", "untuned_standard"),
)

# %% [markdown]
# ## What to take away
#
# - Read the paired intervals, not the ranking. The [verdicts](verdicts.ipynb) also allow for how
#   many there are.
# - An interval that includes zero does not show that two models are equal. More seeds narrow it.
# - What concepts are worth depends on the task. To try another:
#
# ```bash
# papermill notebooks/sweep.ipynb out.ipynb -p classes 21 -p subset_sizes 50,100
# ```
#
# The [next chapter](search.ipynb) shows where the tuned settings come from.
