# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Audit of concept models

# %% tags=["parameters"]
path = None  # the data; by default that of the runs, or else ConceptShapes
load = None  # options of hcbm.load, such as {target: diagnosis}
runs = None  # keys or folders of stored runs, to audit in place of training
backbone = None  # a timm model, frozen; by default the small network, from scratch
weights = None  # a file that holds the backbone's weights
size = None  # training and validation images a class; by default all
seeds = None  # a count (by default 3) or a list
epochs = None  # by default, fewer for more images
images = None  # to attack, for each run
epsilon = "8/255"  # the most that the attack may change a pixel

# %%
import pandas as pd

import hcbm
from hcbm.data.inspection import describe
from hcbm.experiments.measure import data_of
from hcbm.report import advice, attacks, control, findings, maps, plots
from hcbm.report.page import say, show_figure, show_table, show_text
from hcbm.report.parameters import read_parameters
from hcbm.report.style import LOOKS, name
from hcbm.studies import audit
from hcbm.studies.examples import example
from hcbm.studies.regions import region_scores
from hcbm.support.text import plain

training = {
    "backbone": backbone,
    "weights": weights,
    "size": size,
    "seeds": seeds,
    "epochs": epochs,
}
settings = read_parameters(
    "quick", {"quick": {"size": None, "epochs": None}}, path=path, load=load, runs=runs,
    images=images, epsilon=epsilon, **training,
)  # fmt: skip
if settings.runs and (unused := [key for key, value in training.items() if value is not None]):
    raise ValueError(f"{unused[0]} is for training, and stored runs are audited as they are.")
if settings.load and not settings.path:
    raise ValueError("load needs a path to load.")

# %%
stored = [hcbm.load_run(run) for run in settings.runs or []]
options = settings.load or {}
if stored:
    data = data_of(stored[0], settings.path, **options)
    by_seed = audit.name_runs(stored, data)
else:
    data = hcbm.load(settings.path, **options) if settings.path else hcbm.concept_shapes()
    network = {"backbone": settings.backbone, "weights": settings.weights}
    by_seed = audit.train_models(data, settings.size, settings.seeds, settings.epochs, **network)

table, guess = audit.measure_runs(by_seed, data), audit.guessing(data)
attacked = audit.attack_runs(by_seed, data, settings.images, settings.epsilon)
best, explained = advice.choose(table)
chosen = [
    r[explained] for r in by_seed.values() if explained in r and r[explained].status == "complete"
]
errors = audit.concept_errors(chosen, data)

# %%
say(
    f"Data: {plain(data.name)}, with {len(data.train):,} training, {len(data.val):,} validation "
    f"and {len(data.test):,} test images."
    + f" The models learned from {settings.size} of them a class."
    * bool(settings.size and not data.regression)
)
say(
    findings.bullets(
        *advice.on_models(table, guess),
        advice.on_concepts(table, errors),
        *advice.on_reliance(table, data.regression),
        *advice.on_leakage(table),
        *advice.on_attacks(table, attacked),
    )
)
if table["size"].nunique() > 1:
    say("**These runs learned from different numbers of images,** so they are not compared fairly.")
if table["model"].str.contains("#").any():
    say("A name with a number is another recipe of the same kind. The last section lists them.")
seeds_note = findings.seeds_note(table)
small = not stored and settings.backbone is None
say(
    f"{seeds_note} An interval covers the luck of training, and not that of the test set."
    + " Nothing was tuned." * (not stored)
    + " The network is small and sees 64 × 64 pixels; for photographs, also try `--backbone`."
    * small
)

# %% [markdown]
# ## Predictions
#
# A **CBM** predicts the concepts, and then the target from those alone. An *independent* one learns
# that second step from the true concepts, and a *hard* one rounds its concepts first. **CBM-Res**,
# **CBM-Skip** and the **SCM** are hybrids: they predict the concepts, but also have a path around
# them. The **standard** model has no concepts.

# %%
metric, label = ("rmse", "Test RMSE") if data.regression else ("accuracy", "Test accuracy (%)")
show_figure(plots.scores_by_run(table, {metric: label}), "Scores", f"A dot is a seed. {seeds_note}")
validation = table["val_error"] if data.regression else 1 - table["val_error"]
columns = {"validation": label.replace("Test", "Validation"), metric: label}
show_table(findings.score_table(table.assign(validation=validation), columns))

# %% [markdown]
# ## Are the concepts right?
#
# *Guessing* gives every image the training set's commonest value, or its mean.

# %%
concept_models = table[~table["model"].str.startswith("standard")]
titles = {
    "concept_accuracy": "Concept labels right (%)",
    "mpo_1": "Images with a wrong one (%)",
    "concept_rmse": "Concept RMSE (SDs)",
}
columns = {column: title for column, title in titles.items() if column in guess}
baseline = findings.score_table(pd.DataFrame([guess | {"model": "standard"}]), columns)
show_table(
    pd.concat([findings.score_table(concept_models, columns), baseline.assign(Model="Guessing")])
)
rows = [
    {"Attribute": row.attribute}
    | {
        title: findings.estimate([value], 2, 1) + " SDs"
        if row.numeric
        else findings.estimate([value]) + "%"
        for title, value in ((LOOKS[explained].name, row.error), ("Guessing", row.guess))
    }
    for row in errors.dropna().itertuples()
]
show_table(pd.DataFrame(rows), "For each attribute, the error on the test images:")

# %% [markdown]
# ## Do the predictions rest on the concepts?
#
# We replace more and more of the predicted concepts with the true ones. A model whose error does
# not fall cannot be corrected by a person. If the true concepts do not settle the target, the error
# of a model that relies on them can rise.

# %%
show_figure(
    control.intervention_curves(table, "Attributes"),
    "Error against the number of corrections",
    "Means over seeds, for each order of correction. Hybrids are dashed.",
)
say(
    "**SIS** is the share of images whose class stays the same without the path around the "
    "concepts; 1 is best. **CTL** and **ICL** measure leakage: how much more a predicted concept "
    "tells than the true one, of the class and of the other concepts; 0 is best. A hard model's "
    "ICL is on another scale than the others'."
    + " SIS and CTL need classes, so they are left out for a numeric target."
    * data.regression
)
if columns := {column: column.upper() for column in ("sis", "ctl", "icl") if column in table}:
    show_table(findings.score_table(concept_models, columns))
if data.concept_rates is not None:
    say(f"The true concepts allow an accuracy of at most {hcbm.bayes_ceiling(data):.1%}.")

# %% [markdown]
# ## Where do the concepts look?

# %%
run = chosen[0]
attributes, shown = map(list, zip(*audit.varied_concepts(run.schema).items(), strict=True))
examples = [example({explained: run}, data, [column]) for column in shown]
show_figure(
    maps.by_concept(examples, explained),
    "Saliency maps",
    f"For {name(explained)}, and up to four attributes. Brighter pixels matter more. "
    f"IG is Integrated Gradients. {maps.choice_note(*examples)}",
)
if len(shown) > 1:
    likeness = audit.map_likeness(run, data, shown)
    say(
        f"On a few test images, the maps of different concepts (by IG from noise) correlate at "
        f"{likeness['other']:.2f}, and each with an untrained network's at "
        f"{likeness['untrained']:.2f}. The nearer these are to 1, the less a map says about its "
        "concept."
    )
if data.test.regions is None:
    say("The data does not say where its concepts are, so the maps cannot be scored against that.")
elif len(scores := region_scores({explained: run}, data, 4, 16, attributes)):
    say(findings.bullets(maps.reading(scores), maps.masking_reading(scores)))

# %% [markdown]
# ## Can an explanation be faked?
#
# A concept attack changes an image so that its class changes and none of its concepts does. Its
# success rate is a lower bound. For a CBM, a solver can also *prove* an image safe against every
# such attack.

# %%
if attacked.empty:
    say("The attack needs classes, yes-or-no concepts and correct predictions, so it is left out.")
else:
    show_table(
        attacks.exposure_table(attacked),
        f"In percent, with 95% intervals. *Planned* is the attack's success on up to "
        f"{attacked['attacked'].max()} correctly classified test images a run, with no pixel "
        f"changed by more than {255 * settings.epsilon:.3g}/255.",
    )
    say(attacks.zero_gradients(attacked))

# %% [markdown]
# ## The data and the runs
#
# Check that the data was understood as you meant it. `hcbm predict KEY IMAGES` uses a run on new
# images, and `hcbm attack KEY` saves attacked ones.

# %%
show_text(describe(data))
lines = []
for model, run in {model: run for runs in by_seed.values() for model, run in runs.items()}.items():
    lines.append(f"{LOOKS[model].name}: size {run.size or 'all'}, {run.recipe}")
    for row in table[table["model"] == model].itertuples():
        lines.append(f"  seed {row.seed}: {row.key} ({row.status})")
show_text("\n".join([*lines, f"hcbm {hcbm.__version__}"]))
