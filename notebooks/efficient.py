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
# network is small, and must learn each shape separately at each position in the image. Can a better
# recipe do with 50 images a class what the paper's best network does with 250? And if so, do the
# concepts still help?
#
# A model may train only on its subset's images and labels: no pretrained weights, no masks, and
# nothing more from the generator.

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
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
from functools import cache
from itertools import product

import pandas as pd
import torch

import hcbm
from hcbm.book.parameters import read_parameters
from hcbm.models.deep import Block
from hcbm.report import findings, plots, style
from hcbm.report.page import bullets, save_tables, say, show_figure, show_source, show_table

usual_epochs = hcbm.Recipe.efficient("cbm_res").epochs
by_profile = {
    "smoke": {"models": ["cbm_res"], "seeds": 1},
    "quick": {"models": ["cbm_res"], "seeds": 1, "epochs": usual_epochs},
    "paper": {"models": ["standard", "cbm_res"], "epochs": usual_epochs},
}
settings = read_parameters(
    "efficient", profile, by_profile, size=size, seeds=seeds, models=models, classes=classes,
    concepts=concepts, signal=signal, per_class=per_class, epochs=epochs, device=device, out=out,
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
# | Each filter's mean and maximum, not its whole map | A shape is recognised at any position |
# | Each filter used at four quarter turns | What is learned at one turn holds at all four |
# | Random flips, quarter turns and small shifts | Mirror images, and moves of up to 4 pixels |
# | A learning rate that falls along a cosine | It stays high for longer, and ends at zero |
#
# The turned filters are a group convolution {cite:p}`cohen2016`. If $R$ is a quarter turn, turning
# the image only turns each feature map, and moves it to the next turned copy of the filter $w$.
# With $\star$ for convolution:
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
# *bottom* concepts, but its two halves never share a colour, so the network can still tell the
# halves apart after a turn. A data set says which flips and turns keep its labels, with
# `symmetry=`, and `Recipe.efficient` uses only those.
#
# We chose the recipe from 45 trial runs on the three 9-concept sets, by their accuracy on
# validation images. The trials used the training subsets of seeds 0 and 1, and more validation
# images than a subset holds. One version, with BatchNorm, was also scored on the test sets, and its
# unsteady results there led us to make more trials. The two data sets at the end of this chapter
# played no part in the choice.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
recipes = [hcbm.Recipe.efficient(model, epochs=settings.epochs) for model in settings.models]
table = hcbm.sweep(data, recipes, settings.size, settings.seeds)

# %% tags=["remove-input"]
save_tables(runs=table)
caption = f"Test accuracy in percent, on {data.name}. {findings.seeds_note(table)}"
show_table(findings.accuracy_table(table), caption)

# %% [markdown]
# ## Against the paper's networks

# %% tags=["definitions"]
PAIR, SEEDS = ["standard", "cbm_res"], range(5)
shapes = cache(hcbm.concept_shapes)
EFFICIENT = {
    "network": "equivariant", "flips": True, "shift": 4,
    "schedule": "cosine", "lr": 0.0015, "dropout": 0.1, "epochs": 60,
}  # fmt: skip


def efficient(model, **changes):
    """The recipe as recorded: the paper's in all else, so that the comparison is fair."""
    return hcbm.Recipe.paper(model, **EFFICIENT | changes)


@hcbm.experiment("efficient")
def on_three_sets(plan):
    for seed, p in product(SEEDS, [10, 15, 21]):
        models = ["standard", "cbm", "cbm_res", "cbm_skip", "scm"] if p == 21 else PAIR
        recipes = [efficient(model) for model in models]
        plan.sweep(shapes(p), recipes, 50, seed, classes=p, concepts=9, signal=0.98)
    for seed in range(5, 10):  # five did not settle this set; the number was fixed before they ran
        recipes = [efficient(model) for model in PAIR]
        plan.sweep(shapes(10), recipes, 50, seed, classes=10, concepts=9, signal=0.98)


# %% tags=["remove-input"]
ours = hcbm.recorded("efficient")
sets = style.panels(ours.rows, "classes", "{} classes")
networks, sources = findings.retuned(findings.CANDIDATES)
networks = networks.query("model != 'oracle'")
figure, axes = style.canvas(7.6, 3.7, 1, len(sets))
for ax, (p, runs) in zip(axes, ours.rows.groupby("classes"), strict=True):
    tuned = networks[(networks["classes"] == p) & (networks["model"] != "cbm")]
    hcbm.plot(tuned, "accuracy", ax, interval="seeds").set(title=f"{p} classes")
    means = hcbm.summarise(runs, by="model", interval="seeds").set_index("model")
    means = 100 * means.loc[PAIR, "mean":"high"]
    for x, (model, (mean, low, high)) in zip((42, 58), means.iterrows(), strict=True):
        label, colour, _ = style.look(model)
        ax.errorbar(x, mean, (high - low) / 2, color=colour, elinewidth=0.8)
        ax.plot(x, mean, "*", color=colour, ms=11, label=f"{label}, efficient")
        ax.axhline(mean, color=colour, ls=":", lw=0.8)
    ax.set_ylim(ax.dataLim.ymin - 0.5, min(ax.dataLim.ymax + 1, 100.5))
show_figure(
    style.with_legend(figure),
    "The efficient recipe against the paper's tuned networks",
    "The paper's networks have [their best settings](sweep.ipynb#is-the-baseline-at-its-best). The "
    "stars are at size 50, and a dotted line carries each across. Each panel has its own scale. "
    + findings.seeds_note(pd.concat([ours.rows, networks.query("size > 50")])),
    [ours, *sources],
)
say("Paired by seed, over the seeds that both have:")
sentences = []
for p, few in ours.rows.query("model == 'cbm_res'").groupby("classes"):
    many = findings.select(networks, classes=p, size=250)
    best = many.groupby("model")["val_accuracy"].mean().idxmax()
    a = f"With {p} classes, the efficient CBM-Res ({few['accuracy'].mean():.1%})"
    b = f"{style.name(best)} at size 250, the best of the paper's on validation images"
    sentences.append(findings.contrast(few, findings.select(many, model=best), a, b))
bullets(*sentences)

# %% [markdown]
# ## The training, or the network?
#
# Our recipe differs from the paper's in its network and in its training. (The paper says that it
# crops images at random. Its authors' code does not on this data, and
# [we follow the code](../book/method.md).) Which difference matters more? Here the paper's CBM-Res
# gets our training, at both sizes: the flips, the shifts and the schedule, with our 60 epochs,
# learning rate and dropout.


# %% tags=["definitions"]
@hcbm.experiment("efficient_training")
def on_the_papers_network(plan):
    recipe = efficient("cbm_res", network="paper")
    for seed, p in product(SEEDS, [10, 15, 21]):
        plan.sweep(shapes(p), recipe, [50, 250], seed, classes=p, concepts=9, signal=0.98)


# %% tags=["remove-input"]
trained = hcbm.recorded("efficient_training")
steps = {
    ("The paper's", "The paper's", 50): networks,
    ("The paper's", "Ours", 50): trained.rows,
    ("Ours", "Ours", 50): ours.rows,
    ("The paper's", "The paper's", 250): networks,
    ("The paper's", "Ours", 250): trained.rows,
}
cases = [
    findings.select(rows, model="cbm_res", size=size, seed=list(SEEDS))
    for (*_, size), rows in steps.items()
]
cells = pd.DataFrame(list(steps), columns=["Network", "Training", "Size"])
for p in (10, 15, 21):
    cells[f"{p} classes"] = [
        findings.estimate(rows.loc[rows["classes"] == p, "accuracy"]) for rows in cases
    ]
caption = f"CBM-Res's test accuracy in percent. {findings.seeds_note(trained.rows)}"
show_table(cells, caption, [*sources, trained, ours])
plain, augmented, whole, plain_250, augmented_250 = map(findings.by_seed, cases)
gaps = augmented - plain, whole - augmented, augmented_250 - plain_250, whole - augmented_250
say(
    "As a mean of the three sets, at size 50 our training adds {} points, and our network then "
    "adds {}. At size 250 our training adds {}. The whole recipe at size 50, minus the paper's "
    "network with our training at 250, comes to {} points.".format(
        *(findings.estimate(gap, scale=1) for gap in gaps)
    )
)

# %% [markdown]
# ## What do the concepts add?
#
# The standard model gets the same recipe. What still sets it apart is that it has no concept
# labels, and, as in the paper, a different head.

# %% tags=["remove-input"]
show_figure(
    plots.accuracy_by_run(sets["21 classes"]),
    "Five models with the efficient recipe, on 21 classes",
    f"Size 50. {findings.DOTS}",
    ours,
)
names = {title: (f"With {title}, CBM-Res", "the standard model") for title in sets}
bullets(*(findings.comparison(sets[title], "cbm_res", "standard", names[title]) for title in sets))

# %% [markdown]
# ## Which ingredients matter?
#
# We remove ingredients from CBM-Res, and tune nothing again. The first three changes go step by
# step back to the paper's network, but keep our training. (The third therefore repeats a row of the
# table above. It ran on another processor, which draws slightly different images.) Each of the
# others removes one thing from the whole recipe.

# %% tags=["definitions"]
ABLATIONS = {
    "No turned filters": {"network": "pooled"},
    "Nor pooled features": {"network": "deep"},
    "Nor the four wide blocks": {"network": "paper"},
    "No flips": {"flips": False},
    "No shifts": {"shift": 0},
    "Steps, not a cosine": {"schedule": "step"},
}


@hcbm.experiment("efficient_ablation")
def one_change_each(plan):
    for seed, change in product(SEEDS, ABLATIONS):
        recipe = efficient("cbm_res", **ABLATIONS[change])
        plan.sweep(shapes(21), recipe, 50, seed, change=change, classes=21, concepts=9, signal=0.98)


# %% tags=["remove-input"]
ablated = hcbm.recorded("efficient_ablation")
whole = findings.by_seed(ours.rows, scale=1, classes=21, model="cbm_res")
rows, clear = [["The whole recipe", findings.estimate(whole), ""]], []
for change in ABLATIONS:
    scores = findings.by_seed(ablated.rows, scale=1, change=change)
    rows.append([change, findings.estimate(scores), findings.estimate(scores - whole)])
    clear += [f"“{change}”"] * (findings.t_interval((scores - whole).dropna()).high < 0)
show_table(
    pd.DataFrame(rows, columns=["Recipe", "Test accuracy (%)", "Change (points)"]),
    f"21 classes, at size 50. The change is paired by seed. {findings.seeds_note(ablated.rows)}",
    [ablated, ours],
)
say(f"The rows that lose more than seed noise: {', '.join(clear) or 'none'}.")

# %% [markdown]
# Two ingredients do the same job. The random quarter turns and the turned filters both teach the
# network that turning an image changes nothing, so taking away only one of them may cost nothing.
# We have not changed the recipe to suit this table, since that would be choosing on test images.
#
# ## On other images
#
# A recipe might depend on some detail of the way we draw the shapes, so we try it on a sample from
# the authors' own generator, with 10 classes. That sample is too small for size 250, so at that
# size the paper's network is trained on our images. Every model is scored on the authors' 500
# validation and test images.
#
# Then we try real images: the blood cells of a [later chapter](wbcatt.ipynb), scaled to 64 pixels.
# There the paper's network has its default settings.


# %% tags=["definitions"]
@torch.no_grad()
def score_on_theirs(theirs, recipe, size, seed):
    run = hcbm.fit(theirs if size == 50 else shapes(10), recipe, size, seed)
    splits = theirs.val, theirs.test  # nothing is chosen on either
    right = torch.cat([run.model(s.images()).target.argmax(1) == s.targets for s in splits])
    accuracy = right.double().mean().item()
    return pd.DataFrame([{"accuracy": accuracy, "status": run.status, "key": run.key}])


@hcbm.experiment("efficient_authors", generated=True, overlap="keep")
def on_authors_images(plan, data):
    tuned = plan.recorded("search").winners(map(hcbm.Recipe.paper, PAIR), classes=10)
    cases = [("efficient", 50), ("paper", 50), ("paper", 250)]
    more = product(range(5, 20), ["cbm_res"], cases[::2])  # for the pair that a verdict compares
    for seed, model, (training, size) in [*product(SEEDS, PAIR, cases), *more]:
        recipe = tuned[model] if training == "paper" else efficient(model)
        labels = {"training": training, "model": model, "size": size, "seed": seed}
        plan.add(score_on_theirs, data, recipe, size, seed, **labels, recipe=str(recipe))


@hcbm.experiment("efficient_wbcatt", overlap="keep", symmetry="all")
def on_cells(plan, data):
    for seed in SEEDS:
        plan.sweep(data, map(efficient, PAIR), 50, seed, training="efficient")
        plan.sweep(data, map(hcbm.Recipe.paper, PAIR), [50, 250], seed, training="paper")


# %% tags=["remove-input"]
tables = {"The authors' images": "efficient_authors", "Blood cells": "efficient_wbcatt"}
others = {title: hcbm.recorded(name) for title, name in tables.items()}
runs = pd.concat(results.rows.assign(images=title) for title, results in others.items())
trainings = {"paper": "the paper's network", "efficient": "efficient"}
runs["Model"] = runs["model"].map(style.label) + ", " + runs["training"].map(trainings)
cells = runs.groupby(["training", "size", "model", "Model", "images"])["accuracy"]
cells = cells.agg(findings.estimate).unstack().reset_index().rename(columns={"size": "Size"})
caption = f"Accuracy in percent. {findings.seeds_note(runs)}"
show_table(cells[["Model", "Size", *others]], caption, list(others.values()))
bullets(
    *(
        findings.contrast(
            hybrid.query("training == 'efficient'"),
            hybrid.query("size == 250"),
            f"{title}: the efficient CBM-Res at size 50",
            "the paper's at 250",
        )
        for title, hybrid in runs.query("model == 'cbm_res'").groupby("images", sort=False)
    )
)

# %% [markdown]
# ## What to take away
#
# - Before you pay for more images or more labels, try a network that suits your data better.
# - Give the baseline every trick that you give the new model, or you will credit the model with a
#   gain that came from its training.
# - `hcbm.Recipe.efficient(model)` is this recipe, and `hcbm sweep --efficient` tries it on
#   [your images](../book/manual/backbones.md#with-few-images).
#
# The [next chapter](cub.ipynb) turns to photographs of birds, and a pretrained network.
