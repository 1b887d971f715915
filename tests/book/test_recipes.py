"""The manual's recipes run as they are written."""

import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PAGE = Path(__file__).parents[2] / "book" / "manual" / "recipes.md"


@pytest.mark.slow
def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {"__name__": "__main__"}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        exec(code, made)
    run = made["run"]

    assert made["table"]["key"].nunique() == 12
    assert Path("accuracy.pdf").read_bytes().startswith(b"%PDF")
    logged = EventAccumulator("logs/cbm_res").Reload().Scalars("val_loss")
    assert [event.value for event in logged] == pytest.approx(run.history["val_loss"].tolist())

    images, labels = made["data"].test.images(slice(8)), made["data"].test.targets[:8]
    change = (made["patch"](run.model, images.clone(), labels, 1) - images).abs()
    assert change[..., :16, :16].sum() == pytest.approx(change.sum().item())
    assert change.max() > 0.5
    assert made["robust"].metrics["accuracy"] > run.metrics["accuracy"] / 2 > 0.1
