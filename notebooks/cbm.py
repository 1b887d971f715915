# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The concept bottleneck
#
# A concept bottleneck model, or CBM {cite:p}`koh2020`, first predicts an image's concepts and then
# predicts the class from those alone. We can read its reasons, and correct them. What does that
# cost in accuracy, when there are few images?
#
# Two references frame the answer. The **standard model** is the same network with no concepts. The
# **oracle** is given the true concepts, even at test time, and never sees the image.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
size = None  # training and validation images a class
seeds = None  # a count or a list
classes = 10  # 10, 15 or 21
concepts = 9  # 5 or 9
signal = 0.98  # from 0.5 to 1
per_class = None
epochs = None

# %%
import hcbm
from hcbm.models.architectures import CBM
from hcbm.report import diagrams, findings, plots
from hcbm.report.page import say, show_figure, show_source
from hcbm.report.parameters import read_parameters

settings = read_parameters(
    profile, size=size, seeds=seeds, classes=classes, concepts=concepts, signal=signal,
    per_class=per_class, epochs=epochs,
)  # fmt: skip

# %% [markdown]
# ## Three models
#
# Both networks start with one trunk: three blocks of 3 × 3 convolution, ReLU and 2 × 2 pooling,
# then a linear layer, ReLU and dropout. Call its output $h$. The CBM turns $h$ into $k$ concept
# logits $z$, and a small network $f$ turns their probabilities into class logits:
#
# $$
# z = W h + b, \qquad \hat c = \sigma(z), \qquad \hat y = f(\hat c).
# $$
#
# The standard model has an ordinary hidden layer in place of the concepts. The oracle is logistic
# regression on the true concepts $c$.

# %% tags=["remove-input"]
show_figure(
    diagrams.architectures(["standard", "cbm", "oracle"], settings.concepts, settings.classes),
    "The standard model, the CBM and the oracle",
    "Each box gives the number of values that leave it.",
    settings.profile,
)

# %% [markdown]
# Every model in the library splits at the same seam. `read` goes from the image's features to the
# concepts and a *side channel*, and `decide` goes from those to the class. A CBM is the model that
# has no side channel:

# %% tags=["remove-input"]
show_source(CBM)

# %% [markdown]
# ## Training
#
# The two halves learn together, from the class's cross-entropy plus the concepts' mean binary
# cross-entropy:
#
# $$
# \mathcal L = \mathrm{CE}(\hat y, y) + \frac{w}{k} \sum_{j=1}^{k} \mathrm{BCE}(\hat c_j, c_j).
# $$
#
# Nothing is tuned in this chapter. Adam takes batches of 16, and its learning rate starts at 0.001
# and falls by 30% every five epochs; $w = 10$. The oracle alone keeps a steady rate of 0.01.
#
# A subset of **size** $n$ has $0.6n$ training and $0.4n$ validation images a class. Each seed draws
# its own subset, which all the models share. We call a gap *more than seed noise* when its 95%
# interval over the seeds excludes zero.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
recipes = [hcbm.Recipe(model, epochs=settings.epochs) for model in ("standard", "cbm", "oracle")]
table = hcbm.sweep(data, recipes, sizes=[settings.size], seeds=settings.seeds)

# %% tags=["remove-input"]
show_figure(
    plots.accuracy_by_run(table, hcbm.bayes_ceiling(data)),
    f"Test accuracy at size {settings.size}",
    "A small dot is one seed. The bars are 95% intervals for the mean.",
    settings.profile,
)
say(
    findings.bullets(
        findings.comparison(table, "cbm", "standard"), findings.comparison(table, "cbm", "oracle")
    )
)

# %% [markdown]
# ## Where does the CBM lose?
#
# It can fail in two places: it may misread the concepts, or read them well and misuse them. The
# seam lets us tell which. We hand its second half the *true* concepts, and see what improves.

# %%
runs = {r.model: hcbm.fit(data, r, settings.size, seed=table["seed"].min()) for r in recipes}
cbm = runs["cbm"]
from_truth = cbm.model.decide(data.test.concepts).argmax(dim=1)
corrected = (from_truth == data.test.targets).float().mean().item()

# %% tags=["remove-input"]
own, oracle = cbm.metrics["accuracy"], runs["oracle"].metrics["accuracy"]
if oracle - corrected > max(corrected - own, 0.01):
    reading = "So the larger loss is in its second half, which has not learned to use them."
elif corrected - own > 0.01:
    reading = "So the larger loss comes from misread concepts."
else:
    reading = "So neither half costs it more than a point against the oracle."
say(
    f"The first seed's CBM gets {cbm.metrics['concept_accuracy']:.1%} of the concepts right and "
    f"{own:.1%} of the classes. Given the true concepts it scores {corrected:.1%}, where the "
    f"oracle scores {oracle:.1%}. {reading}"
)
show_figure(
    plots.learning_curves({model: run.history for model, run in runs.items()}),
    "Learning curves for the first seed",
    "A model whose training loss stays high is underfitted, whatever the amount of data.",
    settings.profile,
)

# %% [markdown]
# ## What to take away
#
# - A CBM's class depends only on its predicted concepts, which is what makes it readable.
# - Its second half is tiny, and a small subset gives it few steps at a falling learning rate.
#   Before blaming the bottleneck for a gap, see what [a search](search.ipynb) does to it.
# - The oracle shows what the concepts are worth when they cost nothing to read.
#
# The [next chapter](hybrids.ipynb) keeps the concepts and opens a way around them.
