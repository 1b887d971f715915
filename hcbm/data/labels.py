"""Labels that would be learnt wrongly."""

from hcbm.data.dataset import Dataset


def check_labels(data: Dataset) -> None:
    pass
