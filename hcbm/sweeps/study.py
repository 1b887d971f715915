"""One model's Optuna study, with a file for each finished trial.

Optuna's grid samplers lose an interrupted point, and its other samplers depend on the order in
which trials finish. So trials are asked for in rounds of a fixed size, each knowing only the
rounds before it, and a search resumes by replaying its files into a new study in memory.
"""

import copy
import random
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from hcbm.support.files import require_writable
from hcbm.support.memory import keep, recall, warn_of_damage
from hcbm.support.seeds import stream
from hcbm.sweeps.spaces import Space
from hcbm.training.loop import History

ROUND = 6  # each model's trials in one round


@dataclass(frozen=True)
class Finished:
    """A trial's point and validation losses. It holds nothing from the test set."""

    point: dict[str, Any]
    status: str
    losses: list[float]
    key: str | None  # of its run; a pruned trial has none


@dataclass(frozen=True)
class Pruning:
    """Asks the pruner of a copy of the study, and so can travel to a worker."""

    study: optuna.Study
    loss: str

    def __call__(self, history: History) -> bool:
        curve = _best_so_far([row[self.loss] for row in history])
        trial = optuna.trial.create_trial(state=TrialState.RUNNING, intermediate_values=curve)
        return self.study.pruner.prune(self.study, trial)


class Study:
    def __init__(self, space: Space, sampler: str, prune: bool, seed: int, folder: Path) -> None:
        self.space, self.folder, self._seed, self._prune = space, folder, seed, prune
        self.finished: dict[int, Finished] = {}
        self._grid = space.grid() if sampler == "grid" else None
        if self._grid is not None:  # shuffled, so that any first few points are a fair sample
            random.Random(stream(seed, "grid")).shuffle(self._grid)
        pruner = optuna.pruners.MedianPruner(ROUND // 2, n_warmup_steps=space.base.epochs // 5)
        self.optuna = optuna.create_study(direction="minimize", pruner=pruner)

    def ask(self, number: int) -> dict[str, Any]:
        """The next trial's point. If the trial is on disk, it is then in ``finished``."""
        if (stored := self._read(number)) is not None:
            self.finished[number] = stored
            self.optuna.enqueue_trial(stored.point)
        else:
            require_writable(self.folder)
            if self._grid is not None:
                self.optuna.enqueue_trial(self._grid[number])
        seed = stream(self._seed, "trial", number)
        self.optuna.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=ROUND)
        return self.optuna.ask(self.space.axes).params

    def pruning(self) -> Pruning | None:
        return Pruning(copy.deepcopy(self.optuna), self.space.loss) if self._prune else None

    def finish(self, number: int, trial: Finished) -> None:
        keep(self._file(number), asdict(trial))
        self.finished[number] = trial

    def tell(self, number: int) -> None:
        finished = self.finished[number]
        trial = optuna.Trial(self.optuna, number)  # in memory, a trial's id is its number
        if finished.status != "diverged":
            for epoch, loss in _best_so_far(finished.losses).items():
                trial.report(loss, epoch)
        if finished.status == "complete":
            self.optuna.tell(trial, min(finished.losses))
        else:  # TPE ignores a failed trial, but learns to avoid a pruned one
            self.optuna.tell(trial, state=TrialState.PRUNED)

    def _file(self, number: int) -> Path:
        return self.folder / f"trial-{number:05d}.json"

    def _read(self, number: int) -> Finished | None:
        stored = recall(self._file(number))
        try:
            return None if stored is None else Finished(**stored)
        except TypeError:  # format 1 has no checksum
            warn_of_damage(self._file(number))
            return None


def _best_so_far(losses: list[float]) -> dict[int, float]:
    return dict(enumerate(accumulate(losses, min), start=1))
