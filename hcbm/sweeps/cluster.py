"""Run groups of jobs on Dask. Data goes out and results come back over its own connections."""

import logging
import pickle
import queue
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import dask
import torch
from distributed import Client, Future, LocalCluster

from hcbm.support.version import __version__
from hcbm.sweeps import worker
from hcbm.sweeps.local import LocalWorkers
from hcbm.training.assembly import recipe_code
from hcbm.training.loop import Job, Trained
from hcbm.training.problem import Problem

CHUNK = 32 * 2**20  # bytes a message
PATIENCE = 30  # seconds with no worker, before the user is told
Task = tuple[Problem, Sequence[Job]]


class Cluster:
    """A connection to ``scheduler``, or else to new local workers. ``cleanup`` ends it."""

    def __init__(
        self, cleanup: ExitStack, scheduler: Any, device: torch.device | str | None
    ) -> None:
        self._device = None if device is None else str(device)
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hcbm-")))
        self._parcels: dict[str, Problem] = {}
        self._local: LocalWorkers | None = None
        self._last_worker = time.monotonic()
        self._warned: set[str] = set()
        if scheduler is None:
            address = cleanup.enter_context(self._local_scheduler()).scheduler_address
            self._client = cleanup.enter_context(Client(address, set_as_default=False))
            self._local = LocalWorkers(address, torch.device(device or "cpu"), self._scratch)
            cleanup.callback(self._local.close)
        else:
            borrowed = isinstance(scheduler, Client)
            self._client = scheduler if borrowed else cleanup.enter_context(_connect(scheduler))
            cleanup.callback(self._discard)

    def run(
        self, tasks: Sequence[Task], workers: int
    ) -> Iterator[tuple[int, list[Trained] | BaseException]]:
        """Each task's number and its results or error, as they finish. They start in order."""
        if self._local is not None:
            self._local.grow(workers)
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        pending = {}
        try:
            for number, (problem, jobs) in enumerate(tasks):
                code = recipe_code(jobs[0].recipe, problem.backbone)
                with _by_value(code.modules):
                    work = self._parcel(problem), cloudpickle.dumps((jobs, code.edited))
                arguments = *work, self._device, __version__
                future = self._client.submit(
                    worker.train_parcel, *arguments, pure=False, priority=-number
                )
                pending[future] = number
                future.add_done_callback(finished.put)
            while pending:
                self._look_after_workers()
                try:
                    future = finished.get(timeout=0.5)
                except queue.Empty:
                    continue
                try:
                    outcome = future.result(timeout=60)
                except Exception as error:
                    if future.status in ("pending", "lost"):  # its worker died holding the result
                        future.add_done_callback(finished.put)
                        continue
                    outcome = error
                if self._local is not None:
                    self._local.deaths = 0
                future.release()
                yield pending.pop(future), outcome
        finally:
            for future in pending:
                future.release()

    def _local_scheduler(self) -> LocalCluster:
        with dask.config.set({"distributed.scheduler.worker-saturation": 1.0}):
            return LocalCluster(
                n_workers=0,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # None would still open a port, on every interface
                silence_logs=logging.CRITICAL,
                scheduler_kwargs={"dashboard": False},
            )

    def _parcel(self, problem: Problem) -> str:
        """Write a problem to a file once. Local workers get its path, and others its name."""
        name = next((name for name, known in self._parcels.items() if known is problem), None)
        if name is None:
            name = f"hcbm-{uuid.uuid4().hex}"
            content = problem if self._local is not None else problem.packed()
            try:
                torch.save(content, self._scratch / name, cloudpickle, pickle_protocol=5)
            except (OSError, RuntimeError) as error:
                raise OSError(
                    f"Cannot write the workers' data to {self._scratch.parent}: is the disk full? "
                    "TMPDIR chooses another folder."
                ) from error
            self._parcels[name] = problem
        return name if self._local is None else str(self._scratch / name)

    def _look_after_workers(self) -> None:
        if self._local is not None:
            self._local.replace_dead()
            return
        if self._client.status != "running":
            raise ConnectionError("The scheduler has gone. Finished runs are stored; run again.")
        self._check_workers()
        needs = self._client.run(worker.lacking, list(self._parcels), on_error="ignore")
        for address, names in needs.items():
            for name in names:
                self._send(name, address)

    def _check_workers(self) -> None:
        if threads := self._client.nthreads():
            self._last_worker = time.monotonic()
            if max(threads.values()) > 1:
                self._warn_once(
                    "A worker has several threads, but trains one run at a time. Start more "
                    "workers with --nthreads 1; in dask-jobqueue, make processes equal to cores."
                )
        elif time.monotonic() - self._last_worker >= PATIENCE:
            self._warn_once(
                f"No worker has arrived in {PATIENCE} seconds; still waiting. The jobs may be "
                "queued (see squeue), or may have failed to start (see their logs, slurm-*.out)."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, 2)

    def _send(self, name: str, address: str) -> None:
        path = self._scratch / name
        length = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, length, CHUNK):
                message = name, offset, file.read(CHUNK), offset + CHUNK >= length
                try:
                    self._client.run(worker.receive, *message, workers=[address])
                except OSError as error:
                    if error.errno is None or isinstance(error, ConnectionError):  # it has gone
                        return
                    raise OSError(f"The worker {address} cannot store the data: {error}") from error

    def _discard(self) -> None:
        with suppress(Exception):  # the cluster may have gone, and must not hide why
            self._client.run(worker.discard, list(self._parcels), on_error="ignore")


@contextmanager
def _by_value(names: Iterable[str]) -> Iterator[None]:
    """Send a user's classes themselves. A worker may lack their file, or find it edited."""
    new = set(names) & sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as undo:
        for module in (sys.modules[name] for name in new):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            yield
        except (TypeError, pickle.PicklingError) as error:
            advice = "Keep that out of the model, or give workers=1."
            raise ValueError(f"The model cannot be sent to workers: {error}. {advice}") from error


def _connect(scheduler: Any) -> Client:
    try:
        return Client(scheduler, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ConnectionError(f"No Dask scheduler answers at {scheduler!r}: {error}") from error
