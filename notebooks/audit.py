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
backbone = None  # a pretrained model, frozen; by default the small network, from scratch
weights = None  # a file that holds the backbone's weights
size = None  # training and validation images a class; by default all
seeds = None  # a count or a list; by default 3, or 1 with folds
epochs = None  # the most; by default, fewer for more images
fields = None  # any others of hcbm.Recipe, such as {sensitivity: {malignant: 0.9}}
folds = None  # by default 5 if the test split is small; 1 keeps the data's own splits
workers = None  # by default one a core, or one a GPU
images = None  # to attack, for each model
epsilon = "8/255"  # the most that the attack may change a pixel
device = None  # cpu or cuda; by default a GPU when there is one
out = None  # a folder for this chapter's tables and figures

# %%
import hcbm
from hcbm.book.parameters import read_parameters

unset = {"quick": {"size": None, "epochs": None, "seeds": None}}
settings = read_parameters(
    "audit", "quick", unset, path=path, load=load, runs=runs, backbone=backbone, weights=weights,
    size=size, seeds=seeds, epochs=epochs, fields=fields, folds=folds, workers=workers,
    images=images, epsilon=epsilon, device=device, out=out,
)  # fmt: skip
if settings.load and not settings.path:
    raise ValueError("load needs a path to load.")

# %%
stored, options = [hcbm.load_run(run) for run in settings.runs or []], settings.load or {}
if stored:  # their data has moved, or else the audit finds it
    options = (stored[0].details.get("source") or {}).get("options", {}) | options
if settings.path:
    data = hcbm.load(settings.path, **options)
else:
    data = None if stored else hcbm.concept_shapes()

# %%
names = "backbone", "weights", "size", "seeds", "epochs", "folds", "workers", "images", "epsilon"
given = {name: getattr(settings, name) for name in names}
hcbm.audit(data, stored or None, **given | (settings.fields or {}))
