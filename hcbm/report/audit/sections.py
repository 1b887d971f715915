"""The audit's report, section by section. It is made to be passed on.

So it names classes and attributes, and nothing else of the user's: no image, path or file name,
and none of the reader's notes or warnings, which quote the table. Those go in ``examples``.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hcbm.analysis.metrics import bayes_ceiling
from hcbm.data.dataset import Dataset
from hcbm.report import attacks, maps, plots
from hcbm.report.audit import advice, figures, measures
from hcbm.report.findings import completed, estimate, score_table, seeds_note
from hcbm.report.page import bullets, save_tables, say, show_figure, show_table, show_text
from hcbm.report.style import name
from hcbm.runs.regions import locality
from hcbm.store.run import Run
from hcbm.support.text import plain
from hcbm.support.version import __version__
from hcbm.training.recipe import Recipe

FEW = 20  # validation images of a class
SCORES = {"rmse": "RMSE", "accuracy": "accuracy (%)", "balanced_accuracy": "balanced accuracy (%)"}


@dataclass(frozen=True, eq=False)
class Audit:
    data: Dataset
    named: measures.Named
    table: pd.DataFrame  # a row a run
    attacked: pd.DataFrame
    note: str  # on how the runs were trained

    def show(self) -> None:
        save_tables(runs=self.table, attacks=self.attacked)
        best, explained = advice.choose(self.table)
        errors = measures.concept_errors(self.runs_of(explained), self.data)
        self.opening(errors)
        self.predictions()
        if not self.data.regression:
            self.classes(best, explained)
        self.concepts(explained, errors)
        self.reliance()
        if not self.data.features:
            self.saliency(explained)
        self.attacks()
        self.keys()

    def runs_of(self, model: str) -> list[Run]:
        return [run for title, run in self.named if title == model and run.status == "complete"]

    def opening(self, errors: pd.DataFrame) -> None:
        data, table = self.data, self.table
        say(
            f"The data has {len(data.train):,} training, {len(data.val):,} validation and "
            f"{len(data.test):,} test images. This report names its classes and attributes, and "
            "holds none of its images, identifiers or paths. Those are on a second page."
        )
        if data.warnings:
            say(f"The second page has the warnings from reading the data ({len(data.warnings)}).")
        seen = {*data.train.digests(), *data.val.digests()}
        if copies := sum(content in seen for content in data.test.digests()):
            say(
                f"**{copies:,} of the test images are copies of training or validation images,** "
                "which flatters the scores. The second page lists them."
            )
        if data.uneven:
            say(
                "The classes are uneven, so models are chosen by **balanced accuracy**: the mean, "
                "over the classes, of the share of a class's images that are found."
            )
            counts = data.val.targets.bincount(minlength=len(data.class_names))
            if (fewest := int(counts.min())) < FEW:
                rarest = plain(data.class_names[counts.argmin()])
                say(f"*{rarest}* has only {fewest} validation images, so that choice is rough.")
        bullets(
            *advice.on_models(table, data, measures.guessing(data)),
            *advice.on_short_lists(table, data),
            advice.on_concepts(table, errors),
            *advice.on_reliance(table, data.regression),
            *advice.on_leakage(table, data),
            *advice.on_attacks(table, data, self.attacked),
        )
        if table["size"].nunique() > 1:
            say(
                "**These runs learned from different numbers of images,** which is not a fair test."
            )
        if table["model"].str.contains(" #").any():
            say("A name with a number is another model of one kind. The last section lists them.")
        covered = "A range in brackets is a 95% interval that allows for the luck of the test set"
        covered += " and, with several seeds, of training. One with ± allows only for training."
        say(f"{seeds_note(table).replace(', with 95% intervals', '')} {covered} {self.note}")

    def predictions(self) -> None:
        say(
            "## Predictions\n\nA **CBM** predicts the concepts, and then the target from those "
            "alone. An *independent* one learns that second step from the true concepts, and a "
            "*hard* one decides from its concepts as they are shown, not from their probabilities. "
            "A **hybrid**, such as CBM-Res, CBM-Skip or the SCM, predicts the concepts but also "
            "has a path around them. With a **short list**, the shown concepts name a few classes, "
            "and the hybrid may choose only among those. The **standard** model has no concepts."
        )
        data, metric = self.data, measures.main_metric(self.data)
        title = SCORES[metric]
        figure = plots.scores_by_run(self.table, {metric: f"Test {title}"})
        show_figure(figure, "Scores", "A small dot is one seed. A bar allows only for training.")
        columns = {"val_score": f"Validation {title}"}
        columns |= {"rmse": "Test RMSE"} if data.regression else {"auc": "AUC", "ece": "ECE"}
        scores = score_table(done := completed(self.table), columns)
        for each in () if data.regression else dict.fromkeys(["accuracy", metric]):
            models = done.groupby("model", sort=False)
            cells = [advice.percent(advice.interval(runs, data, each)) for _, runs in models]
            scores.insert(2, f"Test {each.replace('_', ' ')}", cells)
        show_table(scores)
        if not data.regression:
            say(
                "**AUC** is the chance that an image of a class gets a higher probability for "
                "it than another image does; 0.5 is guessing. **ECE** is the mean gap between a "
                "model's confidence and how often it is right; 0 is best. Both are test scores."
            )

    def classes(self, best: str, explained: str) -> None:
        say("## Which classes are missed?\n\nA class's *recall* is the share of it that is found.")
        data, count = self.data, len(self.data.class_names)
        rows = pd.DataFrame({"Class": data.class_names})
        for title, split in (("Training", data.train), ("Test", data.test)):
            images = split.targets.bincount(minlength=count).tolist()
            rows[f"{title} images"] = [f"{n:,} ({n / len(split):.1%})" for n in images]
        for model in dict.fromkeys([best, explained]):
            found = advice.class_recalls(completed(self.table, model), data)
            cells = {each: advice.percent(recall) for each, recall in found.items()}
            rows[f"Recall of {model}"] = rows["Class"].map(cells).fillna("–")
        show_table(rows)
        caption = f"For {name(best)}. A number counts test images, as a mean over the seeds."
        show_figure(figures.confusion(self.runs_of(best), data), "Confusion matrix", caption)

    def concepts(self, explained: str, errors: pd.DataFrame) -> None:
        say(
            "## Are the concepts right?\n\nAn attribute is *shown* as its likeliest value. "
            "*Guessing* gives every image the training set's commonest value, or its mean."
        )
        guess, table = measures.guessing(self.data), self.table
        titles = {
            "shown_right": "Attributes shown rightly (%)",
            "spoilt": "Images with a wrong one (%)",
            "concept_rmse": "Concept RMSE (SDs)",
        }
        scores = pd.concat(
            [table[table["explains"]], pd.DataFrame([guess | {"model": "Guessing"}])]
        )
        show_table(score_table(scores, {c: title for c, title in titles.items() if c in guess}))
        rows = [
            {"Attribute": row["attribute"]}
            | {
                title: f"{value:.2f} SDs" if row["numeric"] else f"{estimate([value])}%"
                for title, value in ((explained, row["error"]), ("Guessing", row["guess"]))
            }
            for row in errors.dropna().to_dict("records")
        ]
        show_table(pd.DataFrame(rows), "For each attribute, the error on the test images:")

    def reliance(self) -> None:
        say(
            "## Do the predictions rest on the concepts?\n\nWe replace more and more of the "
            "predicted concepts with the true ones. A model whose error does not fall cannot be "
            "corrected by a person. If the true concepts do not settle the target, the error of a "
            "model that relies on them can rise."
        )
        show_figure(
            plots.intervention_curves(self.table, "Attributes"),
            "Error against the number of corrections",
            "Means over seeds, for each order of correction. Hybrids are dashed.",
        )
        say(
            "**SIS** is the share of images whose class stays the same without the path around the "
            "concepts; 1 is best. **CTL** and **ICL** measure leakage: how much more a predicted "
            "concept tells than the true one, of the class and of the other concepts; 0 is best. A "
            "hard model's ICL is on another scale than the others'."
            + " SIS and CTL need classes, so they are left out for a numeric target."
            * self.data.regression
        )
        if columns := {c: c.upper() for c in ("sis", "ctl", "icl") if c in self.table}:
            show_table(score_table(self.table[self.table["explains"]], columns))
        if self.data.concept_rates is not None:
            say(f"The true concepts allow an accuracy of at most {bayes_ceiling(self.data):.1%}.")

    def saliency(self, model: str) -> None:
        say(f"## Where do the concepts look?\n\nThe second page has maps for {name(model)}.")
        run, data = self.runs_of(model)[0], self.data
        varied = measures.varied_concepts(run.schema)
        if len(varied) > 1:
            likeness = measures.map_likeness(run, data, list(varied.values()))
            say(
                "On a few test images, the maps of different concepts (by Integrated Gradients) "
                f"correlate at {likeness['other']:.2f}, and each with an untrained network's at "
                f"{likeness['untrained']:.2f}. The nearer these are to 1, the less a map says "
                "about its concept."
            )
        if data.test.regions is None:
            say("The data does not say where its concepts are, so the maps cannot be scored.")
        elif len(scores := locality({model: run}, data, 4, steps=16, attributes=list(varied))):
            bullets(maps.reading(scores), maps.masking_reading(scores))

    def attacks(self) -> None:
        say(
            "## Can an explanation be faked?\n\nA concept attack changes an image so that its "
            "class changes and none of its shown concepts does. Its success rate is a lower bound. "
            "For a CBM, a solver can also *prove* an image safe against every such attack. A short "
            "list of one class is such a proof too."
        )
        if (attacked := self.attacked).empty:
            say(
                "The attack is left out. It needs images, classes, some right predictions, and no "
                "concept that is a number."
            )
            return
        show_table(
            attacks.exposure_table(attacked),
            "In percent, with 95% intervals. *Planned* is the attack's success on up to "
            f"{attacked['attacked'].max()} correctly classified test images a run, with no pixel "
            f"changed by more than {255 * attacked['epsilon'].max():.3g}/255.",
        )
        say(attacks.zero_gradients(attacked))

    def keys(self) -> None:
        say(
            "## The runs\n\n`hcbm predict KEY IMAGES` uses a run on new images, `hcbm explain KEY "
            "IMAGE` explains one, and `hcbm attack KEY` saves attacked ones."
        )
        lines = []
        for model, last in dict(self.named).items():
            lines.append(f"{model}: size {last.size or 'all'}, {_without_paths(last.recipe)}")
            runs = [run for title, run in self.named if title == model]
            lines += [f"  seed {run.seed}: {run.key} ({run.status})" for run in runs]
        show_text("\n".join([*lines, f"hcbm {__version__}"]))


def _without_paths(recipe: Recipe) -> str:
    """Its text, but for the fields in which a user may have put a path."""
    text, fields = str(recipe), recipe.to_json()
    backbone = str(fields["backbone"])
    published = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", backbone) and not Path(backbone).exists()
    for field in ("options", "weights") if published else ("options", "weights", "backbone"):
        text = text.replace(f"{field}={fields[field]}", f"{field}=…")
    return text
