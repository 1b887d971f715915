"""Opsahl and Antun's claims about the concept attack."""

from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd

from hcbm.analysis.intervals import Interval, share_difference, share_interval
from hcbm.analysis.verdicts import Claim, Effect
from hcbm.report.claims.measures import by_seed, effect, select
from hcbm.report.style import by_data
from hcbm.studies.tables import recorded

UNPAIRED = "Only counts are recorded, so the interval is not paired by image, and is too wide."
UNSEEN = 8  # levels of 255: the customary budget for a change that is not to be noticed


def on_the_attack() -> Iterator[Claim]:
    runs = recorded("attack_table").runs
    shapes = by_data(runs.assign(rate=runs["success"] / runs["attacked"]))
    birds = {
        f"CUB, {pixels} pixels": [select(rows, method=m).iloc[0] for m in ("masked", "pgd")]
        for pixels, rows in recorded("attack_cub").runs.groupby("pixels")
    }

    rates = {title: by_seed(rows, "rate", method="masked") for title, rows in shapes.items()}
    yield Claim(
        "The attack succeeds on a substantial share of images",
        "§5.3",
        "Algorithm 1's success rate in percent, before rounding to 8 bits.",
        [effect(title, rate, above=10) for title, rate in rates.items()]
        + [
            Effect(
                title,
                _in_points(partial(share_interval, *_counts(masked))),
                _images(masked),
                above=10,
            )
            for title, (masked, _) in birds.items()
        ],
    )
    gains = {t: rates[t] - by_seed(rows, "rate", method="pgd") for t, rows in shapes.items()}
    yield Claim(
        "The attack beats PGD on ConceptShapes",
        "Table 1",
        "Its success rate less PGD's on the same model, in points.",
        [effect(title, gain, above=0) for title, gain in gains.items()],
    )
    yield Claim(
        "The attack beats PGD on CUB",
        "Table 1",
        f"The same, for one model at each resolution. {UNPAIRED}",
        [Effect(t, _difference(*pair), _images(pair[0]), above=0) for t, pair in birds.items()],
    )

    proxy = "Nobody was asked to look. We take the largest change to a pixel, in levels of 255"
    yield Claim(
        "Attacked images look the same as the originals, on ConceptShapes",
        "§3.3",
        f"{proxy}, as a median over the successes.",
        [
            effect(t, by_seed(rows, "change", 1, method="masked"), below=UNSEEN)
            for t, rows in shapes.items()
        ],
    )
    yield Claim(
        "Attacked images look the same as the originals, on CUB",
        "§3.3, Figure 1",
        "The same measure. In place of an interval we give all that the attack's steps can reach.",
        [
            Effect(t, _reach(masked), _images(masked), below=UNSEEN)
            for t, (masked, _) in birds.items()
        ],
    )

    effects = []
    for title, line in by_data(select(recorded("attack_search").runs, stage="line")).items():
        worst, best = (line.sort_values("success").iloc[end] for end in (0, -1))
        effects.append(Effect(title, _difference(best, worst), _images(best), below=5))
    yield Claim(
        "The attack's β hardly matters",
        "appendix C",
        f"The best success rate on the line of β less the worst, in points. {UNPAIRED}",
        effects,
    )


def _images(row: "pd.Series[int]") -> str:
    return f"{row['attacked']} images"


def _reach(row: "pd.Series[float]") -> Callable[[float], Interval]:
    return lambda _: Interval(row["change"], 0, 255 * row["alpha"] * row["steps"])


def _counts(row: "pd.Series[int]") -> tuple[int, int]:
    return int(row["success"]), int(row["attacked"])


def _difference(first: "pd.Series[int]", second: "pd.Series[int]") -> Callable[[float], Interval]:
    return _in_points(partial(share_difference, _counts(first), _counts(second)))


def _in_points(interval: Callable[[float], Interval]) -> Callable[[float], Interval]:
    return lambda level: Interval(*(100 * value for value in interval(level)))
