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
# whether it held in our recorded experiments. The verdicts are computed from the tables in
# `book/results/`, and a reader's parameters do not change them.

# %% tags=["parameters"]
profile = "quick"  # this chapter trains nothing, so every profile gives the same page

# %%
from hcbm.report import answers, verdicts
from hcbm.report.page import say, show_table
from hcbm.report.parameters import read_parameters

read_parameters(profile)
claims = verdicts.all_claims()
level = verdicts.common_level(claims)

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
say(answers.on_fewer_images())
say(answers.on_readable_reasons())

# %% [markdown]
# ## Claim by claim
#
# ### Hybrids, ConceptShapes and the attack
#
# These are the claims of {cite:t}`opsahl2024`.

# %% tags=["remove-input"]
first = [c for group in ("accuracy", "variations", "concepts", "attack") for c in claims[group]]
show_table(verdicts.overview(first, level), verdicts.count(first, level))

# %% [markdown]
# ### Do bottlenecks learn as intended?
#
# These are the claims of {cite:t}`margeloiu2021`.

# %% tags=["remove-input"]
second = claims["bottleneck"] + claims["saliency"]
show_table(verdicts.overview(second, level), verdicts.count(second, level))

# %% [markdown]
# ### Five times less data
#
# These are our own, and are held to the same rules.

# %% tags=["remove-input"]
show_table(verdicts.overview(claims["efficient"], level))

# %% [markdown]
# ## How a verdict is reached
#
# Each claim becomes one or more **effects**, and a range in which they must lie. An effect is
# computed at each seed, so models are compared on the same images, and gets a Student's t interval.
# (Where there is only one model, the interval is over its images.) "The hybrids" means the mean of
# the three.
#
# - An effect **holds** if its whole interval is inside the range.
# - It **does not hold** if the whole interval is outside.
# - Otherwise it is **inconclusive**. That is not evidence that the claim is false.
#
# A claim holds if all its effects do, and does not hold if any one does not. Where a paper uses a
# word like *substantial* or *not much*, the number that we put to it is in the table, so you can
# apply your own.
#
# With so many intervals, some would miss by chance. So we widen them all by the rule of
# {cite:t}`benjamini2005`, which aims to keep the share that miss, among those that settle an
# effect, to 5%.

# %% tags=["remove-input"]
say(f"There are {len(verdicts.effects_of(claims))} effects, and each interval is at {level:.1%}.")

# %% [markdown]
# Some cautions:
#
# - The rules for the tuned sweeps on ConceptShapes were fixed before those ran. Those for CUB, the
#   attack and Margeloiu et al. were written with results in hand.
# - The efficient recipe is ours, and [we tried many](efficient.ipynb) before we settled on it. One
#   earlier version was also scored on the test sets.
# - The tuned standard model is not always the strongest one, and
#   [its defaults can do better](sweep.ipynb#is-the-baseline-at-its-best).
# - Intervals over seeds cover the subset and the training, but not the luck of the one test set.
#   With few seeds, one can reach past what is possible, such as a rate below zero.
# - A verdict is about [our version of the experiment](../book/method.md). On CUB that has 50
#   classes and other weights, and Margeloiu et al.'s networks are far larger than ours.
#
# ## Accuracy
#
# From the chapters on [the amount of data](sweep.ipynb) and on [CUB](cub.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["accuracy"], level)

# %% [markdown]
# ## Weaker concepts
#
# From the chapter on [weaker concepts](variations.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["variations"], level)

# %% [markdown]
# ## Whether the concepts are learned
#
# From the chapters on [misprediction overlap](mpo.ipynb) and on [CUB](cub.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["concepts"], level)

# %% [markdown]
# ## The attack
#
# From the chapter on [the concept attack](attack.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["attack"], level)

# %% [markdown]
# ## Whether there is a bottleneck
#
# From the chapters on [regimes](regimes.ipynb) and on [leakage](leakage.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["bottleneck"], level)

# %% [markdown]
# ## Where concepts look
#
# From the chapter on [saliency](saliency.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["saliency"], level)

# %% [markdown]
# ## The efficient recipe
#
# From the chapter on [learning from a fifth of the images](efficient.ipynb).

# %% tags=["remove-input"]
verdicts.show_claims(claims["efficient"], level)
