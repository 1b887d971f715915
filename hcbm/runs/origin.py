"""The data that a stored run was trained on: recognise it, or find it again."""

import warnings
from pathlib import Path
from typing import Any

from hcbm.data.dataset import Dataset
from hcbm.sources.load import load, reopen
from hcbm.store.run import Run


def check_data(run: Run, data: Dataset) -> Dataset:
    """The data to measure the run on: ``data``, as the run read it."""
    if not isinstance(run, Run) or not isinstance(data, Dataset):
        raise TypeError(f"Give a run and its data set, not {run!r:.60} and {data!r:.60}.")
    if data.fingerprint() == run.details["fingerprint"]:
        return data
    if not _redrawn(data, run.details.get("source") or {}):
        raise ValueError(
            f"The run {run.key} was trained on {run.details['data']}, whose images, labels or "
            "splits differ from these."
        )
    message = (
        f"{data.name} was generated with the run's settings, but is not exactly its data. That was "
        "drawn on another processor, which can round a few pixels differently."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return data


def _redrawn(data: Dataset, source: dict[str, Any]) -> bool:
    """Whether ``data`` is just what this processor draws for a call that another one drew."""
    own = data.source or {}
    if "processor" not in own or own["processor"] == source.get("processor"):
        return False
    same_call = own == source | {"processor": own["processor"]}
    return same_call and data.fingerprint() == reopen(own).fingerprint()


def data_of(run: Run, path: str | Path | None = None, **options: Any) -> Dataset:
    """A run's data, made or read again as it was. ``path`` says where it has moved to."""
    source = run.details.get("source")
    if path is not None:
        return load(path, **(source or {}).get("options", {}) | options)
    trained_on = f"The run {run.key} was trained on {run.details['data']}"
    if source is None:
        raise ValueError(f"{trained_on}, and does not say where that is. Give the data.")
    try:
        return reopen(source)
    except FileNotFoundError as error:
        raise ValueError(f"{trained_on}, but {error.strerror} Give the data.") from error
