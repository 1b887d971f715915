"""One scale for a data set's deep and float images."""

from hcbm.data.dataset import Dataset


def with_one_scale(data: Dataset) -> Dataset:
    return data
