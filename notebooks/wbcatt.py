# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Your own images: blood cells
#
# Suppose you have a folder of images and a spreadsheet of what is in them. How do you get from
# there to a trained hybrid, and which network should it stand on?
#
# Our example is WBCAtt {cite:p}`tsutsui2023`: five types of white blood cell, with 11 attributes
# that describe each cell, such as the shape of its nucleus. The images are by Acevedo et al.
# (2020). Its tables are read as they were published, by the same reader that
# [takes yours](../book/manual/own-data.md).

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
wbcatt = None  # the path to WBCAtt; without it, the chapter shows recorded results
wbcatt_size = None  # images a class, for comparing the networks
seeds = None  # a count or a list
epochs = None  # fine-tuning takes a fifth as many
backbone = "resnet18.a1_in1k"
weights = None  # a file that holds the backbone's weights

# %%
import hcbm
from hcbm.report import findings, pictures, plots, recorded
from hcbm.report.page import say, show_figure, show_source, show_table, show_text
from hcbm.report.parameters import read_parameters
from hcbm.report.style import HYBRIDS
from hcbm.studies import photographs, tables

full = {"wbcatt_size": 100, "seeds": 3}
by_profile = {"smoke": {"wbcatt_size": 5, "seeds": 1}, "quick": full, "paper": full}
settings = read_parameters(
    profile, by_profile, wbcatt=wbcatt, wbcatt_size=wbcatt_size, seeds=seeds, epochs=epochs,
    backbone=backbone, weights=weights,
)  # fmt: skip

# %% [markdown]
# ## Three networks to stand on
#
# Write the model as a head $f_\theta$ on a backbone $\phi_\psi$. There are three usual choices for
# what to learn:
#
# | Network | Minimises | Starts from | Its input |
# | --- | --- | --- | --- |
# | Frozen | $\min_\theta \mathcal L(f_\theta \circ \phi_{\psi_0})$ | ImageNet | cached crops |
# | Fine-tuned | $\min_{\theta, \psi} \mathcal L(f_\theta \circ \phi_\psi)$ | ImageNet | new crops |
# | From scratch | the same, with the small network | random weights | 64 × 64 pixels |
#
# Each is one `Recipe`, and none is tuned.

# %% tags=["remove-input"]
show_source(photographs.wbcatt_design)

# %%
if settings.wbcatt is None:
    results = tables.recorded("wbcatt")
else:
    data = hcbm.load(settings.wbcatt)
    design = photographs.wbcatt_design(
        settings.backbone, settings.weights, settings.epochs, settings.wbcatt_size
    )
    results = photographs.run_design(data, design, settings.seeds, settings.profile)

# %% tags=["remove-input"]
runs, about = results.runs, results.data
say(recorded.provenance(results, "wbcatt"))
if settings.wbcatt is not None:
    show_figure(
        pictures.one_of_each_class(data, most=10, size=128),
        "One training image of each class",
        "Scaled to a square.",
        results.origin,
    )

# %% [markdown]
# ## Check what was understood
#
# The reader guesses which column is which. With your own data, run `hcbm inspect` on it before you
# train, and read three things: the columns that were ignored, the balance of the classes, and any
# image that is in two splits, since that flatters the test score. A column with several levels
# becomes one concept a level.

# %% tags=["remove-input", "output_scroll"]
show_text(about["inspection"])

# %% [markdown]
# ## Frozen, fine-tuned or from scratch?

# %% tags=["remove-input"]
titles = {"frozen": "Frozen", "finetuned": "Fine-tuned", "scratch": "From scratch"}
res = runs[runs["model"] == "cbm_res"].sort_values(["train_images", "network"])
res["recipe"] = res["network"].map(titles) + ", " + res["train_images"].map("{:,} images".format)
show_figure(
    plots.accuracy_by_run(res, by="recipe"),
    "CBM-Res on three networks",
    "By the number of training images. A small dot is one seed, and the bars are 95% intervals.",
    results.origin,
)
show_table(findings.cost_table(res))
few = res[res["size"] != "all"].assign(recipe=res["network"])
say(
    f"With {few['train_images'].iloc[0]:,} training images:\n\n"
    + findings.bullets(
        findings.comparison(few, "finetuned", "frozen", ("fine-tuning", "the frozen network")),
        findings.comparison(few, "scratch", "frozen", ("the small network", "the frozen one")),
    )
)

# %% [markdown]
# The times are rough, since other work shared the machine, and each is for one run.
# A fine-tuned run has the whole machine, and the others one core; a
# frozen one also needs its features, which are computed once for all runs.
#
# ## Do the concepts help here?
#
# With frozen features it is cheap to train all five models on all the images.

# %% tags=["remove-input"]
frozen = runs[(runs["network"] == "frozen") & (runs["size"] == "all")]
show_figure(
    plots.accuracy_by_run(frozen),
    "Five models on the frozen network",
    "Trained on all the images. A small dot is one seed, and the bars are 95% intervals.",
    results.origin,
)
say(
    findings.bullets(
        findings.tally(frozen, HYBRIDS, "standard"),
        findings.comparison(frozen, "cbm", "standard"),
    )
)
if about["concepts"]:
    say(
        findings.concept_quality(
            recorded.curves(frozen, about["concepts"]), about["mpo_all_absent"]
        )
    )

# %% [markdown]
# ## The same from a terminal
#
# ```bash
# hcbm inspect cells/labels.csv
# hcbm sweep cells/labels.csv --backbone resnet18.a1_in1k --models standard,cbm_res
# hcbm predict KEY new_cells/ --out predictions.csv  # a key that the sweep printed
# ```
#
# ## What to take away
#
# - Look at what the reader understood before you look at any score.
# - A frozen network is the cheapest start, but its features were learned on other pictures. Try
#   the alternatives, and with few images the [efficient recipe](efficient.ipynb) too. Choose
#   between them by the `val_accuracy` column of a sweep.
# - A stored run holds its names and weights, so it can label new images by itself.
# - `hcbm audit` runs the tests of the [next chapters](regimes.ipynb) on your data, and writes
#   [one report](../book/manual/audit.md).
