# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # When the concepts say less
#
# So far the concepts have nearly given the class away. Real annotations are seldom so kind. In
# their appendix, {cite:t}`opsahl2024` weaken them in three ways: they tie them less closely to the
# class, they take some away, and they round them to yes or no. A hybrid has a path around its
# concepts, so in theory it should never do worse than the standard model. Does it?

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
size = None  # training and validation images a class
seeds = None  # a count or a list
models = None
per_class = None
epochs = None

# %%
from dataclasses import replace

import pandas as pd

import hcbm
from hcbm.report import findings, plots, recorded
from hcbm.report.claims.measures import lead
from hcbm.report.page import say, show_figure, show_table
from hcbm.report.parameters import read_parameters
from hcbm.report.style import HYBRIDS
from hcbm.studies import replication, tables

brief = {"seeds": 1, "models": ["standard", "cbm", "cbm_res"]}
by_profile = {"smoke": brief, "quick": brief, "paper": {"models": [*brief["models"], *HYBRIDS[1:]]}}
settings = read_parameters(
    profile, by_profile, size=size, seeds=seeds, models=models, per_class=per_class, epochs=epochs
)

# %% [markdown]
# ## A first look
#
# We take the [search's winners](search.ipynb) for 10 classes, and try each change on its own.

# %%
winners = replication.winners()[10]
recipes = [replace(winners[model], epochs=settings.epochs) for model in settings.models]
rounded = [replace(recipe, bottleneck="hard") for recipe in recipes]
changes = {
    "Useless concepts (s = 0.5)": (hcbm.concept_shapes(10, 9, 0.5, settings.per_class), recipes),
    "Five concepts": (hcbm.concept_shapes(10, 5, 0.98, settings.per_class), recipes),
    "Hard bottleneck": (hcbm.concept_shapes(10, 9, 0.98, settings.per_class), rounded),
}
table = pd.concat(
    hcbm.sweep(data, some, settings.size, settings.seeds).assign(change=change)
    for change, (data, some) in changes.items()
)

# %% tags=["remove-input"]
show_table(
    findings.accuracy_grid(table, "change"),
    f"Test accuracy in percent, at size {settings.size}. {findings.seeds_note(table)}",
    settings.profile,
)

# %% [markdown]
# The recorded runs look closer, at the smallest and the largest size. They keep the winners for
# nine concepts and $s = 0.98$, where the paper searches again for every setting.
#
# ## A weaker signal
#
# Recall the signal $s$. At 1 the class fixes the concepts. At 0.5 they are coin flips, and only the
# two shapes tell the class.

# %% tags=["remove-input"]
signal = tables.recorded("signal")
sizes = {f"Size {n}": rows for n, rows in signal.runs.groupby("size")}
show_figure(
    plots.accuracy_by_size(sizes, shared_scale=True, by="signal"),
    "Test accuracy against the signal",
    f"10 classes and 9 concepts. {findings.seeds_note(signal.runs)} This is the experiment of the "
    "paper's Figure A.3.",
    signal.origin,
)

# %% tags=["remove-input"]
show_figure(
    plots.advantage_by_size(sizes, HYBRIDS, "standard", by="signal"),
    "The hybrids' advantage against the signal",
    "The same runs, paired by seed. Above the line, the hybrid is ahead.",
    signal.origin,
)
leads = pd.Series({s: lead(rows, "standard").mean() for s, rows in signal.runs.groupby("signal")})
say(
    f"Over both sizes, the hybrids' lead peaks at s = {leads.idxmax():g}, where it is "
    f"{leads.max():.1f} points. At s = 1 it is {leads[1.0]:.1f}."
)
for n, useless in signal.runs.query("signal == 0.5").groupby("size"):
    say(
        f"With useless concepts, at size {n}, the best model scores "
        f"{useless.groupby('model')['accuracy'].mean().max():.0%}, and guessing scores 10%.\n\n"
        + findings.bullets(*(findings.comparison(useless, model, "standard") for model in HYBRIDS))
    )

# %% [markdown]
# So on this set the networks barely learn the shapes, and most of their accuracy at $s = 0.98$
# comes from the concepts. That holds even for the standard model, which never sees a concept label.
# The concepts are *drawn in the image*, so any network can use them; the labels only say where to
# look.
#
# ## Fewer concepts
#
# With five concepts the background is black, and many classes share a concept code. The oracle's
# line shows what the concepts alone can give.

# %% tags=["remove-input"]
five = tables.recorded("five_concepts")
show_figure(
    plots.accuracy_by_size(recorded.by_classes(five.runs)),
    "Test accuracy with five concepts",
    f"{findings.seeds_note(five.runs)} Each panel has its own scale. This is the experiment of "
    "the paper's Figure A.4, at its smallest and largest size.",
    five.origin,
)
say(findings.bullets(*(findings.tally(five.runs, HYBRIDS, rival) for rival in ("standard", "cbm"))))

# %% [markdown]
# Against the plain background the networks do learn the shapes: with 15 and 21 classes, the
# standard model and the hybrids pass the oracle at size 250. A CBM can do that only by passing more
# than its concepts through the bottleneck. Ours did at $s = 0.5$, and a
# [later chapter](leakage.ipynb) finds larger leaks.
#
# ## Rounded concepts
#
# A hard bottleneck passes on only yes or no, and lets no gradient back. The paper tries it on
# [CUB](cub.ipynb); here it is on ConceptShapes.

# %% tags=["remove-input"]
hard = tables.recorded("hard_bottleneck").runs
soft = tables.recorded("data_efficiency").runs.merge(hard[["classes", "model", "size", "seed"]])
both = findings.variants({"soft": soft, "hard": hard}, hard["model"].unique())
both["case"] = "Size " + both["size"].astype(str) + ", " + both["bottleneck"]
show_table(
    findings.accuracy_grid(both.sort_values("size", kind="stable"), "case"),
    f"Test accuracy in percent, with 10 classes and 9 concepts. {findings.seeds_note(hard)}",
    tables.origin("hard_bottleneck", "data_efficiency"),
)
largest = both[both["size"] == both["size"].max()]
say("At the larger size:\n\n" + findings.bullets(*findings.changes(largest, "soft", "hard")))

# %% [markdown]
# ## What to take away
#
# - A path around the concepts lets a hybrid *represent* whatever the standard model can. It does
#   not promise that training will find it: the SCM falls behind in a few of the cases above. (Those
#   intervals make no allowance for how many there are. The [verdicts](verdicts.ipynb) do.)
# - The oracle tells you how much your concepts say, and not how much their labels will help. If the
#   standard model finds them unaided, even perfect ones add nothing.
#
# Concept labels are one way to need fewer images. The [next chapter](efficient.ipynb) asks how they
# compare with a better network.
