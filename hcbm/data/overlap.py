"""Keep the test set's copies and subjects out of the other splits."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hcbm.data.dataset import Dataset
from hcbm.data.groups import Numbers, groups_of, linked
from hcbm.data.likeness import compare, thumbnails

TOGETHER = "Kept together:"  # begins a reader's note on what made its groups
NOTABLE = 0.01  # of the training and validation images: to lose more draws a warning


def without_overlap(data: Dataset) -> Dataset:
    """The same test set, and of the other images those that share nothing with it."""
    sets = np.split(inseparable(data), np.cumsum([len(data.train), len(data.val)]))
    train, val = (torch.from_numpy(~np.isin(own, sets[2])) for own in sets[:2])
    notes, warnings = list(data.notes), list(data.warnings)
    if shared := np.isin(sets[1][val.numpy()], sets[0]).sum():
        notes.append(f"Validation images with a copy or a subject in training: {shared:,}.")
    if train.all() and val.all():
        return replace(data, notes=notes)

    lost = int((~train).sum()), int((~val).sum())
    found = (
        f"{lost[0]:,} of {len(train):,} training and {lost[1]:,} of {len(val):,} validation images "
        "are copies of test images, or show their subjects"
    )
    splits: dict[str, Any] = {"train": data.train.take(train.nonzero()[:, 0])}
    splits["val"] = data.val.take(val.nonzero()[:, 0])
    empty = [f"the {name} split" for name, split in splits.items() if not len(split)]
    if not data.regression:
        gone = set(data.train.targets.tolist()) - set(splits["train"].targets.tolist())
        empty += [f"training on the class {data.class_names[target]!r}" for target in sorted(gone)]
    causes = "".join(f" {note}" for note in notes if note.startswith(TOGETHER))
    if empty:
        raise ValueError(
            f"{found}. Without them no image is left for {empty[0]}.{causes} Give a test set of "
            'other images and subjects, or overlap="keep" to accept scores that are too high.'
        )
    message = f'{found}, so they are left out. To compare with a paper, give overlap="keep".'
    notes.append(message)
    if sum(lost) > NOTABLE * (len(train) + len(val)):
        warnings.append(message + causes)
    return replace(data, **splits, notes=notes, warnings=warnings)


def inseparable(data: Dataset) -> Numbers:
    """The same with near-copies, which a reader that gives groups has judged already."""
    splits = data.splits.values()
    if data.features is not None or all(split.groups for split in splits):
        return groups_of(*splits)
    digests = [digest for split in splits for digest in split.digests()]
    small = torch.cat([thumbnails(split.pixels) for split in splits])
    return linked(groups_of(*splits), pairs=compare(small, digests).copies)
