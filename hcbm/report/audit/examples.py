"""The audit's second page: all that shows the user's images, or quotes their files."""

from hcbm.report import maps
from hcbm.report.audit import advice, figures, measures
from hcbm.report.audit.sections import Audit
from hcbm.report.page import say, show_figure, show_text
from hcbm.report.style import name
from hcbm.sources.inspection import describe


def show_examples(audit: Audit) -> None:
    say(
        "## The second page: examples and details\n\n**This page holds images from your data, "
        "and may quote its paths, file names and cells, such as patients' names.** Pass it on only "
        "to those who may see the data."
    )
    data, (best, explained) = audit.data, advice.choose(audit.table)
    if not data.features:
        model = best if audit.runs_of(best)[0].recipe.kind.has_concepts else explained
        show_figure(
            figures.examples(audit.runs_of(model)[0], data),
            "Some of the test images",
            f"As {name(model)} sees them: right above, and wrong below. Under each are the "
            "attributes that weigh most on its answer. A cross marks a wrong one.",
        )
        run = audit.runs_of(explained)[0]
        columns = measures.varied_concepts(run.schema).values()
        examples = [maps.example({explained: run}, data, [column]) for column in columns]
        show_figure(
            maps.by_concept(examples, explained),
            "Saliency maps",
            f"For {name(explained)}, and up to four attributes. Brighter pixels matter more. "
            f"IG is Integrated Gradients. {maps.choice_note(*examples)}",
        )
    say("## The data and the recipes\n\nCheck that the data was understood as you meant it.")
    show_text(describe(data))
    show_text("\n".join(f"{model}: {run.recipe}" for model, run in dict(audit.named).items()))
