"""Which rows belong together: those of one subject, and near-copies."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import binom

from hcbm.data.groups import Numbers, linked, numbered
from hcbm.data.images import ImageFiles
from hcbm.data.likeness import compare
from hcbm.sources.tables.clues import Clue, Trust

# The pixels confirm a clue if neighbours share it at these odds against chance, and not by luck.
ODDS, LUCK = 10, 1e-9
WAY_OUT = " ({} would let them part)"


class Together:
    """Sets of rows, which start as the identical files and the groups, and only ever merge."""

    def __init__(
        self, images: ImageFiles, groups: Sequence[str], strata: Numbers, test: NDArray[np.bool_]
    ) -> None:
        self.sets = linked(numbered(images.digests), numbered(groups))
        self.strata, self.test = strata, test  # no row is marked if the test set is to be drawn
        self.nearest, self.copies = (x.numpy() for x in compare(images.thumbnails, images.digests))
        self.reasons: list[str] = []

    def follow(self, clues: Sequence[Clue], paths: Sequence[str]) -> None:
        """Merge what the clues and the pixels join, from the surest sign to the least sure."""
        named = [clue for clue in clues if clue.trust <= Trust.NAMED]
        for clue in sorted(named, key=lambda clue: (clue.trust, -len(set(clue.names)))):
            self._by_clue(clue, numbered(clue.names))
        unnamed = [clue for clue in clues if clue.trust > Trust.NAMED]
        self._by_pixels([c for c in unnamed if c.trust == Trust.LIKELY or not c.in_column])
        self._merge("frames that follow one another", linked(self.sets, pairs=self._frames(paths)))
        self._merge("near-copies", linked(self.sets, pairs=self.copies))
        # Last, since an age looks telling as long as a patient's images count as strangers.
        self._by_pixels([c for c in unnamed if c.trust == Trust.POSSIBLE and c.in_column])

    def names(self, groups: Sequence[str], digests: Sequence[str]) -> tuple[str, ...]:
        """Each row's set, called after a group in it, or else after an image's content."""
        names: dict[int, str] = {}
        for own in (groups, [digest[:16] for digest in digests]):
            for name, number in sorted(zip(own, self.sets.tolist(), strict=True)):
                if name:
                    names.setdefault(number, name)
        return tuple(names[number] for number in self.sets.tolist())

    def _by_pixels(self, clues: Sequence[Clue]) -> None:
        """The clearest clue goes first, and each later one must explain what is left."""
        ranked = [(clue, _ranked(clue.names)) for clue in clues]
        for clue, keys in sorted(ranked, key=lambda pair: -self._odds(pair[1])):
            if clue.trust == Trust.LIKELY:
                self._by_clue(clue, keys)
            elif self._odds(keys) >= ODDS:
                # A clip's number may start again in a given test set.
                crosses = self._odds(keys, across=True) >= ODDS
                self._by_clue(clue, keys if crosses else 2 * keys + self.test)

    def _by_clue(self, clue: Clue, keys: Numbers) -> None:
        # A lesion's number within its patient, or a scanner's, would join nearly everything.
        merged, half = linked(self.sets, keys), len(keys) / 2
        swallows = np.bincount(merged).max() > half >= np.bincount(self.sets).max()
        counts = clue.trust == Trust.NAMED and max(map(len, clue.names)) <= 2
        if not (swallows and (counts or clue.trust > Trust.NAMED)):
            way_out = WAY_OUT.format("ignore=" if clue.in_column else "group=False")
            self._merge(f"the rows that share {clue.where}{way_out}", merged)

    def _merge(self, reason: str, sets: Numbers) -> None:
        if sets.max() < self.sets.max():
            self.sets = sets
            self.reasons.append(reason)

    def _odds(self, keys: Numbers, across: bool = False) -> float:
        """How much likelier than chance an image is to share its key with its nearest stranger.

        ``across`` asks that only of test images, and of their neighbours in the other splits.
        """
        near = self.nearest
        open_to = (near >= 0) & (self.sets[near] != self.sets[:, None])
        if across:
            open_to &= self.test[:, None] & ~self.test[near]
        rows = open_to.any(axis=1).nonzero()[0]
        others = near[rows, open_to[rows].argmax(axis=1)]
        if not (hits := int((keys[rows] == keys[others]).sum())):
            return 0
        # Images of a class look alike anyway, so chance is a draw from the neighbour's class.
        pool = ~self.test if across else np.ones_like(self.test)
        cells = self.strata * (keys.max() + 1)
        counts = pd.Series((cells + keys)[pool]).value_counts()
        itself = pool[rows] & (self.strata[rows] == self.strata[others])
        sharing = counts.reindex(cells[others] + keys[rows], fill_value=0).to_numpy() - itself
        expected = (sharing / (np.bincount(self.strata[pool])[self.strata[others]] - itself)).sum()
        # With a measurement or a frame's number, the next value up or down is nearly as common.
        expected = max(expected, (np.abs(keys[rows] - keys[others]) == 1).sum() / 2)
        if binom.sf(hits - 1, len(rows), expected / len(rows)) > LUCK:
            return 0
        return float(hits / (len(rows) - hits + 1) * (len(rows) - expected) / expected)

    def _frames(self, paths: Sequence[str]) -> Numbers:
        """Pairs of files that follow one another and look alike, if a good share of all do."""
        places = [*map(_place, paths, self.strata.tolist())]
        order = np.array(sorted(range(len(paths)), key=places.__getitem__))
        pairs = np.stack([order[:-1], order[1:]], axis=1)
        pairs = pairs[self.sets[pairs[:, 0]] != self.sets[pairs[:, 1]]]
        near = self.nearest[pairs]
        alike = (near == pairs[:, ::-1, None]).any(axis=2).all(axis=1)
        nearest = (near[:, :, 0] == pairs[:, ::-1]).any(axis=1)
        chance = min(1, 2 * len(np.unique(self.strata)) / len(paths))
        sure = binom.sf(nearest.sum() - 1, len(pairs), chance) < LUCK
        return pairs[alike & sure & (4 * nearest.sum() > len(pairs))]


def _place(path: str, stratum: int) -> tuple[int, str, int, str]:
    return stratum, path.rstrip("0123456789"), len(path), path


def _ranked(names: Sequence[str]) -> Numbers:
    """As ``numbered``, but with 9 next to 10."""
    ranks = {name: rank for rank, name in enumerate(sorted(set(names), key=lambda n: (len(n), n)))}
    return np.array([ranks[name] if name else len(names) + 2 * r for r, name in enumerate(names)])
