# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which settings matter?
#
# A comparison at default settings partly measures how well the defaults suit each model.
# {cite:t}`opsahl2024` guard against that with a grid search that gives every model the same number
# of trials. We run that search with Optuna {cite:p}`akiba2019`, see which settings matter, and
# check whether tuning changes the picture.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
models = None  # the oracle is not tuned, and is left out
trials = None  # for each model, of the grid's 48
prune = True
size = None  # training and validation images a class
seeds = None  # for testing the winners
classes = 10  # 10, 15 or 21
concepts = 9  # 5 or 9
signal = 0.98  # from 0.5 to 1
per_class = None
epochs = None
workers = None  # by default one a core
scheduler = None  # the address of a Dask cluster

# %%
import hcbm
from hcbm.experiments.spaces import preset
from hcbm.report import findings, plots, recorded, searches
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.report.style import name
from hcbm.studies import replication, tables
from hcbm.support.checks import listed

by_profile = {
    "smoke": {"models": ["standard", "cbm"], "trials": 3},
    "quick": {"models": ["standard", "cbm"], "trials": 24},
    "paper": {"models": ["standard", "cbm", "cbm_res", "cbm_skip", "scm"], "trials": 48},
}
settings = read_parameters(
    profile, by_profile, models=models, trials=trials, prune=prune, size=size, seeds=seeds,
    classes=classes, concepts=concepts, signal=signal, per_class=per_class, epochs=epochs,
    workers=workers, scheduler=scheduler,
)  # fmt: skip
settings.models = listed(
    "models, without the oracle,", [m for m in settings.models if m != "oracle"]
)

# %% [markdown]
# ## The grid
#
# All models search the learning rate and the dropout. A concept model also searches its concept
# weight $w$, which may shrink by a factor each epoch. The standard model has no such weight, and
# spends those trials on the decay of its learning rate.

# %% tags=["remove-input"]
show_source(preset)

# %% [markdown]
# ## The search
#
# A trial with settings $\theta$ trains on one subset. Its score is the lowest class loss that it
# reaches on the validation images, at any epoch $t$, and the winner is
#
# $$
# \theta^\star = \arg\min_\theta \, \min_t \, \mathcal L_\text{val}(\theta, t).
# $$
#
# The test set plays no part. Two rules save time, the same for every model. A trial stops after 15
# epochs with no new low. And with **pruning**, once a fifth of its epochs have passed, it stops if
# it is behind the median of earlier complete trials. The grid is visited in a shuffled order, so a
# smaller budget is a random sample of it.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
untuned = [hcbm.Recipe(model, epochs=settings.epochs) for model in settings.models]
cluster = {"workers": settings.workers, "scheduler": settings.scheduler}
search = hcbm.tune(
    data, untuned, settings.size, "paper", trials=settings.trials, prune=settings.prune, **cluster
)

# %% tags=["remove-input"]
say(searches.effort(search.trials, settings.epochs))
show_figure(
    plots.trials_by_setting(searches.settings_columns(search.trials), searches.SETTINGS),
    "Every trial, against each of its settings",
    f"Size {settings.size}; lower is better, on a log scale. A hollow marker is a pruned trial.",
    settings.profile,
)

# %% [markdown]
# To put a number on what the eye sees, we ask what share of the variance in the logarithm of the
# loss each setting explains by itself, beyond what chance would (adjusted $R^2$). It is a rough
# guide: it misses settings that matter only together, and a pruned trial counts with the loss that
# it had when it stopped.

# %% tags=["remove-input"]
shares = searches.importance(search.trials)
show_table(searches.importance_table(shares))
say(findings.bullets(*searches.leading_settings(shares)))

# %% [markdown]
# ## Does tuning change the picture?
#
# The winners were picked for doing well on one subset, which flatters them there. So we train them
# afresh for the full number of epochs, on each seed's subset, and only now look at the test set.

# %%
tuned = hcbm.sweep(data, search.best.values(), settings.size, settings.seeds, **cluster)
default = hcbm.sweep(data, untuned, settings.size, settings.seeds, **cluster)

# %% tags=["remove-input"]
show_table(searches.winners(search.best))
both = findings.variants({"default": default, "tuned": tuned}, settings.models)
show_figure(
    plots.accuracy_by_run(both, by="recipe"),
    "Before and after tuning",
    f"Size {settings.size}. A small dot is one seed, and the bars are 95% intervals for the mean.",
    settings.profile,
)
sentences = findings.changes(both, "default", "tuned")
if "standard" in settings.models:
    sentences += [
        findings.comparison(tuned, m, "standard", (f"With both tuned, {name(m)}", name("standard")))
        for m in settings.models
        if m != "standard"
    ]
say(findings.bullets(*sentences))

# %% [markdown]
# ## The whole grid
#
# The recorded sweeps of the paper's networks on ConceptShapes use the winners of all 48 points.
# Those searches ran at size 100, with pruning.

# %% tags=["remove-input"]
full = tables.recorded("search")
best = replication.winners()
show_table(
    searches.winners_by_classes(best),
    searches.effort(full.runs, best[10]["cbm"].epochs),
    full.origin,
)
hardest, trials = list(recorded.by_classes(full.runs).items())[-1]
show_figure(
    plots.trials_by_setting(searches.settings_columns(trials), searches.SETTINGS),
    f"Every trial with {hardest}",
    "Lower is better, on a log scale. A hollow marker is a pruned trial.",
    full.origin,
)

# %% [markdown]
# ## What to take away
#
# - Compare architectures only after giving each the same chance to be tuned.
# - The search minimises a loss and the book reports accuracy. The two can disagree, so a winner
#   need not beat the defaults.
# - `hcbm.tune` also takes [your own space](../book/manual/training.md#searching), and resumes a
#   search that was stopped.
#
# Accuracy is about the class. The [next chapter](mpo.ipynb) asks whether the concepts are learned.
