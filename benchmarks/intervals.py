"""How often the 95% intervals hold a known truth: ``python benchmarks/intervals.py [TRIALS]``.

Each patient has a class and a difficulty, and each image adds noise of its own. A model's score is
normal within each class, so its true recall and AUC are known exactly.
"""

import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from hcbm.analysis import scores
from hcbm.analysis.intervals import across_folds, over_seeds


class Case(NamedTuple):
    patients: int
    images: int = 1  # a patient
    ill: float = 0.4  # the share of the patients
    recall: float = 0.75  # of each class
    shared: float = 0.7  # of a score's variance is its patient's
    uneven: bool = False  # some patients have far more images than the mean, and many have one


CASES = {
    "50 images": Case(50),
    "250 images": Case(250),
    "60 patients, 20 images each": Case(60, images=20),
    "100 patients, 5 images on average": Case(100, images=5, uneven=True),
    "30 patients, 20 images on average": Case(30, images=20, uneven=True),
    "200 images, 4% in one class": Case(200, ill=0.04),
    "100 images, 98% right": Case(100, recall=0.98),
    "100 images, 99.8% right": Case(100, recall=0.998),
    "40 patients, 10 near-copies each, 93% right": Case(40, images=10, recall=0.93, shared=1),
}
GAIN = 0.2  # of a second model, in standard deviations; it shares most of the first one's noise
FEATURES = 20
SEEDS = 0.1  # the standard deviation of what a seed adds to a model's skill


def trial(case: Case, rng: np.random.Generator) -> dict[str, bool]:
    """Whether each interval holds its truth, on one test set."""
    sizes = rng.geometric(1 / case.images, case.patients) if case.uneven else case.images
    groups = np.repeat(np.arange(case.patients), sizes)
    ill = (np.arange(case.patients) < max(2, rng.binomial(case.patients, case.ill)))[groups]
    skill = ndtri(case.recall)

    def noise() -> np.ndarray:
        own = rng.normal(size=len(groups)) * np.sqrt(1 - case.shared)
        return own + rng.normal(size=case.patients)[groups] * np.sqrt(case.shared)

    def measures(skill: float, noise: np.ndarray) -> dict:
        score = np.where(ill, skill, -skill) + noise
        right = (score > 0) == ill
        return {
            "accuracy": scores.share(right, True, groups),
            "recall": scores.share(right, ill, groups),
            "balanced": scores.balanced_accuracy(score > 0, ill, groups),
            "auc": scores.auc(score, ill, groups),
        }

    def truth(name: str, skill: float, spread: float = 0) -> float:
        if name == "auc":
            return ndtr(2 * skill / np.sqrt(2 + 4 * spread**2))
        return ndtr(skill / np.sqrt(1 + spread**2))

    common = noise()
    first, second = measures(skill, common), measures(skill + GAIN, 0.8 * common + 0.6 * noise())
    found = {name: (each.interval(), truth(name, skill)) for name, each in first.items()}
    found["rmse"] = scores.rmse(common, groups).interval(), 1
    for name in ("balanced", "auc"):
        gain = truth(name, skill + GAIN) - truth(name, skill)
        found[f"paired {name}"] = (second[name] - first[name]).interval(), gain
    runs = [measures(rng.normal(skill, SEEDS), 0.8 * common + 0.6 * noise()) for _ in range(3)]
    found["auc, 3 seeds"] = over_seeds([run["auc"] for run in runs]), truth("auc", skill, SEEDS)
    return {name: low <= true <= high for name, ((_, low, high), true) in found.items()}


def folded_trial(images: int, recall: float, rng: np.random.Generator) -> dict[str, bool]:
    """Five folds of a model that learns two classes' means. ``recall`` is the best possible."""
    ill, folds = np.arange(images) % 2 == 1, np.arange(images) % 5
    signs = np.where(ill, 1, -1)
    inputs = rng.normal(size=(images, FEATURES))
    inputs[:, 0] += signs * ndtri(recall)
    weights = np.array([signs[folds != fold] @ inputs[folds != fold] for fold in range(6)])
    skills = ndtri(recall) * weights[:, 0] / np.linalg.norm(weights, axis=1)  # the last saw all
    said, groups = (inputs * weights[folds]).sum(axis=1), np.arange(images)
    _, low, high = across_folds(scores.auc(said, ill, groups, folds), 0.5).interval()
    areas = ndtr(np.sqrt(2) * skills)
    return {
        "the folds' models": low <= areas[:5].mean() <= high,
        "a model of all the images": low <= areas[5] <= high,
    }


def coverage(case: Case, trials: int) -> "pd.Series[float]":
    rng = np.random.default_rng(0)
    return pd.DataFrame([trial(case, rng) for _ in range(trials)]).mean()


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 2000
    table = pd.DataFrame({name: coverage(case, trials) for name, case in CASES.items()}).T
    print((100 * table).round(1).to_string())
    rng = np.random.default_rng(0)
    for images, recall in ((250, 0.75), (60, 0.75), (250, 0.6), (250, 0.5)):
        held = pd.DataFrame([folded_trial(images, recall, rng) for _ in range(trials)]).mean()
        print(f"\nCross-validated AUC, {images} images, at best {recall:.0%} right")
        print((100 * held).round(1).to_string())
