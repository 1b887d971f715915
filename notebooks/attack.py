# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The concept attack
#
# A CBM's explanation is its list of concepts: thick outline, big shapes, no stripes, and so this
# class. If that list were the whole reason, two images with the same list would get the same
# class. But the class is computed from the *probabilities*, and 0.6 and 0.99 both read as yes.
#
# {cite:t}`opsahl2024` exploit the gap. Can we nudge an image until its class changes, while every
# concept stays as it was?

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
images = None  # how many correctly classified test images to attack
epsilon = 0.4  # the most that a pixel may change, out of 1
steps = None
size = None  # training and validation images a class
seed = 0
classes = 10  # 10, 15 or 21
concepts = 5  # 5 or 9
signal = 0.98  # from 0.5 to 1
per_class = None
epochs = None

# %%
from dataclasses import replace

import pandas as pd

import hcbm
from hcbm.attacks.masked import concept_mask
from hcbm.attacks.success import fooled
from hcbm.experiments.attacks import attack_run
from hcbm.report import attacks, findings, pictures
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.studies.exposure import VICTIM, authors_gamma, best_settings, exposure
from hcbm.studies.tables import origin, recorded

by_profile = {
    "smoke": {"images": 8, "steps": 20, "size": 20},
    "quick": {"images": 128, "steps": 800, "size": 250},
    "paper": {"images": None, "steps": 800, "size": 250},  # the whole test set
}
settings = read_parameters(
    profile, by_profile, images=images, epsilon=epsilon, steps=steps, size=size, seed=seed,
    classes=classes, concepts=concepts, signal=signal, per_class=per_class, epochs=epochs,
)  # fmt: skip

# %% [markdown]
# ## The algorithm
#
# Projected gradient descent, or PGD {cite:p}`madry2017`, moves every pixel a small step $\alpha$ in
# the direction that raises the class loss, and keeps the image within $\epsilon$ of the original:
#
# $$
# d = \operatorname{sign} \nabla_x \mathcal L, \qquad
# x \leftarrow \Pi_\epsilon \bigl(x + \alpha \, M \odot d \bigr).
# $$
#
# For PGD the mask $M$ is all ones, and a concept often flips before the class does. The paper's
# Algorithm 1 watches for that. A concept is **sensitive** when its logit is near zero,
# $|z_j| \le \gamma$. Wherever the step would push such a logit towards zero, it takes a small step
# back:
#
# $$
# M_i = \begin{cases}
# \beta & \text{if } d_i \cdot \operatorname{sign} \frac{\partial z_j}{\partial x_i}
# \ne \operatorname{sign} z_j \text{ for some sensitive } j, \\
# 1 & \text{otherwise.} \end{cases}
# $$

# %% tags=["remove-input"]
show_source(concept_mask)

# %% [markdown]
# An image is finished when its class changes, when a concept changes, when the mask is $\beta$
# everywhere, or when the steps run out. Only the first is a success, and it is checked again
# outside the attack:

# %% tags=["remove-input"]
show_source(fooled)

# %% [markdown]
# ## The experiment
#
# We train a CBM with a learning rate of 0.005 and dropout of 0.2, and use the authors'
# $\alpha = 0.0005$ (in pixel values from 0 to 1), $\beta = -0.1$ and $\gamma = 0.1$, or 0.05 with
# 21 classes. By default $\epsilon = 0.4$, or 102 of a pixel's 255 levels, with at most 800 steps.
# Images that the model already gets wrong are left out.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
run = hcbm.fit(data, replace(VICTIM, epochs=settings.epochs), settings.size, settings.seed)

gamma = authors_gamma(settings.classes)
options = {"epsilon": settings.epsilon, "gamma": gamma, "steps": settings.steps}
table = pd.DataFrame(
    exposure("cbm", run, data, settings.images, method=method, **options)
    for method in ("masked", "pgd")
)

# %% tags=["remove-input"]
show_table(
    attacks.success_table(table),
    f"{table['attacked'].iloc[0]} test images of {data.name}, and one CBM, which scores "
    f"{run.metrics['accuracy']:.1%}. The 95% intervals are for this model.",
    settings.profile,
)

# %% [markdown]
# The last three columns are not in the paper. A saved image has only 256 levels, and an attack that
# stops the moment the class changes may not survive being **rounded** to them. The **change** is
# that of an image's most altered pixel, in those levels: the median over successes. A **pass** goes
# forwards and back through the network, and we give the mean for an image.

# %% tags=["remove-input"]
stored = attack_run(run, data, settings.images, method="masked", **options)
if (pair := stored.typical(run.model, data.test)) is None:
    say("No attack survived rounding in this run, so there is no example to show.")
else:
    show_figure(
        pictures.attack_example(pair, run.model(pair), data),
        "The same concepts and another class",
        "As in the paper's Figure 1: the success with the median change. No probability crosses "
        "the dotted threshold.",
        settings.profile,
    )

# %% [markdown]
# ## The paper's whole protocol
#
# The paper first searches a grid of $\alpha$ and $\gamma$ on 200 correctly classified *training*
# images, and then a line of $\beta$.

# %% tags=["remove-input"]
search = recorded("attack_search")
show_figure(
    attacks.search_figure(search.runs),
    "The search for Algorithm 1's settings",
    "One model for each set, with β = −0.3 on the grid. One image is half a point.",
    search.origin,
)
winners = []
for name, trials in search.runs.groupby("data", sort=False):
    best = "α = {alpha:g}, β = {beta:g} and γ = {gamma:g}".format(**best_settings(trials))
    distinct = trials.drop_duplicates(["alpha", "beta", "gamma"])["success"]
    winners.append(
        f"With {attacks.short(name)}, {(distinct == distinct.max()).sum()} of {len(distinct)} "
        f"settings share the best score. The nearest to the paper's is {best.replace('-', '−')}."
    )
say(findings.bullets(*winners))

# %% [markdown]
# With those winners we attack every correctly classified test image, for several trained models,
# since the rate varies from one to the next. On CUB we take the paper's best settings, and a sample
# of the test images. The attack is slow there, so the larger sample is at half the paper's
# resolution.

# %% tags=["remove-input"]
published = {  # the paper's Table 1
    ("10 classes, 5 concepts", "masked"): 35.5, ("10 classes, 5 concepts", "pgd"): 31.4,
    ("21 classes, 9 concepts", "masked"): 26.6, ("21 classes, 9 concepts", "pgd"): 22.5,
    ("CUB, 224 pixels", "masked"): 57.4, ("CUB, 224 pixels", "pgd"): 16.2,
}  # fmt: skip
shapes, birds = recorded("attack_table").runs, recorded("attack_cub")
full = attacks.with_birds(shapes, birds.runs).query("method != 'planned'")
source = origin("attack_table", "attack_cub")
show_table(
    attacks.success_table(full, published),
    f"The paper's Table 1. On ConceptShapes the 95% intervals are over "
    f"{shapes['seed'].nunique()} models a set. On CUB they are for "
    f"{attacks.bird_counts(birds.runs)}, each with one model, of {birds.data['classes']} classes "
    "where the paper has 200.",
    source,
)
on_birds = birds.runs.query("method == 'masked'").sum(numeric_only=True).astype(int)
say(
    f"Of the {on_birds['attacked']} attacks on CUB with Algorithm 1, {on_birds['success']} "
    f"succeed, and {on_birds['out_of_steps']} use up the paper's 300 steps. Their changes are a "
    f"small part of one level, and {on_birds['after_rounding']} of the successes survive being "
    "saved."
)
gains = []
for name, rows in full.groupby("data", sort=False):
    rates = rows.assign(rate=100 * rows["success"] / rows["attacked"])
    rates = rates.pivot_table("rate", "seed", "method")
    each = ", ".join(f"{gain:+.1f}".replace("-", "−") for gain in rates["masked"] - rates["pgd"])
    gains.append(f"{attacks.short(name)}: {each}.")
say("What the mask adds to PGD, in points, model by model:\n\n" + findings.bullets(*gains))
show_figure(attacks.outcomes(full), "How the attacks ended", "Pooled over the models.", source)
say(attacks.zero_gradients(full))

# %% [markdown]
# ## What to take away
#
# - With a soft bottleneck, the yes-or-no concepts are a summary of the model's reasons, and not
#   the reasons themselves.
# - Report an attack's size in pixel levels, and check that it survives being saved.
# - A failed attack proves nothing about an image. This one gives up at the first changed concept,
#   so its success rate is only a lower bound.
#
# The [next chapter](planned.ipynb) raises that bound, and finds an upper one.
