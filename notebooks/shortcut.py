# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Do concepts protect against a shortcut?
#
# A **shortcut** is a cue that gives away the class in the training images and fails elsewhere, such
# as one hospital's stamp on its X-rays. A model that must first name the concepts might be less
# tempted by it. We give each class a background colour, and then take that help away.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
size = None  # training and validation images a class
per_class = None
epochs = None
seed = 0
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
import pandas as pd

import hcbm
from hcbm.book.parameters import read_parameters

by_profile = {
    "quick": {"size": 100, "per_class": 250, "epochs": 15},
    "paper": {"size": 100, "per_class": 250, "epochs": 40},
}
settings = read_parameters(
    "shortcut", profile, by_profile, size=size, per_class=per_class, epochs=epochs, seed=seed,
    device=device, out=out,
)  # fmt: skip

# %% [markdown]
# ## Train once, and test three times


# %% tags=["definitions"]
def shapes_with(chance, label_noise=0, seed=0, per_class=250):
    """Three sets that differ only in the backgrounds of their test images."""
    at_test = {"kept": chance, "removed": 0.1, "reversed": 0}
    same = {"per_class": per_class, "seed": seed, "label_noise": label_noise}
    return {
        test: hcbm.concept_shapes(10, 5, shortcut=(chance, chance, last), **same)
        for test, last in at_test.items()
    }


def scores_on(sets, recipes, size, seed):
    """Train each recipe on the first set, and score it on them all."""
    rows = []
    for model, recipe in recipes.items():
        run = hcbm.fit(sets["kept"], recipe, size, seed)
        for test, data in sets.items():
            found = hcbm.evaluate(run, data)
            row = {"model": model, "test": test, "accuracy": found.scores.loc["accuracy", "value"]}
            row["concept_accuracy"] = found.concepts["accuracy"].mean()
            rows.append(row | {"recipe": str(recipe), "data": data.name, "key": run.key})
    return pd.DataFrame(rows)


def recipes_with(epochs=40, **rates):
    usual = {"epochs": epochs, "schedule": "cosine", **rates}
    wide = {"head_width": 50, **usual}
    return {
        "standard": hcbm.Recipe("standard", **usual),
        "joint": hcbm.Recipe("cbm", bottleneck="logit", **wide),
        "sequential": hcbm.Recipe("cbm", regime="sequential", bottleneck="logit", **wide),
        "independent": hcbm.Recipe("cbm", regime="independent", **wide),
        "cbm_res": hcbm.Recipe("cbm_res", **usual),
        "cbm_skip": hcbm.Recipe("cbm_skip", **usual),
        "scm": hcbm.Recipe("scm", **usual),
    }


# %% [markdown]
# ## The recorded experiment


# %% tags=["definitions"]
@hcbm.experiment("shortcut_settings")
def choose_settings(plan):
    control = hcbm.concept_shapes(10, 5, per_class=250, seed=5, shortcut=0.1)
    for lr in (0.002, 0.005):
        for dropout in (0.1, 0.4):
            recipes = recipes_with(lr=lr, dropout=dropout)
            plan.sweep(control, recipes, 100, 5, data=control.name, lr=lr, dropout=dropout)


def trial(recipes, chance, label_noise, seed):
    return scores_on(shapes_with(chance, label_noise, seed), recipes, 100, seed)


@hcbm.experiment("shortcut")
def with_and_without(plan):
    best = hcbm.best_on_validation(plan.recorded("shortcut_settings").rows)
    recipes = {
        row.model: recipes_with(lr=row.lr, dropout=row.dropout)[row.model]
        for row in best.itertuples()
    }
    for chance, noise in [(0.9, 0), (0.1, 0), (0.9, 0.2), (1, 0)]:
        for seed in range(5):
            labels = {"chance": chance, "label_noise": noise, "seed": seed}
            plan.add(trial, recipes, chance, noise, seed, **labels)
