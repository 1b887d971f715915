# ---
# jupyter:
#   jupytext:
#     notebook_metadata_filter: kernelspec,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A stronger attack, and a certificate of safety
#
# When the last chapter's attack, Algorithm 1, fails on an image, is the image safe, or is the
# attack weak? We find two bounds on the share of images that can be fooled. A stronger attack,
# which first plans the concept values to aim for, gives a lower bound. A proof that no attack can
# fool an image, called a **certificate**, gives an upper bound.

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
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import hcbm
from hcbm.attacks.certify import verdict
from hcbm.book.parameters import read_parameters
from hcbm.report import attacks, findings, pictures, plots, style
from hcbm.report.page import bullets, save_tables, say, show_figure, show_source, show_table

by_profile = {
    "smoke": {"images": 8, "steps": 20, "size": 20},
    "quick": {"images": 64, "steps": 800, "size": 250},
    "paper": {"images": 512, "steps": 800, "size": 250},
}
settings = read_parameters(
    "planned", profile, by_profile, images=images, epsilon=epsilon, steps=steps, size=size,
    seed=seed, classes=classes, concepts=concepts, signal=signal, per_class=per_class,
    epochs=epochs, device=device, out=out,
)  # fmt: skip

# %% [markdown]
# ## Plan, then drive
#
# A CBM's class depends only on its concept values. The values that round to the same yes or no as
# the image's own form a box:
#
# $$
# B = \prod_j B_j, \qquad
# B_j = \begin{cases} [\tfrac12, 1] & \text{if concept } j \text{ is predicted,} \\
# [0, \tfrac12] & \text{if not.} \end{cases}
# $$
#
# So the attack has three steps, and the first needs only the tiny head $f$.
#
# 1. **Plan.** For each *rival* $r$, a class other than the true class $y$, find a point $v \in B$
#    near the image's own concepts at which $f_r(v) > f_y(v)$. Such a point is a *plan*. The best
#    plans are close to the image's concepts, keep clear of $\tfrac12$, and give the rival a clear
#    lead.
# 2. **Drive.** Change the pixels until the concept logits reach the best plan, and go on until the
#    class changes. Every image that is tried is rounded to 8 bits, as a saved file would be. A
#    concept may flip on the way, since only the final image counts.
# 3. **Step back.** If progress stalls, return to the original image and take the next plan.
#
# A hybrid needs no plan. Its side channel is free to move, so the attack changes the class
# directly, and only keeps the concepts from flipping. The attack does the same for a CBM with more
# than 16 concepts, which are too many to steer one by one; there the plans only choose the class to
# aim for.
#
# We [developed the attack](../book/method.md#the-attack) on models with seed 0, so models with
# other seeds are a fairer test of it.

# %% tags=["definitions"]
VICTIM = hcbm.Recipe.paper("cbm", lr=0.005, dropout=0.2)  # as in the last chapter

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
run = hcbm.fit(data, replace(VICTIM, epochs=settings.epochs), settings.size, settings.seed)

budget = {"epsilon": settings.epsilon, "steps": settings.steps}
gamma = 0.05 if settings.classes == 21 else 0.1
masked = hcbm.attack_run(run, data, settings.images, method="masked", gamma=gamma, **budget)
planned = hcbm.attack_run(run, data, settings.images, method="planned", **budget)
table = pd.concat([masked.summary(), planned.summary(certify=True)])

# %% tags=["remove-input"]
save_tables(attacks=table)
show_table(
    attacks.success_table(table),
    f"The [last chapter's](attack.ipynb) model, on {table['attacked'].iloc[0]} test images at "
    f"ε = {settings.epsilon:g}, with 95% intervals.",
)
shapes, birds = hcbm.recorded("attack_table"), hcbm.recorded("attack_cub")
show_table(
    attacks.success_table(attacks.with_birds(shapes.rows, birds.rows).query("method != 'pgd'")),
    f"The same for the paper's Table 1. Each ConceptShapes set has {shapes.rows['seed'].nunique()} "
    "models, attacked on every correctly classified test image at ε = 0.4. "
    f"On CUB, {attacks.bird_counts(birds.rows)}; there the planned attack gets 100 steps, and may "
    "change a pixel by one level only.",
    [shapes, birds],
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
# The head is a small ReLU network. A ReLU $a = \max(0, u)$ whose input lies between $l < 0$ and
# $m > 0$ is exactly described by a binary variable $d \in \{0, 1\}$ and four inequalities:
#
# $$
# a \ge 0, \qquad a \ge u, \qquad a \le u - l \, (1 - d), \qquad a \le m \, d.
# $$
#
# Finding the maximum is then a *mixed-integer linear program*: a linear problem in which some
# variables must be whole numbers. SciPy solves it. An image is **safe** only if the solver rules
# out every rival, and **attackable** if it finds a point of the box that changes the class. If the
# solver runs out of time, the answer is **unknown**.

# %% tags=["remove-input"]
show_source(verdict)

# %%
hcbm.certify(run.model, data.test.images(slice(4)))

# %% [markdown]
# ## How large must the change be?
#
# At ε = 0.4, or 102 levels of 255, an attack may change an image a great deal. With `smallest=True`
# the planned attack goes on after each success, and uses bisection to look for a smaller ε at which
# it still succeeds.

# %%
least = hcbm.attack_run(run, data, settings.images, method="planned", smallest=True, **budget)


# %% tags=["remove-input"]
def epsilon_axes(runs):
    """Axes of success against ε, with the share of the images that are not proved safe."""
    figure, ax = style.canvas(7.6, 3.5)
    limit = 100 * (1 - runs["safe"] / runs["attacked"]).mean() if "safe" in runs else 100
    ax.axhline(limit, color=style.MUTED, ls=":", lw=2, label="Exact upper limit")
    largest = max(2, round(255 * runs["epsilon"].max()))
    ax.set_xscale("log", base=2)
    ax.set_xticks([2**n for n in range(8) if 1.3 * 2**n < largest] + [largest])
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlim=(0.9, 1.1 * largest), ylabel="Success (%)", ylim=(-3, 103))
    ax.set(xlabel="ε, the largest change to a pixel (of 255)")
    return figure, ax


figure, ax = epsilon_axes(table)
levels = np.arange(1, max(2, round(255 * settings.epsilon)) + 1)
for method, rows in (("masked", masked.table), ("planned", least.table)):
    change = (255 * rows.loc[rows["fools_as_png"], "change"]).round().to_numpy()
    label, colour, _ = attacks.METHODS[method]
    shares = 100 * (change <= levels[:, None]).sum(axis=1) / len(rows)
    ax.step(levels, shares, where="post", color=colour, label=label)
show_figure(
    style.with_legend(figure),
    "Images fooled by a change of at most ε",
    "One model, after rounding. The limit is the share of the images that are not proved safe.",
)

# %% tags=["remove-input"]
if figure := pictures.attack_example(least):
    title = "A planned attack, at its smallest ε"
    show_figure(figure, title, "Of the successes, the one with the median change.")

# %% [markdown]
# The recorded runs make a separate attack at each ε, on three models.


# %% tags=["definitions"]
def attack_one(data, recipe, seed, method, epsilon=0.4):
    run = hcbm.fit(data, recipe, 250, seed)
    attack = hcbm.attack_run(run, data, 128, method=method, epsilon=epsilon)
    return attack.summary(certify=method == "planned")


@hcbm.experiment("attack_epsilon")
def at_each_epsilon(plan):
    images, methods = hcbm.concept_shapes(10, 5), ["masked", "planned"]
    for seed, level, method in product(range(3), [2, 4, 8, 16, 32, 64, 102], methods):
        labels = {"seed": seed, "method": method, "epsilon": round(level / 255, 6)}
        plan.add(attack_one, images, VICTIM, seed, method, level / 255, **labels)


# %% tags=["remove-input"]
def epsilon_curves(runs, column):
    """For each attack, its mean over the models at each level, with an interval."""
    figure, ax = epsilon_axes(runs)
    for method, own in runs.groupby("method", sort=False):
        label, colour, marker = attacks.METHODS[method]
        levels, groups = zip(*own.groupby("level"), strict=True)
        mean, low, high = 100 * np.array([attacks.rate(rows, column) for rows in groups]).T
        ax.plot(levels, mean, color=colour, marker=marker, label=label)
        ax.fill_between(levels, low, high, color=colour, alpha=0.12, lw=0)
        if method == "masked":
            raw = [100 * attacks.rate(rows).mean for rows in groups]
            ax.plot(levels, raw, "--", color=colour, label=f"{label}, before rounding")
    return figure


sizes = hcbm.recorded("attack_epsilon")
runs = sizes.rows.assign(level=(255 * sizes.rows["epsilon"]).round())
at_8 = runs.query("level == 8").groupby("method")
small = {method: 100 * attacks.rate(rows, "after_rounding").mean for method, rows in at_8}
show_figure(
    style.with_legend(epsilon_curves(runs, "after_rounding")),
    "The planned attack against Algorithm 1",
    f"{runs['data'].iloc[0]}. A separate attack at each ε, scored after rounding, on "
    f"{runs['attacked'].iloc[0]} images a model. {findings.seeds_note(runs)}",
    sizes,
)
won = runs.pivot_table("after_rounding", ["seed", "epsilon"], "method").dropna()
lead = won["planned"] - won["masked"]
say(
    f"Of the {len(lead)} pairs of a model and an ε, the planned attack fools more images than "
    f"Algorithm 1 in {(lead > 0).sum()}, as many in {(lead == 0).sum()}, and fewer in "
    f"{(lead < 0).sum()}. Within 8 levels, it fools "
    f"{small['planned']:.0f}% of the images, and Algorithm 1 fools {small['masked']:.0f}%."
)

# %% [markdown]
# ## A robust model, or a weak attack?
#
# The exact limit allows a change of any size, so it cannot explain a failure at a small ε. For that
# we set an easier task: change the class within the same ε, whether or not the concepts change.
# Every concept attack that succeeds also solves this task, so the success rate on the easier task
# is a **ceiling** for concept attacks. (It is unrelated to the Bayes ceiling.)
#
# We estimate that ceiling with APGD {cite:p}`croce2020`, a version of PGD that is a standard test
# of robustness. It raises a loss by following the sign of the gradient, with momentum. Its step
# size, or *stride*, begins at 2ε, and halves whenever progress is poor. The estimate is
# **empirical, not a proof**: a better attack could raise it.


# %% tags=["definitions"]
def checkpoints(steps):
    """The steps at which APGD may halve its stride. They come closer and closer together."""
    percents = np.cumsum([22, 19, 16, 13, 10, 7, 6, 6])
    return set(np.ceil(percents * steps / 100).astype(int))


def apgd(model, images, labels, level, loss, steps):
    """Raise ``loss(output, rows)`` until the class changes, within ``level`` of 255."""
    x = last = best = (255 * images).round()
    low, high = (x - level).clamp(min=0), (x + level).clamp(max=255)
    rows, found, checked = torch.arange(len(x)), images.clone(), 0
    stride = x.new_full((len(x), 1, 1, 1), 2.0 * level)
    top = old_top = previous = torch.full_like(stride, -torch.inf)
    best_slope, rises, halved = torch.zeros_like(x), torch.zeros_like(stride), stride < 0
    for step in range(steps + 1):
        image = (x.round() / 255).requires_grad_()  # the model only ever sees the 8-bit grid
        output = model(image)
        value = loss(output, rows).view_as(stride)
        slope, value = torch.autograd.grad(value.sum(), image)[0].sign(), value.detach()
        flipped = output.target.argmax(dim=1) != labels[rows]
        found[rows[flipped]] = image.detach()[flipped]

        best, best_slope = x.where(value > top, best), slope.where(value > top, best_slope)
        rises, previous, top = rises + (value > previous), value, top.maximum(value)
        if step in checkpoints(steps):  # where progress is poor, go back to the best point
            halved = (rises < 0.75 * (step - checked)) | (~halved & (top == old_top))
            x, slope = best.where(halved, x), best_slope.where(halved, slope)
            stride, rises, old_top, checked = stride / (1 + halved), 0 * rises, top, step
        ahead = (x + stride * slope).clamp(low, high)
        if step:
            ahead = (x + 0.75 * (ahead - x) + 0.25 * (x - last)).clamp(low, high)
        x, last = ahead, x

        if flipped.all():
            break
        if flipped.any():  # go on with the others only
            rows, x, last, low, high, best, best_slope = (
                each[~flipped] for each in (rows, x, last, low, high, best, best_slope)
            )
            stride, top, old_top, previous, rises, halved = (
                each[~flipped] for each in (stride, top, old_top, previous, rises, halved)
            )
    return found


# %% [markdown]
# APGD needs more than one loss here. This model's concept logits are large, where the sigmoid is
# nearly flat. So almost all of the class's gradient comes through the most doubtful concept, the
# one whose logit is nearest zero. Each image therefore gets runs of 100 steps with these losses,
# until one succeeds:
#
# 1. the cross-entropy, first with the concept logits divided by 5, so that the sigmoid is less
#    flat, and then with them unchanged;
# 2. a loss that flips a concept, for each of the image's two most doubtful concepts;
# 3. a rival class's lead over the true class, for each rival in turn.
#
# Whichever loss is used, success is judged on the unaltered model.


# %% tags=["definitions"]
def flip_classes(model, images, labels, level, steps=100):
    """Which images APGD gets misclassified. Each loss is tried on those that are still left."""
    with torch.no_grad():
        start = model(images)
    rivals = start.target.scatter(1, labels[:, None], -torch.inf).argsort(1, descending=True)
    doubtful = start.concepts.abs().argsort(dim=1)[:, :2]

    def cross_entropy(temperature, left, output, rows):
        scores = model.decide((output.concepts / temperature).sigmoid(), None)
        return F.cross_entropy(scores, labels[left[rows]], reduction="none")

    def against_concept(rank, left, output, rows):
        wrong = -start.concepts[left[rows]].sign() * output.concepts
        return wrong.gather(1, doubtful[left[rows], rank, None])

    def for_rival(rank, left, output, rows):
        lead = output.target - output.target.gather(1, labels[left[rows], None])
        return lead.gather(1, rivals[left[rows], rank, None])

    losses = [(cross_entropy, 5), (cross_entropy, 1)]
    losses += [(against_concept, rank) for rank in range(doubtful.shape[1])]
    losses += [(for_rival, rank) for rank in range(rivals.shape[1] - 1)]
    flipped = torch.zeros_like(labels, dtype=torch.bool)
    for loss, choice in losses:
        if len(left := (~flipped).nonzero()[:, 0]):
            aim = partial(loss, choice, left)
            found = apgd(model, images[left], labels[left], level, aim, steps)
            flipped[left] = model(found).target.argmax(dim=1) != labels[left]
    return flipped


# %% [markdown]
# We also try to raise the lower bound, by giving the planned attack `restarts`. A restart is a long
# run that aims at the best plan from a random starting point, and does not give up when progress
# stalls. Of the changes that we [tried on validation images](../book/method.md#the-attack), this
# one helped most.
#
# A failure costs far more steps than a success. So each attack tries the values of ε from the
# largest down, and drops an image at its first failure. APGD and the planned attack, with and
# without restarts, all run on the same images and models. These models have the same recipe and
# seeds as those in the last figure, but were trained on another processor, so the success rates
# differ.


# %% tags=["definitions"]
def keep_concepts(model, images, labels, level, restarts=0):
    return hcbm.attack(model, images, labels, "planned", level / 255, restarts=restarts).success


LADDER = [102, 64, 32, 16, 8, 4, 2]
ATTACKERS = {
    "apgd": flip_classes,
    "planned": keep_concepts,
    "restarts": partial(keep_concepts, restarts=2),
}


def down_the_ladder(model, images, labels, attackers):
    """Each attack's successes at each level, and how many of them APGD missed."""
    fooled, lines = {name: torch.arange(len(images)) for name in attackers}, []
    for level, (name, attacker) in product(LADDER, attackers.items()):
        if len(fooled[name]):
            batches = fooled[name].split(32)
            won = [rows[attacker(model, images[rows], labels[rows], level)] for rows in batches]
            fooled[name] = torch.cat(won)
        missed = int((~torch.isin(fooled[name], fooled["apgd"])).sum())
        counts = {"success": len(fooled[name]), "missed_by_apgd": missed}
        lines.append({"method": name, "epsilon": level / 255} | counts)
    return pd.DataFrame(lines)


def against_the_ceiling(data, seed):
    run = hcbm.fit(data, VICTIM, 250, seed)
    first = hcbm.attack_run(run, data, 128, method="planned")  # for its images and their proofs
    rows = torch.tensor(first.table["row"].tolist())
    found = down_the_ladder(run.model, data.test.images(rows), data.test.targets[rows], ATTACKERS)
    about = ["data", "model", "size", "accuracy", "key", "attacked", "safe", "unknown"]
    return first.summary(certify=True)[about].merge(found, how="cross")


@hcbm.experiment("attack_ceiling")
def under_the_ceiling(plan):
    images = hcbm.concept_shapes(10, 5)
    for seed in range(3):
        plan.add(against_the_ceiling, images, seed, seed=seed)


# %% tags=["remove-input"]
ceiling = hcbm.recorded("attack_ceiling")
runs = ceiling.rows.assign(level=(255 * ceiling.rows["epsilon"]).round())
show_figure(
    style.with_legend(epsilon_curves(runs, "success")),
    "Success against ε",
    f"{runs['data'].iloc[0]}, on {runs['attacked'].iloc[0]} test images a model. "
    f"{findings.seeds_note(runs)} APGD may change concepts, and the others may not.",
    ceiling,
)

# %% tags=["remove-input"]
counts = runs.pivot_table("success", "level", "method", aggfunc="sum")
total = runs.groupby("seed")["attacked"].first().sum()
at_8, gap = counts.loc[8], counts["apgd"] - counts["restarts"]
gain, unflipped = counts["restarts"] - counts["planned"], total - at_8["apgd"]
cause = "model's robustness" if unflipped > gap[8] else "need to keep the concepts, or the attack"
by_seed = runs[runs["level"] == gain.idxmax()].pivot_table("success", "seed", "method")
tuned_on = by_seed.loc[0, "restarts"] - by_seed.loc[0, "planned"]
missed = runs.groupby(["method", "level"])["missed_by_apgd"].sum().max()
bullets(
    f"**At 8 levels, failure is mostly down to the {cause}.** The planned attack fools "
    f"{at_8['planned']} of the {total} images ({at_8['planned'] / total:.0%}), and "
    f"{at_8['restarts']} with restarts. Free to change any concept, APGD flips {at_8['apgd']} "
    f"({at_8['apgd'] / total:.0%}).",
    f"**Restarts** add most at {gain.idxmax():g} levels, where they win {gain.max()} more images "
    f"({100 * gain.max() / total:.0f} points). Of those, {tuned_on:g} are on the model with seed "
    "0, which we used to develop the restarts."
    if gain.max() > 0
    else "**Restarts** win no more images at any ε.",
    f"**The gap under the ceiling** is widest at {gap.idxmax():g} levels: "
    f"{100 * gap.max() / total:.0f} points, with restarts. Keeping the concepts may be impossible "
    "for those images, or our attack may be too weak; these runs cannot tell which.",
    "**A check on the ceiling:** "
    + (
        f"the concept attacks fool images that APGD does not, at most {missed} at any one ε. "
        "So the true ceiling is higher."
        if missed
        else "APGD flips every image that a concept attack fools, at every ε."
    ),
)

# %% [markdown]
# ## Which models are exposed?
#
# We attack CBMs from all three [regimes](regimes.ipynb), and the hybrids. Here every CBM has Opsahl
# and Antun's small head, which takes probabilities. The models have the last chapter's learning
# rate and dropout, except for *CBM, defaults*.
#
# With a **hard** bottleneck the head sees the same input everywhere in the box, so such a CBM is
# safe by construction. Its gradient is also zero, which would stop these attacks even if it were
# not safe. So the evidence for its safety is the proof, and not the attacks' failure.

# %% tags=["definitions"]
VICTIMS = {
    "cbm": VICTIM,
    "cbm_hard": replace(VICTIM, bottleneck="hard"),
    "sequential": replace(VICTIM, regime="sequential"),
    "independent": replace(VICTIM, regime="independent"),
    "hard": replace(VICTIM, regime="independent", bottleneck="hard"),
    "cbm_res": replace(VICTIM, model="cbm_res"),
    "cbm_skip": replace(VICTIM, model="cbm_skip"),
    "scm": replace(VICTIM, model="scm"),
    "cbm_untuned": hcbm.Recipe.paper("cbm"),
}


@hcbm.experiment("attack_models")
def on_each_model(plan):
    images = hcbm.concept_shapes(10, 5)
    for seed, name, method in product(range(3), VICTIMS, ["masked", "planned"]):
        labels = {"model": name, "seed": seed, "method": method}
        plan.add(attack_one, images, VICTIMS[name], seed, method, **labels)


# %% tags=["remove-input"]
def exposure_table(table):
    """For each model: the attacks' success, beside what is proved and what is not known."""
    lines = []
    for model, runs in table.groupby("model", sort=False):
        line = {"Model": style.label(model), "Accuracy": f"{100 * runs['accuracy'].mean():.1f}"}
        for method, rows in runs.groupby("method", sort=False):
            line[attacks.METHODS[method].label] = attacks.with_interval(rows, "after_rounding")
        solved = runs.reindex(columns=["safe", "unknown", "attacked"]).dropna()
        for title, column in (("Proved safe", "safe"), ("Unknown", "unknown")):
            line[title] = f"{100 * attacks.rate(solved, column).mean:.1f}" if len(solved) else "–"
        lines.append(line)
    return pd.DataFrame(lines)


models = hcbm.recorded("attack_models")
runs = models.rows.assign(share=models.rows["after_rounding"] / models.rows["attacked"])
shares = runs.pivot_table("share", ["model", "seed", "accuracy"], "method", sort=False)
panels = {method: f"{attacks.METHODS[method].label}: success (%)" for method in shares}
show_figure(
    plots.scores_by_run(shares.reset_index(), {"accuracy": plots.ACCURACY_LABEL} | panels),
    "Accuracy, and the attacks' success after rounding",
    f"{runs['data'].iloc[0]}, at size {runs['size'].iloc[0]} and ε = 0.4. A small dot is one "
    f"trained model, attacked on {runs['attacked'].iloc[0]} images.",
    models,
)
show_table(
    exposure_table(runs),
    f"The same in percent, with 95% intervals over {runs['seed'].nunique()} seeds. These hybrids "
    "cannot be proved safe, since their concepts do not limit their side channels.",
    models,
)
say(attacks.zero_gradients(runs))
say("What safety costs in accuracy:")
pairs = ("cbm_hard", "cbm"), ("hard", "independent"), ("hard", "cbm_res")
bullets(*(findings.comparison(runs.query("method == 'planned'"), *pair) for pair in pairs))

# %% [markdown]
# That cost depends on how much the concepts tell. Where they say little about the class, a hard CBM
# is limited by their Bayes ceiling and the other models are not, as the
# [chapter on leakage](leakage.ipynb) shows.
#
# ## What to take away
#
# - An attack may fail just because it is weak. Only the proof shows that an image is safe.
# - A success rate means little without its ε. A large ε allows a large change to the image.
# - Before you call an attack weak, see how often an attack that may change the concepts succeeds at
#   the same ε.
# - *Attackable* means that concept values exist which change the class. There may be no image that
#   produces those values. So when an attack fails on an attackable image, either the attack is too
#   weak or no attack could succeed.
# - The proof covers only attacks that keep the concepts. An image can still fool a hard CBM by
#   changing a concept, but then the explanation changes too.
# - `hcbm attack` [does all this](../book/manual/attacks.md) for any stored run.
#
# The [next chapter](binds.ipynb) gives a hybrid a proof too.
