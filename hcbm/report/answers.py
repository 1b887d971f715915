"""The book's two questions, answered in a few numbers from the recorded tables."""

from hcbm.report.attacks import rate
from hcbm.report.claims.measures import by_seed, lead, select
from hcbm.report.findings import span
from hcbm.report.style import by_data
from hcbm.studies.replication import FEW
from hcbm.studies.tables import recorded


def on_fewer_images() -> str:
    shapes, birds = (
        recorded("data_efficiency").runs,
        select(recorded("cub").runs, bottleneck="soft"),
    )
    few = select(shapes, size=FEW)
    gain = by_seed(recorded("efficient").runs, model="standard") - by_seed(few, model="standard")
    return (
        "**Do concepts save images?** Averaged over the sweeps, the hybrids lead the standard "
        f"model by {lead(shapes, 'standard').mean():.1f} points on ConceptShapes, and by "
        f"{lead(birds, 'standard').mean():.1f} on CUB. At size {FEW} on ConceptShapes their lead "
        f"is {lead(few, 'standard').mean():.1f} points. The [efficient recipe](efficient.ipynb), "
        f"with no concepts at all, gains {gain.mean():.1f} there."
    )


def on_readable_reasons() -> str:
    joint = select(by_data(recorded("reliance").runs)["21 classes, 5 concepts"], model="joint")
    attacked = select(recorded("attack_models").runs, method="planned")
    soft, hard = select(attacked, model="cbm"), select(attacked, model=("cbm_hard", "hard"))
    return (
        "**Are the concepts the model's reasons?** Where the concepts alone allow "
        f"{joint['ceiling'].iloc[0]:.0%}, a joint CBM on logits [scores](leakage.ipynb) "
        f"{joint['accuracy'].mean():.0%}, so more than they say gets through. Given room for a "
        "large change, the [planned attack](planned.ipynb) alters a soft CBM's class, and none of "
        f"its concepts, on {rate(soft, 'after_rounding').mean:.0%} of the images. Behind a hard "
        f"bottleneck, {span(hard['safe'] / hard['attacked'])} are proved safe from that."
    )
