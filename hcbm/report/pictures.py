"""Figures made of images: samples and attacks."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from hcbm.data.dataset import Dataset
from hcbm.report.style import ACCENT, MUTED, canvas
from hcbm.runs.attacks import StoredAttack


def gallery(images: Tensor, titles: Sequence[str], columns: int = 5) -> Figure:
    rows = -(-len(images) // columns)
    figure, axes = canvas(7.6, rows * (7.6 / columns + 0.22), rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.axis("off")
    for ax, image, title in zip(axes.flat, images, titles, strict=False):
        draw(ax, image)
        ax.set_title(title, fontsize=8.5)
    return figure


def one_of_each_class(data: Dataset, most: int = 21, size: int | None = None) -> Figure:
    labels = data.train.targets.unique()[:most].tolist()
    rows = [int((data.train.targets == label).nonzero()[0]) for label in labels]
    return gallery(data.train.images(rows, size), [data.class_names[label] for label in labels])


def attack_example(attack: StoredAttack) -> Figure | None:
    """A typical success beside its original, with the model's concepts for the two."""
    if (pair := attack.typical()) is None:
        return None
    output, data = attack.run.model(pair), attack.data
    figure, axes = canvas(7.6, 2.3, 1, 4, width_ratios=[1, 1, 1, 1.25])
    change = pair[1] - pair[0]
    largest = float(change.abs().max())
    before, after = (data.class_names[index] for index in output.target.argmax(dim=1).tolist())
    panels = {
        f"Original:\n{before}": pair[0],
        f"Change, stretched\n(at most {255 * largest:.0f}/255)": 0.5 + change / (2 * largest),
        f"Attacked:\n{after}": pair[1],
    }
    for ax, (title, image) in zip(axes, panels.items(), strict=False):
        draw(ax, image)
        ax.set_title(title, fontsize=9)
    ax, (original, attacked) = axes[3], output.concepts.detach().sigmoid().numpy()
    ax.axvline(0.5, color=MUTED, ls=":")
    ax.hlines(data.concept_names, original, attacked, color=MUTED, lw=1)
    ax.plot(original, data.concept_names, "o", color="#333333", mfc="white", label="Original")
    ax.plot(attacked, data.concept_names, "x", color=ACCENT, label="Attacked")
    ax.set(xlabel="Concept probability", xlim=(-0.08, 1.08), ylim=(len(original) - 0.5, -0.5))
    ax.legend(
        loc="lower right", bbox_to_anchor=(1.05, 1), ncols=2, handletextpad=0, columnspacing=0.5
    )
    return figure


def draw(ax: Axes, image: Tensor) -> None:
    ax.imshow(image.detach().permute(1, 2, 0).clamp(0, 1).numpy(), interpolation="nearest")
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
