# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Interventions and leakage
#
# The best argument for concepts is that a person can correct them: *no, that wing is striped*, and
# the model changes its mind. That works only if the class really rests on the concepts. We test it
# for the three regimes, and for the hybrids, whose side channel no correction can reach.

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
from hcbm.analysis.leakage import sis
from hcbm.report import control, findings, plots
from hcbm.report.page import say, show_figure, show_source, show_table
from hcbm.report.parameters import read_parameters
from hcbm.report.style import HYBRIDS, by_data
from hcbm.studies.reliance import reliance
from hcbm.studies.tables import origin, recorded
from hcbm.training.stages import true_logits

by_profile = {
    "smoke": {"seeds": 1},
    "quick": {"size": 100, "seeds": 1},
    "paper": {"size": 100, "seeds": 5},
}
settings = read_parameters(
    profile, by_profile, size=size, seeds=seeds, classes=classes, concepts=concepts,
    signal=signal, per_class=per_class, epochs=epochs,
)  # fmt: skip

# %% [markdown]
# ## Correcting concepts
#
# An **intervention** replaces the predicted concepts in a set $S$ with the true ones, and decides
# again. A hybrid's side channel $h$ stays as it was:
#
# $$
# \hat y = f(\tilde c, h), \qquad
# \tilde c_j = \begin{cases} c_j & j \in S, \\ \hat c_j & \text{otherwise.} \end{cases}
# $$

# %% tags=["remove-input"]
show_source(true_logits)

# %% [markdown]
# A person's time is short, so the order matters. We try a random one, each image's least certain
# concepts first, and one fixed order that is chosen greedily on validation images.
#
# The models are the [last chapter's](regimes.ipynb) three regimes, the independent one again with a
# hard bottleneck, and those of Opsahl and Antun. Theirs, labelled *CBM*, is joint too, but passes
# on probabilities where *Joint* passes logits. Nothing here is tuned, so it is sometimes
# underfitted.

# %%
data = hcbm.concept_shapes(settings.classes, settings.concepts, settings.signal, settings.per_class)
table = reliance(data, hcbm.Recipe("cbm", epochs=settings.epochs), settings.size, settings.seeds)

# %% tags=["remove-input"]
show_figure(
    control.intervention_curves(table),
    "Error against the number of corrected concepts",
    f"{data.name}, at size {settings.size}. Hybrids are dashed. "
    + findings.seeds_note(table).replace(", with 95% intervals", ""),
    settings.profile,
)
say(findings.bullets(*control.response(table)))

# %% [markdown]
# On CUB a correction sets a whole attribute, such as all the wing's colours. Its concepts are fixed
# by the species, so a model that trusts them should end with no errors. The two heads on logits
# have a handicap. For a concept that is present in under 5% of the images, even the 95th percentile
# is that of an image without it, so a correction to *yes* can feed in a *no*. Both have that
# handicap, so it cannot explain a difference between them.

# %% tags=["remove-input"]
birds = recorded("reliance_cub")
show_figure(
    control.intervention_curves(birds.runs, "Attributes"),
    "The same on CUB",
    f"{birds.data['classes']} classes and a frozen ResNet-18. Means of "
    f"{birds.runs['seed'].nunique()} seeds.",
    birds.origin,
)
say(findings.bullets(*control.response(birds.runs)))

# %% [markdown]
# The text of {cite:t}`margeloiu2021` says that the independent CBM responds best. The caption of
# their Figure 1 says the opposite, but the numbers of {cite:t}`koh2020`, from whom the figure
# comes, support the text.
#
# ## What does a side channel cost?
#
# The **side-channel independence score**, SIS {cite:p}`debot2025`, keeps an image's concepts and
# averages the model's class probabilities over the side channels of training images. It is the
# share of test images whose class survives that. A CBM scores 1.

# %% tags=["remove-input"]
show_source(sis)
results = recorded("reliance")
sets = by_data(results.runs)
usual, scarce = sets.values()
panels = {"accuracy": "Test accuracy (%)", "corrected": "Error, all corrected (%)", "sis": "SIS"}
for title, rows, source in (
    (f"ConceptShapes with {next(iter(sets))}", usual, results.origin),
    ("CUB", birds.runs, birds.origin),
):
    show_figure(
        plots.scores_by_run(control.with_corrected(rows), panels),
        f"Accuracy and control on {title}",
        f"{findings.seeds_note(rows)} A small dot is one seed.",
        source,
    )
    hybrids = rows[rows["model"].isin(HYBRIDS)].groupby("model")["sis"].mean()
    say(
        f"{findings.comparison(rows, 'cbm_res', 'cbm')} The hybrids keep their class on "
        f"{findings.span(hybrids)} of the images when they lose their side "
        "channel."
    )

# %% [markdown]
# ## Leakage inside the bottleneck
#
# A CBM has no side channel, but its concepts can serve as one. On ConceptShapes we know the best
# accuracy that the true concepts allow, the **Bayes ceiling**. It is low when there are many
# classes and few concepts, and a CBM that passes it must be leaking.

# %% tags=["remove-input"]
show_figure(
    plots.accuracy_by_run(scarce, scarce["ceiling"].iloc[0]),
    f"Accuracy with {list(sets)[1]}",
    f"Size {scarce['size'].iloc[0]}. {findings.seeds_note(scarce)}",
    results.origin,
)
say(control.above_ceiling(scarce))

# %% [markdown]
# On most real data the ceiling is unknown. {cite:t}`parisini2025` ask instead how much more a
# predicted concept tells than the true one, of the class (**CTL**) and of another concept
# (**ICL**):
#
# $$
# \mathrm{CTL} = \operatorname*{mean}_j \left[\frac{I(\hat c_j; y) - I(c_j; y)}{H(y)}\right]_+,
# \qquad
# \mathrm{ICL} = \operatorname*{mean}_{i \ne j}
# \bigl[\mathrm{NMI}(\hat c_i, \hat c_j) - \mathrm{NMI}(c_i, c_j)\bigr]_+.
# $$
#
# Here $I$ is mutual information, estimated from three nearest neighbours; NMI is $I$ divided by the
# geometric mean of the two entropies; and $[\cdot]_+$ turns a negative value into zero.

# %% tags=["remove-input"]
columns = {"ctl": "CTL", "icl": "ICL"}
scores = [
    findings.score_table(
        rows[rows["model"] != "standard"], {c: f"{t}, {title}" for c, t in columns.items()}
    ).set_index("Model")
    for title, rows in (("21 classes", scarce), ("CUB", birds.runs))
]
show_table(
    scores[0].join(scores[1]).reset_index(),
    "Leakage, with 95% intervals over seeds.",
    origin("reliance", "reliance_cub"),
)

# %% [markdown]
# These scores say what the bottleneck *carries*, and not what the head *uses*. The sequential and
# the independent CBM share an encoder, and so share both scores, however much their accuracies
# differ. Do not compare ICL between a hard bottleneck and the others: a real number's entropy is
# estimated as far larger than a bit's, which shrinks its NMI.
#
# ## What to take away
#
# - If people are to correct a model, measure what their corrections do. Accuracy does not tell you.
# - A hybrid's concepts are predictions that it makes beside the class. Check SIS before you offer
#   them as its reasons.
# - Rounding leaves a concept little room for a leak.
# - `hcbm.intervene` and `hcbm.leakage` measure any run.
#
# The [next chapter](saliency.ipynb) turns to the other half of the model: what in the image does a
# concept respond to?
