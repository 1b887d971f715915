"""The validation split and the class-level concepts of Koh et al. (2020)."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hcbm.data.dataset import SPLITS
from hcbm.sources.pickles import read_records

MIN_CLASSES = 10  # an attribute is kept if at least this many classes have it
PICKLE_FOLDERS = ("CUB_processed/class_attr_data_10", "class_attr_data_10")


def _numbers(name: str) -> list[int]:
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [int(word) for line in lines if not line.startswith("#") for word in line.split()]


ATTRIBUTES = _numbers("koh_attribute_indices.txt")  # the 112 of the 312, counted from 0
VALIDATION_IDS = _numbers("koh_validation_ids.txt")  # held out of the official training images


def assign_splits(photos: pd.DataFrame) -> NDArray[np.str_]:
    """The name of each image's split."""
    held_out = np.where(photos.index.isin(VALIDATION_IDS), "val", "train")
    return np.where(photos["training"], held_out, "test")


def vote(codes: NDArray[np.uint8], photos: pd.DataFrame) -> tuple[NDArray[np.bool_], list[int]]:
    """Give each image its class's majority; also return the attributes common enough to keep."""
    ballots = pd.DataFrame(np.array([0, 1, -1, 1])[codes], photos["species"])  # unseen no abstains
    voters = ballots[assign_splits(photos) == "train"]
    majority = voters.groupby("species").sum() >= 0  # a tie is a yes
    kept = np.flatnonzero(majority.sum() >= MIN_CLASSES).tolist()
    return majority.reindex(ballots.index, fill_value=False).to_numpy()[:, kept], kept


def find_pickles(folders: list[Path]) -> Path | None:
    places = (folder / name for folder in folders for name in PICKLE_FOLDERS)
    return next((place for place in places if any(place.glob("*.pkl"))), None)


def read_pickles(
    folder: Path, root: Path, photos: pd.DataFrame
) -> tuple[NDArray[np.str_], NDArray[np.bool_]]:
    """Each image's split (empty if no pickle lists it) and its 112 concepts."""
    rows = {path: row for row, path in enumerate(photos["path"])}
    splits, labels = [""] * len(photos), (photos["species"] - 1).tolist()
    concepts = np.zeros((len(photos), len(ATTRIBUTES)), dtype=bool)
    for split in SPLITS:
        for record in read_records(folder / f"{split}.pkl", root / "images"):
            row, name = rows.get(record.path), record.path.name
            if row is None:
                problem = f"{name} is not in {root / 'images.txt'}"
            elif splits[row]:
                problem = f"{name} is already in {splits[row]}.pkl"
            elif record.label != labels[row]:
                problem = f"class_label must be {labels[row]}, not {record.label}"
            elif len(record.concepts) != concepts.shape[1]:
                problem = f"there are {len(record.concepts)} concepts, not {concepts.shape[1]}"
            else:
                splits[row], concepts[row] = split, record.concepts
                continue
            raise ValueError(f"{record.origin}: {problem}.")
    return np.array(splits), concepts
