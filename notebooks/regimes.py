# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Is there a bottleneck?
#
# A CBM promises that its prediction follows from its concepts. {cite:t}`margeloiu2021` test that
# promise with a simple trick: give the model just *one* concept. One concept says little about the
# target, so the model should do badly. If it does well, something else is getting through.
#
# In this part of the book, *the paper* is theirs.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick or paper; a parameter left at None takes the profile's value
graded_size = None  # training and validation images in all
single_concepts = None  # try the first so many, one at a time
seeds = None  # a count or a list
epochs = None
oai = None  # the path to OAI, to use it in place of the synthetic graded set
backbone = "resnet18.a1_in1k"  # frozen, and used only on OAI
weights = None  # a file that holds the backbone's weights

# %%
import pandas as pd

import hcbm
from hcbm.report import control, findings
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.studies.regimes import EPOCHS, koh_recipes, one_concept
from hcbm.studies.tables import origin, recorded

by_profile = {
    "smoke": {"graded_size": 50, "single_concepts": 1, "seeds": 1},
    "quick": {"graded_size": 1000, "single_concepts": 1, "seeds": 1, "epochs": EPOCHS},
    "paper": {"graded_size": 1000, "single_concepts": 10, "seeds": 5, "epochs": EPOCHS},
}
settings = read_parameters(
    profile, by_profile, graded_size=graded_size, single_concepts=single_concepts, seeds=seeds,
    epochs=epochs, oai=oai, backbone=backbone, weights=weights,
)  # fmt: skip

# %% [markdown]
# ## Three ways to train
#
# Write the CBM as an encoder $g$ from image to concepts, and a head $f$ from concepts to target.
# So far we have trained both at once. {cite:t}`koh2020` give three **regimes**:
#
# | Regime | The encoder minimises | The head minimises |
# | --- | --- | --- |
# | Joint | $\mathcal L_y(f(g(x)), y) + \lambda \mathcal L_c$ | the same |
# | Sequential | $\mathcal L_c$, the concepts' loss | $\mathcal L_y(f(g(x)), y)$ |
# | Independent | $\mathcal L_c$ | $\mathcal L_y(f(c), y)$, with the true concepts $c$ |
#
# Only the joint encoder ever hears of the target. The other two share one encoder, which is trained
# and stored once. The **oracle** is now the independent head, given the true concepts at test time.
# (The sequential *regime* has nothing to do with the SCM.)
#
# We follow Koh et al.'s set-up. The joint and sequential heads take concept *logits*, and the
# independent head takes probabilities. Their $\lambda$ weighs a sum over concepts, where the
# earlier chapters'
# $w$ weighs a mean.

# %% tags=["remove-input"]
show_source(koh_recipes)

# %% [markdown]
# ## One concept at a time
#
# The paper grades knee X-rays from the Osteoarthritis Initiative, whose data needs an application.
# In its place we use a [synthetic graded set](../book/manual/datasets.md): nine ordinal concepts,
# and a grade from 0 to 3 that they mostly determine. As in the paper, $\lambda = 1$.

# %%
if settings.oai is None:
    data, base = hcbm.graded_shapes(), hcbm.Recipe("cbm", epochs=settings.epochs)
else:
    network = {"backbone": settings.backbone, "weights": settings.weights}
    data, base = hcbm.load(settings.oai), hcbm.Recipe("cbm", epochs=settings.epochs, **network)

table = pd.concat(
    one_concept(data, concept, base, settings.graded_size, settings.seeds)
    for concept in [*data.concept_names[: settings.single_concepts], "all"]
)

# %% tags=["remove-input"]
caption = f"Test RMSE on {data.name}, from {settings.graded_size:,} images."
show_table(
    control.one_concept_table(table), f"{caption} {findings.seeds_note(table)}", settings.profile
)

# %% [markdown]
# The oracle knows its concept perfectly, so no model that used only that concept could do much
# better. Here is the whole of the paper's Table 1, on the synthetic grade and on ConceptShapes'
# classes.

# %% tags=["remove-input"]
results = recorded("one_concept")
graded, shapes = (rows for _, rows in results.runs.groupby("data", sort=False))
for rows, title in ((graded, "a synthetic grade"), (shapes, "ConceptShapes")):
    usual = rows[rows["weight"] == 1]
    show_figure(
        control.errors_by_concept(usual),
        f"One concept at a time, on {title}",
        f"{usual['data'].iloc[0]}, at size {usual['size'].iloc[0]}. {findings.seeds_note(usual)}",
        results.origin,
    )
    say(findings.bullets(*control.against_oracle(usual)))

# %% [markdown]
# On the X-rays, the paper's joint CBM has an RMSE of 0.44 to 0.50 with one concept, against the
# oracle's 0.59 to 0.80.
#
# A concept's value is a real number, and a joint encoder can write the answer into its small
# print. An encoder that never saw the target can pass on some of it by accident: where a concept is
# hard to see, its best guess leans on the other things in the image that go with it. (We
# spare the hybrids this test, since they have no bottleneck by design.)
#
# ## Does a larger λ close the leak?
#
# The paper warns that its results depend on $\lambda$, and tries one value. A larger one makes a
# concept's errors dearer, and so should leave less room to hide things in them.

# %% tags=["remove-input"]
first = {
    f"{title}: {rows['concept'].iloc[0]}": rows[rows["concept"] == rows["concept"].iloc[0]]
    for rows, title in ((graded, "Synthetic grade"), (shapes, "ConceptShapes"))
}
swept = {
    title: rows[rows["seed"].isin(rows.loc[rows["weight"] != 1, "seed"])]
    for title, rows in first.items()
}
show_figure(
    control.errors_by_weight(swept),
    "The one-concept joint CBM against λ",
    "Above, the error on the target; below, on the concept. "
    + findings.seeds_note(pd.concat(swept.values())),
    results.origin,
)

# %% [markdown]
# Read the two rows together. Where the lower curve has come down to the independent CBM's line, the
# concept is as good as training can make it, and any gap left above is what the leak still buys.
#
# ## Do the heads use the concepts alike?
#
# If a head uses its concepts as the oracle does, the same concepts should matter to both.
# **Integrated Gradients** {cite:p}`sundararajan2017` shares out the true class's logit among the
# concepts, along a straight path from their mean training probabilities $\bar c$:
#
# $$
# a_j = (\hat c_j - \bar c_j) \int_0^1
# \frac{\partial f_y}{\partial c_j}\bigl(\bar c + t \, (\hat c - \bar c)\bigr) \, dt.
# $$
#
# For each test image, $R^2$ is the squared correlation between two models' attributions.

# %% tags=["remove-input"]
agreement = [recorded(name).runs for name in ("attribution", "attribution_cub")]
show_table(
    control.agreement_table(pd.concat(agreement)),
    f"Mean $R^2$, with its 95% interval over {agreement[0]['seed'].nunique()} seeds on "
    f"ConceptShapes and {agreement[1]['seed'].nunique()} on CUB, and its SD over images.",
    origin("attribution", "attribution_cub"),
)
say(findings.bullets(*control.agreement_reading(pd.concat(agreement))))

# %% [markdown]
# On all 200 classes of CUB the paper reports 0.47, 0.24 and 0.07, in the table's order: there the
# oracle and the sequential CBM agree most, and the sequential and the joint one least. It does not
# say how it computes $R^2$, so only the rankings can be compared.
#
# ## What to take away
#
# - Good accuracy through a narrow bottleneck is a warning. Compare it with the oracle's.
# - A model can get its concept nearly right and still use it to carry something else.
# - The regime, the bottleneck and $\lambda$ belong in any report of a CBM's results.
#
# The [next chapter](leakage.ipynb) measures the leak, and what it costs a person who tries to
# correct the model.
