# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The sequential concept model
#
# The models so far predict every concept from one layer. Yet a colour can be read off the first
# convolution, while a shape's size needs a later layer, which sees more of the image. The
# **sequential concept model**, or SCM {cite:p}`opsahl2024`, predicts a few of the concepts from
# each layer. Every layer then gets a gradient directly from a concept loss. Does that help, and can
# the early layers predict their concepts?

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
size = None  # training and validation images a class
seeds = None  # a count or a list
classes = 10  # 10, 15 or 21
concepts = 9  # 5 or 9
signal = 0.98  # from 0.5 to 1
per_class = None
epochs = None
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
import pandas as pd

import hcbm
from hcbm.book.parameters import read_parameters
from hcbm.models.architectures import SCM
from hcbm.report import diagrams, findings, plots
from hcbm.report.page import bullets, save_tables, say, show_figure, show_source, show_table

settings = read_parameters(
    "scm", profile, size=size, seeds=seeds, classes=classes, concepts=concepts, signal=signal,
    per_class=per_class, epochs=epochs, device=device, out=out,
)  # fmt: skip

# %% [markdown]
# ## Five taps
#
# Let $a_1, \dots, a_5$ be the outputs of the three blocks, the trunk's $h$, and one more hidden
# layer. Each has a **tap**: a linear layer that predicts some of the concepts from it. The class is
# predicted from $a_5$ together with all the predicted concepts:
#
# $$
# \hat c^{(i)} = \sigma(W_i a_i + b_i), \qquad
# \hat y = V \bigl[\, a_5;\ \hat c^{(1)};\ \dots;\ \hat c^{(5)} \bigr] + b.
# $$
#
# The concepts are divided among the taps in their listed order, as evenly as possible. Nothing
# matches a concept to the layer that would suit it.

# %% tags=["remove-input"]
show_figure(
    diagrams.architectures(["scm"], settings.concepts, settings.classes),
    "The SCM",
    "Each box gives the number of values that leave it. The last hidden layer is the side channel.",
)
show_source(SCM)

# %% [markdown]
# ## Does depth-wise supervision help?

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
models = ["standard", "cbm_res", "scm"]
recipes = [hcbm.Recipe.paper(model, epochs=settings.epochs) for model in models]
table = hcbm.sweep(data, recipes, sizes=[settings.size], seeds=settings.seeds)

# %% tags=["remove-input"]
save_tables(runs=table)
show_figure(plots.accuracy_by_run(table), f"Test accuracy at size {settings.size}", findings.DOTS)
bullets(*(findings.comparison(table, "scm", r.name) for r in recipes if r.name != "scm"))

# %% [markdown]
# ## Can an early layer read its concepts?
#
# CBM-Res predicts the same concepts from the trunk's output $h$, so it makes a fair comparison.
# Each stored run holds its predictions for the test set.

# %%
errors = {}
for model in ("cbm_res", "scm"):
    keys = table.query("model == @model and status == 'complete'")["key"]
    runs = [hcbm.load_run(key) for key in keys]
    scores = [hcbm.concept_accuracy(run.predictions.concepts, data.test.concepts) for run in runs]
    errors[model] = 1 - sum(scores) / len(scores)

# %% tags=["remove-input"]
layers = ["block 1", "block 2", "block 3", "h", "hidden"]
shares = [tap.out_features for tap in runs[0].model.taps]
columns = {
    "Concept": data.concept_names,
    "The SCM's tap": [layer for layer, n in zip(layers, shares, strict=True) for _ in range(n)],
    "SCM wrong": [f"{error:.1%}" for error in errors["scm"]],
    "CBM-Res wrong": [f"{error:.1%}" for error in errors["cbm_res"]],
}
show_table(pd.DataFrame(columns))
gaps = errors["scm"] - errors["cbm_res"]
widest = int(gaps.abs().argmax())
say(
    f"Averaged over seeds, the two differ most on *{data.concept_names[widest]}*, where the SCM's "
    f"error is {100 * gaps[widest].abs():.1f} points {'higher' if gaps[widest] > 0 else 'lower'}."
)

# %% [markdown]
# ## What to take away
#
# - The SCM is a hybrid too: its last hidden layer reaches the class without passing through a
#   concept.
# - The order of the concepts is part of its design, since it decides which layer must predict each
#   concept.
#
# That completes the six models. In the [next chapter](own_model.ipynb) you add a seventh.
