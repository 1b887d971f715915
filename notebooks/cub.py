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
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
import pandas as pd
from matplotlib.figure import Figure

import hcbm
from hcbm.book.parameters import read_parameters
from hcbm.report import findings, plots, style
from hcbm.report.page import bullets, save_tables, say, show_figure, show_table

full = {"cub_sizes": [5, 10, 15, 20, 25, "all"], "seeds": 3}
by_profile = {
    "smoke": {"cub_sizes": [5], "cub_classes": 2},
    "quick": full | {"tuning": "once"},
    "paper": full | {"tuning": "each"},
}
settings = read_parameters(
    "cub", profile, by_profile, cub=cub, cub_classes=cub_classes, cub_sizes=cub_sizes, seeds=seeds,
    epochs=epochs, tuning=tuning, backbone=backbone, weights=weights, device=device, out=out,
)  # fmt: skip

# %% [markdown]
# ## What changes
#
# **The concepts belong to the class.** The original labels are noisy, so {cite:t}`koh2020` took a
# majority vote within each species and kept 112 yes-or-no concepts. These fall into 28
# *attributes*: wing colour is an attribute, and each of its colours is a concept. Every image of a
# species has the same concepts, whether or not the wing is in view.
#
# **The trunk is pretrained.** A ResNet-18 {cite:p}`he2016`, $\phi$, replaces the three convolution
# blocks as the backbone. It is *frozen*, so only the layers above it learn:
#
# $$
# h = \operatorname{dropout}\bigl(\operatorname{ReLU}(W \phi(x) + b)\bigr),
# \qquad \phi(x) \in \mathbb R^{512}, \quad h \in \mathbb R^{256}.
# $$
#
# Since $\phi$ never changes, we compute its features once, for a few random crops of each image,
# and store them. Training then picks among the stored crops. A subset of size $n$ has up to $0.8n$
# training and $0.2n$ validation images a class. Each model, with a soft and with a hard bottleneck,
# is tuned on the paper's grid of six combinations of settings. The recorded runs search once, at
# size 15, where the paper searches at every size. As in the paper, the published splits stay as
# they are (`overlap="keep"`), and the backbone sees a test image's centre crop (`Recipe.paper`).

# %% tags=["definitions"]
HYBRIDS = ["cbm_res", "cbm_skip", "scm"]
MODELS = {"soft": ["standard", "cbm", *HYBRIDS, "oracle"], "hard": ["cbm", *HYBRIDS]}
SIZES = (5, 10, 15, 20, 25, "all")


def recipes(kind, backbone="resnet18.a1_in1k", **fields):
    fields |= {"bottleneck": kind, "backbone": backbone}
    return {model: hcbm.Recipe.paper(model, **fields) for model in MODELS[kind]}


def search(data, bases, size):
    searched = {name: recipe for name, recipe in bases.items() if name != "oracle"}
    return hcbm.tune(data, searched, None if size == "all" else size, prune=True)


@hcbm.experiment("cub_search", overlap="keep")
def search_once(plan, data):
    def trials(base):
        return hcbm.tune(data, base, 15, prune=True).trials

    for kind in MODELS:
        for name, base in recipes(kind).items():
            if name != "oracle":
                plan.add(trials, base, size=15, bottleneck=kind, model=name)


@hcbm.experiment("cub", overlap="keep")
def soft_and_hard(plan, data, sizes=SIZES, seeds=range(3), tuning="recorded", **fields):
    once = min(15, max(15 if size == "all" else size for size in sizes))
    for kind in MODELS:
        best = bases = recipes(kind, **fields)
        if tuning == "recorded":
            best = plan.recorded("cub_search").winners(bases, bottleneck=kind)
        for size in sizes:
            if tuning in ("once", "each"):
                best = bases | search(data, bases, once if tuning == "once" else size).best
            plan.sweep(data, best, size, seeds, bottleneck=kind)


# %%
if settings.cub is None:
    results, settings.tuning = hcbm.recorded("cub"), "once"
else:
    data = hcbm.load(settings.cub, classes=settings.cub_classes, overlap="keep")
    fields = {"backbone": settings.backbone, "weights": settings.weights, "epochs": settings.epochs}
    results = soft_and_hard.run(
        data, sizes=settings.cub_sizes, seeds=settings.seeds, tuning=settings.tuning, **fields
    )

# %% tags=["remove-input"]
save_tables(runs=results.rows)
about, oracle = results.data, results.rows.query("model == 'oracle'")
runs = results.rows.drop(oracle.index)
soft, hard = (runs[runs["bottleneck"] == kind] for kind in ("soft", "hard"))
say(findings.provenance(results, "cub"))
if about["classes"] < 200:
    say(
        f"**These results use {about['classes']} of CUB's 200 classes.** That is an easier task "
        "than the paper's, so the accuracies are not comparable with its own."
    )

# %% [markdown]
# ## Accuracy against the amount of data

# %%
panels = {
    "Soft bottleneck": soft,
    "Hard bottleneck": pd.concat([soft[soft["model"] == "standard"], hard]),
}
figure = Figure((7.6, 3.7), layout="constrained")
for ax, (title, rows) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
    hcbm.plot(rows, "accuracy", ax, interval="seeds").set(title=title)

# %% tags=["remove-input"]
show_figure(
    style.with_legend(figure),
    f"Test accuracy on {about['classes']} classes of CUB",
    f"{findings.TUNING_NOTES[settings.tuning]} {findings.seeds_note(runs)} The standard model is "
    "the same in both panels. These are the experiments of the paper's Figures 5 and A.1.",
    results,
)
say("With a soft bottleneck: test accuracy in percent, plus or minus half the interval.")
show_table(findings.accuracy_table(pd.concat([soft, oracle])))
bullets(*(findings.tally(soft, HYBRIDS, rival) for rival in ("standard", "cbm")))
gaps = {
    m: hcbm.paired_difference(soft, m, "standard", "accuracy", interval="seeds") for m in HYBRIDS
}
leads = {model: 100 * gap["mean"].mean() for model, gap in gaps.items()}
each = (f"{lead:.1f}".replace("-", "−") + f" for {style.name(m)}" for m, lead in leads.items())
say(f"Over all the sizes, the lead over the standard model in points is {', '.join(each)}.")

# %% [markdown]
# ## Is the baseline at its best?
#
# As [on the shapes](sweep.ipynb#is-the-baseline-at-its-best), the paper's rule may leave a model
# with weak settings. So we also train every model at its defaults, and with two higher learning
# rates. For each model and size we keep the settings with the highest mean validation accuracy, of
# those three and the search's winner. We fixed this rule before its runs.

# %% tags=["definitions"]
RATES = (0.0005, 0.001, 0.003)


@hcbm.experiment("cub_challengers", overlap="keep")
def at_three_rates(plan, data):
    for rate in RATES:
        networks = [r for name, r in recipes("soft", lr=rate).items() if name != "oracle"]
        plan.sweep(data, networks, SIZES, range(3))


# %% tags=["remove-input"]
best, sources = findings.retuned(findings.CUB_CANDIDATES)
best = best[best["model"] != "oracle"]
caption = (
    f"Test accuracy in percent, with settings chosen on validation. {findings.seeds_note(best)}"
)
show_table(findings.accuracy_table(best), caption, sources)
bullets(*(findings.tally(best, HYBRIDS, rival) for rival in ("standard", "cbm")))
lead = findings.lead(best, "standard")
say(f"Over all the sizes, the three hybrids lead the standard model by {lead.mean():.1f} points.")

# %% [markdown]
# Three seeds say little about the smallest size, where the result depends most on which birds are
# drawn. So we fixed a new sample of 20 seeds there, with the settings that each rule had chosen.


# %% tags=["definitions"]
@hcbm.experiment("cub_scarce_fresh", overlap="keep")
def on_new_seeds(plan, data):
    bases = {name: r for name, r in recipes("soft").items() if name != "oracle"}
    papers = plan.recorded("cub_search").winners(bases, bottleneck="soft").values()
    runs = pd.concat(plan.recorded(name).rows for name in ("cub", "cub_challengers"))
    few = runs[(runs["size"] == 5) & (runs["bottleneck"] == "soft")]
    ours = hcbm.best_on_validation(few, metric="accuracy")
    others = [r for rate in RATES for r in recipes("soft", lr=rate).values()]
    chosen = [*papers, *(r for r in others if str(r) in {*ours["recipe"]} and r.model in bases)]
    for recipe in {str(recipe): recipe for recipe in chosen}.values():
        plan.sweep(data, recipe, 5, range(3, 23))


# %% tags=["remove-input"]
fresh, rules = hcbm.recorded("cub_scarce_fresh"), {"The paper's rule": hcbm.recorded("cub").rows}
again = pd.concat(
    findings.with_settings_of(fresh.rows, chosen).assign(rule=rule)
    for rule, chosen in (rules | {"Our rule": best}).items()
)
caption = f"Test accuracy in percent at size 5, on the new seeds. {findings.seeds_note(again)}"
show_table(findings.accuracy_table(again, "rule"), caption, fresh)

# %% [markdown]
# ## What does rounding cost?
#
# At the largest size, with runs paired by seed:

# %% tags=["remove-input"]
largest = runs[runs["size"] == runs["size"].unique()[-1]]
bullets(*findings.changes(largest, "bottleneck", "soft", "hard"))

# %% [markdown]
# ## Are the concepts learned?
#
# Most of a bird's concepts are absent, so saying "absent" to all of them is right most of the time.
# A model that has learned the concepts must have a lower [MPO](mpo.ipynb) than that guess.

# %% tags=["remove-input"]
kinds = {f"{k.capitalize()} bottleneck": findings.select(largest, bottleneck=k) for k in MODELS}
show_figure(
    plots.mpo_curves(kinds, about["mpo_all_absent"], min(45, about["concepts"])),
    "MPO on CUB",
    "At the largest size. Bands are 95% intervals over seeds. These are the experiments of the "
    "paper's Figures 6 and A.2.",
    results,
)
say(findings.concept_quality(kinds["Soft bottleneck"], about["mpo_all_absent"]))
many = findings.mpo_at(kinds["Soft bottleneck"], 15)
say(
    f"On average, {many.mean():.1%} of our images have 15 or more wrong concepts. The paper, with "
    "all 200 classes, finds about half, and judges that to be about as good as guessing."
)

# %% [markdown]
# ## Do concepts still help on better features?
#
# ResNet-18 dates from 2015. DINOv2 {cite:p}`oquab2023` is a vision transformer that learned from
# 142 million images without labels, and its frozen features tell birds apart far better. We train
# the five models on each backbone, with the same untuned settings, on few images and on all.
# Without tuning, the standard model loses accuracy on ResNet-18, so the leads below may be
# overstated.

# %% tags=["definitions"]
BACKBONES = {"ResNet-18": "resnet18.a1_in1k", "DINOv2": "facebook/dinov2-small"}


@hcbm.experiment("backbones_cub", overlap="keep")
def two_backbones(plan, data):
    for features, backbone in BACKBONES.items():
        fields = {"backbone": backbone, "lr": 0.001, "views": 0}
        made = [hcbm.Recipe.paper(model, **fields) for model in ["standard", "cbm", *HYBRIDS]]
        plan.sweep(data, made, [5, "all"], range(5), features=features)


# %% tags=["remove-input"]
modern = hcbm.recorded("backbones_cub")
findings.show_backbones(modern, HYBRIDS)

# %% [markdown]
# ## What to take away
#
# - Beating the all-absent guess does not show that a model *sees* the concepts. They are fixed by
#   the class, so a model that recognises the species can infer them all.
# - For the same reason, the true concepts determine the class, so the figures omit the oracle.
# - Concepts that vary from image to image make a better test. The [next chapter](wbcatt.ipynb) has
#   them.
