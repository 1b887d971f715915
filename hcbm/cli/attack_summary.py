"""A saved attack, in a few lines for a terminal."""

import pandas as pd

from hcbm.analysis.intervals import share_interval
from hcbm.attacks.certify import ATTACKABLE, SAFE, UNKNOWN


def summary(table: pd.DataFrame) -> str:
    saved = table["file"].notna()
    lines = [f"Attacked {len(table)} correctly classified test images."]
    for title, hits in (("Fooled", table["outcome"] == "success"), ("As PNG files", saved)):
        mean, low, high = share_interval(int(hits.sum()), len(table))
        lines.append(f"{title}: {hits.sum()} ({mean:.1%}; 95% interval {low:.0%} to {high:.0%})")
    if saved.any():
        lines.append(
            f"Median change to a pixel, at most: {table['change'][saved].median():.3g}/255"
        )
    failures = table.loc[table["outcome"] != "success", "outcome"].value_counts()
    if len(failures):
        counts = (f"{count} {str(name).replace('_', ' ')}" for name, count in failures.items())
        lines.append(f"Failures: {', '.join(counts)}")
    if stuck := table["zero_gradient"].sum():
        lines.append(
            f"The gradient was zero for {stuck} images, which does not show them to be safe."
        )
    if "certificate" in table:
        verdicts = (f"{(table['certificate'] == v).sum()} {v}" for v in (SAFE, ATTACKABLE, UNKNOWN))
        lines.append(f"Against any concept attack, at any epsilon: {', '.join(verdicts)}")
    return "\n".join(lines)
