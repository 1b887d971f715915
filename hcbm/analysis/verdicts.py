"""From intervals to verdicts, allowing for how many there are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hcbm.analysis.intervals import Interval

HOLDS, FAILS, OPEN, UNTESTED = "Holds", "Does not hold", "Inconclusive", "Not tested here"
FALSE_SHARE = 0.05


@dataclass(frozen=True)
class Effect:
    """A measured quantity, which a claim puts between ``above`` and ``below``."""

    title: str
    interval: Callable[[float], Interval]  # at a given level
    basis: str  # what the interval is over, such as "5 seeds"
    above: float = -math.inf
    below: float = math.inf

    def verdict(self, level: float) -> str:
        _, low, high = self.interval(level)
        if self.above < low and high < self.below:
            return HOLDS
        return FAILS if high <= self.above or self.below <= low else OPEN


@dataclass(frozen=True)
class Claim:
    """What a paper says. ``test`` is how it is measured, or why it is not."""

    statement: str
    source: str
    test: str
    effects: Sequence[Effect] = ()

    def verdict(self, level: float) -> str:
        """It holds if every one of its effects does, and fails if any one fails."""
        verdicts = {effect.verdict(level) for effect in self.effects}
        if not verdicts:
            return UNTESTED
        return FAILS if FAILS in verdicts else OPEN if OPEN in verdicts else HOLDS


def adjusted_level(effects: Sequence[Effect]) -> float:
    """Benjamini and Yekutieli's level: 1 - 0.05 R / m, for the most R that it settles of m."""
    for settled in range(len(effects), 0, -1):
        level = 1 - FALSE_SHARE * settled / len(effects)
        if sum(effect.verdict(level) != OPEN for effect in effects) >= settled:
            break
    return level
