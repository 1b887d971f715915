"""What every data set from a user passes through, whatever its source."""

import warnings
from dataclasses import replace

from hcbm.data.dataset import SYMMETRIES, Dataset
from hcbm.data.labels import check_labels
from hcbm.data.overlap import without_overlap
from hcbm.data.scales import with_one_scale
from hcbm.support.checks import one_of

OVERLAPS = ("remove", "keep")


def checked(data: Dataset, overlap: str = "remove", symmetry: str | None = None) -> Dataset:
    """The data as it is safe to train on. What cannot be made so is refused."""
    data = replace(data, symmetry=one_of("symmetry", symmetry, SYMMETRIES) or data.symmetry)
    if one_of("overlap", overlap, OVERLAPS) == "remove":
        data = without_overlap(data)
    check_labels(data)
    data = with_one_scale(data)
    for warning in data.warnings:
        warnings.warn(warning, stacklevel=3)
    return data
