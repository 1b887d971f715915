# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Birds: CUB
#
# Do the findings carry over to photographs? CUB {cite:p}`wah2011` is the usual benchmark for
# concept models: bird species, with attributes such as wing colour and bill shape.
# {cite:t}`opsahl2024` report that the hybrids lead here too, that a hard bottleneck hurts only the
# CBM, and that no model learns the concepts better than by guessing. We test all three.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
cub = None  # the path to CUB; without it, the chapter shows recorded results
cub_classes = None  # use only the first so many
cub_sizes = None  # images a class, such as 5,10,all
seeds = None  # a count or a list
epochs = None
tuning = None  # defaults; once, to search at one size; or each, to search at every size
backbone = "resnet18.a1_in1k"  # the paper's weights are resnet18.tv_in1k
weights = None  # a file that holds the backbone's weights

# %%
import pandas as pd

import hcbm
from hcbm.report import findings, plots, recorded
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.report.style import HYBRIDS
from hcbm.studies import photographs, tables

full = {"cub_sizes": photographs.CUB_SIZES, "seeds": 3}
by_profile = {
    "smoke": {"cub_sizes": [5], "cub_classes": 2},
    "quick": full | {"tuning": "once"},
    "paper": full | {"tuning": "each"},
}
settings = read_parameters(
    profile, by_profile, cub=cub, cub_classes=cub_classes, cub_sizes=cub_sizes, seeds=seeds,
    epochs=epochs, tuning=tuning, backbone=backbone, weights=weights,
)  # fmt: skip

# %% [markdown]
# ## What changes
#
# **The concepts belong to the class.** The original labels are noisy, so {cite:t}`koh2020` took a
# majority vote within each species and kept 112 yes-or-no concepts, from 28 attributes such as wing
# colour. Every image of a species has the same concepts, whether or not the wing is in view.
#
# **The trunk is pretrained.** A frozen ResNet-18 {cite:p}`he2016`, $\phi$, replaces the three
# convolution blocks, and only the layers above it learn:
#
# $$
# h = \operatorname{dropout}\bigl(\operatorname{ReLU}(W \phi(x) + b)\bigr),
# \qquad \phi(x) \in \mathbb R^{512}, \quad h \in \mathbb R^{256}.
# $$
#
# Since $\phi$ never changes, it runs once for each of a few random crops of an image, and training
# picks among those. A subset of size $n$ has up to $0.8n$ training and $0.2n$ validation images a
# class. Each model, soft and hard, gets the paper's search of six points. The recorded runs search
# once, at size 15, where the paper searches at every size.

# %% tags=["remove-input"]
show_source(photographs.cub_design)

# %%
if settings.cub is None:
    results, settings.tuning = tables.recorded("cub"), "once"
else:
    data = hcbm.load(settings.cub, classes=settings.cub_classes)
    design = photographs.cub_design(
        settings.backbone, settings.weights, settings.epochs, settings.cub_sizes
    )
    results = photographs.run_design(
        data, design, settings.seeds, settings.profile, settings.tuning
    )

# %% tags=["remove-input"]
about, oracle = results.data, results.runs[results.runs["model"] == "oracle"]
runs = results.runs.drop(oracle.index)
soft, hard = (runs[runs["bottleneck"] == kind] for kind in ("soft", "hard"))
sizes = list(runs["size"].unique())
say(recorded.provenance(results, "cub"))
if about["classes"] < 200:
    say(
        f"**These results use {about['classes']} of CUB's 200 classes.** That is an easier task "
        "than the paper's, so the accuracies are not comparable with its own."
    )

# %% [markdown]
# ## Accuracy against the amount of data

# %% tags=["remove-input"]
panels = {
    "Soft bottleneck": soft,
    "Hard bottleneck": pd.concat([soft[soft.model == "standard"], hard]),
}
show_figure(
    plots.accuracy_by_size(panels, shared_scale=True),
    f"Test accuracy on {about['classes']} classes of CUB",
    f"{findings.TUNING_NOTES[settings.tuning]} {findings.seeds_note(runs)} The standard model is "
    "the same in both panels. These are the experiments of the paper's Figures 5 and A.1.",
    results.origin,
)
say("With a soft bottleneck: test accuracy in percent, plus or minus half the interval.")
show_table(findings.accuracy_table(pd.concat([soft, oracle])))
say(findings.bullets(*(findings.tally(soft, HYBRIDS, rival) for rival in ("standard", "cbm"))))
say(findings.mean_leads(soft, HYBRIDS, "standard"))

# %% [markdown]
# ## What does rounding cost?
#
# At the largest size, with runs paired by seed:

# %% tags=["remove-input"]
largest = runs[runs["size"] == sizes[-1]]
kinds = dict(list(largest.groupby("bottleneck")))
say(
    findings.bullets(*findings.changes(findings.variants(kinds, ["cbm", *HYBRIDS]), "soft", "hard"))
)

# %% [markdown]
# ## Are the concepts learned?
#
# Most of a bird's concepts are absent, so saying "absent" to all of them is right most of the
# time. That is the guess which the models' [MPO](mpo.ipynb) has to beat.

# %% tags=["remove-input"]
curves = {
    f"{kind.capitalize()} bottleneck": recorded.curves(rows, about["concepts"])
    for kind, rows in largest.groupby("bottleneck", sort=False)
}
show_figure(
    plots.mpo_curves(curves, about["mpo_all_absent"], min(45, about["concepts"])),
    "MPO on CUB",
    "At the largest size, with 95% intervals as bands. These are the experiments of the paper's "
    "Figures 6 and A.2.",
    results.origin,
)
say(findings.concept_quality(curves["Soft bottleneck"], about["mpo_all_absent"]))

# %% [markdown]
# The paper, with all 200 classes, finds 15 or more errors on about half of the images, and judges
# that to be about as good as guessing.
#
# ## What to take away
#
# - Beating the baseline does not show that a model *sees* the concepts. They are fixed by the
#   class, so a model that recognises the species can recite them all.
# - For the same reason, the true concepts give the class away, so the figures omit the oracle.
# - Concepts that vary from image to image make a better test. The [next chapter](wbcatt.ipynb) has
#   them.
