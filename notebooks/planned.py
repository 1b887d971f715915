# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A stronger attack, and an exact limit
#
# When Algorithm 1 fails, is the image safe, or is the attack weak? We close in from both sides:
# with an attack that plans before it moves, and with a proof that covers every attack at once.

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
from hcbm.attacks.certify import verdict
from hcbm.experiments.attacks import attack_run
from hcbm.report import attacks, findings, pictures
from hcbm.report.claims.attack import UNSEEN
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.studies.exposure import VICTIM, authors_gamma, exposure, with_limit
from hcbm.studies.tables import origin, recorded

by_profile = {
    "smoke": {"images": 8, "steps": 20, "size": 20},
    "quick": {"images": 64, "steps": 800, "size": 250},
    "paper": {"images": 512, "steps": 800, "size": 250},
}
settings = read_parameters(
    profile, by_profile, images=images, epsilon=epsilon, steps=steps, size=size, seed=seed,
    classes=classes, concepts=concepts, signal=signal, per_class=per_class, epochs=epochs,
)  # fmt: skip

# %% [markdown]
# ## Plan, then drive
#
# A CBM's class depends only on its concept values. Those that read the same as the image's own
# form a box:
#
# $$
# B = \prod_j B_j, \qquad
# B_j = \begin{cases} [\tfrac12, 1] & \text{if concept } j \text{ is predicted,} \\
# [0, \tfrac12] & \text{if not.} \end{cases}
# $$
#
# So the attack has three steps, and the first needs only the tiny head $f$.
#
# 1. **Plan.** For each rival class $r$, find a point $v \in B$ near the image's own concepts at
#    which $f_r(v) > f_y(v)$. Rank these plans by their distance and by the room they leave.
# 2. **Drive.** Move the pixels until the concept logits reach the best plan, and then across the
#    class boundary. Every image that is tried lies on the 8-bit grid. A concept may flip on the
#    way, since only the end counts.
# 3. **Step back.** If progress stalls, return to the original and take the next plan.
#
# A hybrid needs no plan. Its side channel is free to move, so the attack pushes on the class and
# only guards the concepts. It does the same for a CBM with more than 16 concepts, which are too
# many to steer one by one; there the plans only choose the class to aim for.
#
# We [developed the attack](../book/method.md#the-attack) on models with seed 0, so the other seeds
# are the fairer test of it.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
run = hcbm.fit(data, replace(VICTIM, epochs=settings.epochs), settings.size, settings.seed)

budget = {"epsilon": settings.epsilon, "steps": settings.steps}
masked = {"method": "masked", "gamma": authors_gamma(settings.classes), **budget}
table = pd.DataFrame(
    [
        exposure("cbm", run, data, settings.images, **masked),
        with_limit("cbm", run, data, settings.images, method="planned", **budget),
    ]
)

# %% tags=["remove-input"]
show_table(
    attacks.success_table(table),
    f"The [last chapter's](attack.ipynb) model, on {table['attacked'].iloc[0]} test images at "
    f"ε = {settings.epsilon:g}, with 95% intervals.",
    settings.profile,
)
shapes, birds = recorded("attack_table").runs, recorded("attack_cub").runs
full = attacks.with_birds(shapes, birds).query("method != 'pgd'")
show_table(
    attacks.success_table(full),
    f"The same for the paper's Table 1. Each ConceptShapes set has {shapes['seed'].nunique()} "
    "models, attacked on every correctly classified test image at ε = 0.4. "
    f"On CUB, {attacks.bird_counts(birds)}; there "
    "the planned attack gets 100 steps, and may change a pixel by one level only.",
    origin("attack_table", "attack_cub"),
)

# %% [markdown]
# ## The exact limit
#
# No attack of any size can succeed unless some point of the box changes the class:
#
# $$
# \max_{r \ne y} \; \max_{v \in B} \; f_r(v) - f_y(v) > 0.
# $$
#
# The head is a small ReLU network, and a ReLU $a = \max(0, u)$ whose input lies between $l < 0$
# and $m > 0$ is exactly described by a switch $d \in \{0, 1\}$ and four inequalities:
#
# $$
# a \ge 0, \qquad a \ge u, \qquad a \le u - l \, (1 - d), \qquad a \le m \, d.
# $$
#
# That is a mixed-integer linear program, which SciPy solves. An image is **safe** only if the
# solver rules out every rival, and **attackable** if it finds such a point. If it runs out of time,
# the answer is **unknown**.

# %% tags=["remove-input"]
show_source(verdict)

# %% [markdown]
# ## How large must the change be?
#
# At ε = 0.4, or 102 levels of 255, an attack may change an image a great deal. With `smallest=True`
# the planned attack goes on after each success, halving its range until it finds the least ε at
# which it still works.

# %%
found = {
    "masked": attack_run(run, data, settings.images, **masked),
    "planned": attack_run(run, data, settings.images, method="planned", smallest=True, **budget),
}

# %% tags=["remove-input"]
show_figure(
    attacks.success_by_change({method: a.table for method, a in found.items()}, table),
    "Images fooled by a change of at most ε",
    "One model, after rounding. The limit is the share of the images that are not proved safe.",
    settings.profile,
)

# %% tags=["remove-input"]
if (pair := found["planned"].typical(run.model, data.test)) is not None:
    show_figure(
        pictures.attack_example(pair, run.model(pair), data),
        "A planned attack, at its smallest ε",
        "The success with the median change.",
        settings.profile,
    )

# %% tags=["remove-input"]
sizes = recorded("attack_epsilon")
show_figure(
    attacks.success_by_epsilon(sizes.runs),
    "Success against ε",
    f"{sizes.runs['data'].iloc[0]}. A separate attack at each ε, scored after rounding, on "
    f"{sizes.runs['attacked'].iloc[0]} images a model. {findings.seeds_note(sizes.runs)}",
    sizes.origin,
)
won = sizes.runs.pivot_table("after_rounding", ["seed", "epsilon"], "method").dropna()
lead = won["planned"] - won["masked"]
say(
    f"Of the {len(lead)} pairs of a model and an ε, the planned attack fools more images than "
    f"Algorithm 1 in {(lead > 0).sum()}, as many in {(lead == 0).sum()}, and fewer in "
    f"{(lead < 0).sum()}. {attacks.within(sizes.runs, UNSEEN)}"
)

# %% [markdown]
# ## Which models are exposed?
#
# We attack CBMs from all three [regimes](regimes.ipynb), here all with Opsahl and Antun's small
# head on probabilities, and the hybrids. They have the last chapter's learning rate and dropout,
# except for *CBM, defaults*.
#
# Behind a **hard** bottleneck the box shrinks to a point, so such a CBM is safe by
# construction. Its gradient is also zero, which would stop these attacks even if it were not safe.
# The evidence for its safety is the proof, and not their failure.

# %% tags=["remove-input"]
models = recorded("attack_models")
runs = models.runs
show_figure(
    attacks.accuracy_and_success(runs),
    "Accuracy, and the attacks' success after rounding",
    f"{runs['data'].iloc[0]}, at size {runs['size'].iloc[0]} and ε = 0.4. A small dot is one "
    f"trained model, attacked on {runs['attacked'].iloc[0]} images.",
    models.origin,
)
show_table(
    attacks.exposure_table(runs),
    f"The same in percent, with 95% intervals over {runs['seed'].nunique()} seeds. A hybrid can "
    "have no proof, since its concepts do not bound its side channel.",
    models.origin,
)
say(attacks.zero_gradients(runs))
trained = runs[runs["method"] == "planned"]
pairs = ("cbm_hard", "cbm"), ("hard", "independent"), ("hard", "cbm_res")
say(
    "What safety costs in accuracy:\n\n"
    + findings.bullets(*(findings.comparison(trained, *p) for p in pairs))
)

# %% [markdown]
# That cost depends on how much the concepts tell. Where they fall short, a hard CBM is held to
# their ceiling and the others are not, as the [chapter on leakage](leakage.ipynb) shows.
#
# ## What to take away
#
# - An attack's failures measure the attack. Only the upper limit says what is safe.
# - A success rate means little without its ε. A large budget buys changes that anyone can see.
# - *Attackable* means that concept values exist which change the class. An image that gives them
#   may not, so a gap under the limit can belong to either side.
# - The proof covers only this kind of attack. An image can still fool a hard CBM by changing a
#   concept, but then the explanation changes too.
# - `hcbm attack` [does all this](../book/manual/attacks.md) for any stored run.
#
# That was the last experiment. The [verdicts](verdicts.ipynb) set them all against the papers.
