# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Five times less data
#
# The paper's question is how to learn from few images, and its answer is to add labels. But its
# network is small, and must learn anew that a triangle is a triangle in every corner of the image.
# Can a better recipe do with 50 images a class what the paper's best network does with 250? And if
# so, do the concepts still help?
#
# We allow only the training images and their labels: no pretrained weights, no masks, and nothing
# more from the generator.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
size = None  # training and validation images a class
seeds = None  # a count or a list
models = None
classes = 10  # 10, 15 or 21
concepts = 9  # 5 or 9
signal = 0.98  # from 0.5 to 1
per_class = None
epochs = None

# %%
import pandas as pd

import hcbm
from hcbm.models.deep import Block
from hcbm.report import findings, plots, recorded, scarcity
from hcbm.report.claims.measures import by_seed
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.studies import tables
from hcbm.studies.replication import FEW
from hcbm.studies.scarcity import PAIR

usual_epochs = hcbm.Recipe.efficient("cbm_res").epochs
by_profile = {
    "smoke": {"models": ["cbm_res"], "seeds": 1},
    "quick": {"models": ["cbm_res"], "seeds": 1, "epochs": usual_epochs},
    "paper": {"models": list(PAIR), "epochs": usual_epochs},
}
settings = read_parameters(
    profile, by_profile, size=size, seeds=seeds, models=models, classes=classes,
    concepts=concepts, signal=signal, per_class=per_class, epochs=epochs,
)  # fmt: skip

# %% [markdown]
# ## The recipe
#
# The idea is to tell the network what we already know: a shape is the same shape when it is moved,
# mirrored or turned.
#
# | Ingredient | Why |
# | --- | --- |
# | Four wider blocks, with layer normalisation | A unit sees most of a shape |
# | Each filter's mean and maximum, not its whole map | What is learned in one place holds in all |
# | Each filter used at four quarter turns | What is learned at one turn holds at all four |
# | Random flips, quarter turns and small shifts | Mirror images, and moves of up to 4 pixels |
# | A learning rate that falls along a cosine | It stays high for longer, and ends at zero |
#
# The turned filters are a group convolution {cite:p}`cohen2016`. If $R$ is a quarter turn, turning
# the image only turns each map and passes it on to the next turn's filter:
#
# $$
# (Rx) \star R^{t} w = R \, (x \star R^{t-1} w).
# $$
#
# A mean or maximum over all places and turns is then exactly the same for $x$ and $Rx$.

# %% tags=["remove-input"]
show_source(Block.turned, Block.forward)

# %% [markdown]
# This suits data whose labels do not depend on which way is up. ConceptShapes has *top* and
# *bottom* concepts, but its two halves never share a colour, so they can still be told apart.
#
# We chose the recipe from 45 trial runs on the three 9-concept sets, by their accuracy on
# validation images. The trials used the training subsets of seeds 0 and 1, and more validation
# images than a subset holds. One version, with BatchNorm, was also scored on the test sets, and
# its unsteady results there led us to make more trials. The authors' images and the blood cells
# played no part.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
recipes = [hcbm.Recipe.efficient(model, epochs=settings.epochs) for model in settings.models]
table = hcbm.sweep(data, recipes, settings.size, settings.seeds)

# %% tags=["remove-input"]
show_table(
    findings.accuracy_table(table),
    f"Test accuracy in percent, on {data.name}. {findings.seeds_note(table)}",
    settings.profile,
)

# %% [markdown]
# ## Against the paper's networks

# %% tags=["remove-input"]
ours, paper = tables.recorded("efficient").runs, tables.recorded("data_efficiency").runs
origin = tables.origin("efficient", "data_efficiency")
show_figure(
    plots.efficient_against_usual(
        recorded.by_classes(paper[~paper["model"].isin(["cbm", "oracle"])]),
        recorded.by_classes(ours[ours["model"].isin(PAIR)]),
    ),
    "The efficient recipe against the paper's tuned networks",
    f"The stars are at size {FEW}, and a dotted line carries each across. Each panel has its "
    f"own scale. {findings.seeds_note(pd.concat([ours, paper[paper['size'] > FEW]]))}",
    origin,
)
say(f"Paired by seed, over the {ours['seed'].nunique()} seeds that both have:")
say(findings.bullets(*scarcity.against_best(ours, paper)))

# %% [markdown]
# The paper's networks were tuned by its grid, which has no augmentation and no other trunk. So this
# compares two ways to spend effort, and not two equally polished methods.
#
# ## What do the concepts add?
#
# The standard model gets the same recipe. What still sets it apart is that it has no concept
# labels, and, as in the paper, a different head.

# %% tags=["remove-input"]
sets = recorded.by_classes(ours)
hardest, rows = list(sets.items())[-1]
show_figure(
    plots.accuracy_by_run(rows),
    f"Five models with the efficient recipe, on {hardest}",
    f"Size {FEW}. A small dot is one seed, and the bars are 95% intervals for the mean.",
    tables.origin("efficient"),
)
say(
    findings.bullets(
        *(
            findings.comparison(
                runs, "cbm_res", "standard", (f"With {title}, CBM-Res", "the standard model")
            )
            for title, runs in sets.items()
        )
    )
)

# %% [markdown]
# ## Which ingredients matter?
#
# We take them away from CBM-Res, and tune nothing again. The first three changes go step by step
# back to the paper's network, but keep our augmentation and schedule. Each of the others removes
# one thing from the whole recipe.

# %% tags=["remove-input"]
ablated = tables.recorded("efficient_ablation").runs
show_table(
    scarcity.ablation_table(rows[rows["model"] == "cbm_res"], ablated),
    f"{hardest}, at size {FEW}. The change is paired by seed. {findings.seeds_note(ablated)}",
    tables.origin("efficient_ablation", "efficient"),
)
usual = by_seed(recorded.by_classes(paper)[hardest], model="cbm_res", size=FEW)
as_published = usual.loc[ablated["seed"].unique()].mean()
say(
    f"{scarcity.ablation_reading(rows[rows['model'] == 'cbm_res'], ablated)} With the paper's "
    f"tuned training as well as its network, CBM-Res scores {as_published:.1f}% on these seeds."
)

# %% [markdown]
# Ingredients overlap. The flips' quarter turns and the turned filters cover for each
# other, and taking away either alone may cost nothing. We have not changed the recipe to suit
# this table, since that would be choosing on test images.
#
# ## On other images
#
# A recipe might lean on some quirk of our rasteriser, so we try it on a sample from the authors'
# own generator, with 10 classes. That has too few images for size 250, so at that size the paper's
# network is trained on ours. Every model is scored on the 500 validation and test images of theirs.
#
# Then we try real images: the blood cells of a [later chapter](wbcatt.ipynb), scaled to 64 pixels.
# There the paper's network has its default settings.

# %% tags=["remove-input"]
others = {"The authors' images": "efficient_authors", "Blood cells": "efficient_wbcatt"}
others = {title: tables.recorded(name).runs for title, name in others.items()}
show_table(
    scarcity.elsewhere_table(others),
    f"Accuracy in percent. {findings.seeds_note(pd.concat(others.values()))}",
    tables.origin("efficient_authors", "efficient_wbcatt"),
)
say(findings.bullets(*(scarcity.against_many(runs, title) for title, runs in others.items())))

# %% [markdown]
# ## What to take away
#
# - Before you pay for more images or more labels, try a network that suits your data better.
# - Give the baseline every trick that you give the new model, or you will credit the wrong thing.
# - `hcbm.Recipe.efficient(model)` is this recipe, and `hcbm sweep --efficient` tries it on
#   [your images](../book/manual/training.md#with-few-images).
#
# The [next chapter](cub.ipynb) turns to photographs of birds, and a pretrained network.
