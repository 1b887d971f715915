"""Gather the claims, and put them and their verdicts into words."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from hcbm.analysis.verdicts import FAILS, HOLDS, OPEN, UNTESTED, Claim, Effect, adjusted_level
from hcbm.report.claims import attack, bottlenecks, efficient, hybrids
from hcbm.report.page import say, show_table

MARKS = {HOLDS: "✓", FAILS: "✗", OPEN: "?", UNTESTED: "–"}


def all_claims() -> dict[str, list[Claim]]:
    return {
        "accuracy": [*hybrids.on_accuracy()],
        "variations": [*hybrids.on_variations()],
        "concepts": [*hybrids.on_concepts()],
        "attack": [*attack.on_the_attack()],
        "bottleneck": [*bottlenecks.on_the_bottleneck(), *bottlenecks.on_the_use_of_concepts()],
        "saliency": [*bottlenecks.on_saliency()],
        "efficient": [*efficient.on_less_data()],
    }


def effects_of(claims: Mapping[str, Sequence[Claim]]) -> list[Effect]:
    return [effect for group in claims.values() for claim in group for effect in claim.effects]


def common_level(claims: Mapping[str, Sequence[Claim]]) -> float:
    return adjusted_level(effects_of(claims))


def count(claims: Iterable[Claim], level: float) -> str:
    counts = Counter(claim.verdict(level) for claim in claims)
    parts = (f"*{verdict.lower()}*, {counts[verdict]}" for verdict in MARKS if counts[verdict])
    return f"The verdicts on {counts.total()} claims: {'; '.join(parts)}."


def overview(claims: Iterable[Claim], level: float) -> pd.DataFrame:
    return pd.DataFrame(
        {"Claim": claim.statement, "Verdict": _marked(claim.verdict(level))} for claim in claims
    )


def show_claims(claims: Iterable[Claim], level: float) -> None:
    for claim in claims:
        verdict = _marked(claim.verdict(level))
        say(f"**{claim.statement}** ({claim.source}). **{verdict}.** {claim.test}")
        if claim.effects:
            show_table(pd.DataFrame(_row(effect, level) for effect in claim.effects))


def _row(effect: Effect, level: float) -> dict[str, str]:
    mean, low, high = effect.interval(level)
    limits = {"above": effect.above, "below": effect.below}
    needs = " and ".join(f"{word} {at:g}" for word, at in limits.items() if math.isfinite(at))
    return {
        "Case": effect.title,
        "Effect": _number(mean),
        "Interval": "none" if math.isnan(low) else f"{_number(low)} to {_number(high)}",
        "Over": effect.basis,
        "The claim needs": needs.replace("-", "−"),
        "Verdict": _marked(effect.verdict(level)),
    }


def _number(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:.{2 if abs(value) < 1 else 1}f}".replace("-", "−")


def _marked(verdict: str) -> str:
    return f"{MARKS[verdict]}\N{NO-BREAK SPACE}{verdict}"
