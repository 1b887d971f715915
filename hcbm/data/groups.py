"""Sets of images that belong together, as a number for each image."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hcbm.data.dataset import Split

Numbers = NDArray[np.int64]


def numbered(names: Sequence[str]) -> Numbers:
    """One number for the rows that have one name. A row with a blank has a number to itself."""
    cells = np.asarray(names, dtype=object)
    return np.where(cells == "", len(cells) + np.arange(len(cells)), pd.factorize(cells)[0])


def linked(*keys: Numbers, pairs: ArrayLike = ()) -> Numbers:
    """A number for each set of rows that shared keys, or pairs of rows, join together."""
    total, edges = len(keys[0]), [np.asarray(pairs, dtype=np.int64).reshape(-1, 2).T]
    for key in keys:
        _, first, own = np.unique(key, return_index=True, return_inverse=True)
        edges.append(np.stack([np.arange(total), first[own]]))
    rows, others = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(len(rows)), (rows, others)), shape=(total, total))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def groups_of(*splits: Split) -> Numbers:
    """A number for each image, which it shares with its group and with identical images."""
    digests = [digest for split in splits for digest in split.digests()]
    names = [name for split in splits for name in split.groups or [""] * len(split)]
    return linked(numbered(digests), numbered(names))
