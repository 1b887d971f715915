"""Train on an existing Dask cluster. Data goes out and results come back over its connections."""

import queue
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from distributed import Client, Future, get_worker

from hcbm.support.version import __version__
from hcbm.sweeps.worker import Outcome, Parcels, Task, train_parcel

CHUNK = 32 * 2**20  # bytes a message
PATIENCE = 30  # seconds with no worker, before the user is told
_TRAINING = threading.Lock()  # PyTorch's settings and generator are shared by a process's threads


class Cluster:
    """A connection to ``scheduler``, which ``cleanup`` ends."""

    def __init__(
        self, cleanup: ExitStack, scheduler: Any, device: torch.device | str | None
    ) -> None:
        self._parcels = Parcels(cleanup, device, packed=True)
        self._last_worker = time.monotonic()
        self._warned: set[str] = set()
        borrowed = isinstance(scheduler, Client)
        self._client = scheduler if borrowed else cleanup.enter_context(_connect(scheduler))
        cleanup.callback(self._discard)

    def run(self, tasks: Sequence[Task], workers: int) -> Iterator[tuple[int, Outcome]]:
        """As ``LocalWorkers.run``, but on as many workers as the cluster has."""
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        pending = {}
        try:
            for number, task in enumerate(tasks):
                arguments = *self._parcels.message(task), __version__
                future = self._client.submit(_train, *arguments, pure=False, priority=-number)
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
                future.release()
                yield pending.pop(future), outcome
        finally:
            for future in pending:
                future.release()

    def _look_after_workers(self) -> None:
        if self._client.status != "running":
            raise ConnectionError("The scheduler has gone. Finished runs are stored; run again.")
        self._check_workers()
        needs = self._client.run(_lacking, list(self._parcels.written), on_error="ignore")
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
        path = self._parcels.folder / name
        length = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, length, CHUNK):
                message = name, offset, file.read(CHUNK), offset + CHUNK >= length
                try:
                    self._client.run(_receive, *message, workers=[address])
                except OSError as error:
                    if error.errno is None or isinstance(error, ConnectionError):  # it has gone
                        return
                    raise OSError(f"The worker {address} cannot store the data: {error}") from error

    def _discard(self) -> None:
        with suppress(Exception):  # the cluster may have gone, and must not hide why
            self._client.run(_delete, list(self._parcels.written), on_error="ignore")


def _connect(scheduler: Any) -> Client:
    try:
        return Client(scheduler, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ConnectionError(f"No Dask scheduler answers at {scheduler!r}: {error}") from error


# The rest runs on the workers.


def _train(parcel: str, sent: bytes, version: str) -> Outcome:
    if version != __version__:
        raise RuntimeError(f"This worker has hcbm {__version__}, and the sweep has {version}.")
    worker = get_worker()
    task, path = worker.get_current_task(), Path(worker.local_directory, parcel)

    def stop_if_unwanted(*_: Any) -> None:  # Dask cannot end a task that has started
        if worker.state.tasks[task].state == "cancelled":
            raise InterruptedError("The sweep was stopped.")

    while not path.exists():  # it is still being sent
        stop_if_unwanted()
        time.sleep(0.1)
    with _TRAINING:
        stop_if_unwanted()
        return train_parcel(path, sent, stop_if_unwanted)


def _lacking(parcels: Sequence[str], dask_worker: Any) -> list[str]:
    return [name for name in parcels if not Path(dask_worker.local_directory, name).exists()]


def _receive(parcel: str, offset: int, chunk: bytes, last: bool, dask_worker: Any) -> None:
    draft = Path(dask_worker.local_directory, f"{parcel}.partial")
    draft.touch(0o600)  # the node may have other users
    with draft.open("r+b") as file:
        file.seek(offset)
        file.write(chunk)
    if last:
        draft.replace(draft.with_name(parcel))


def _delete(parcels: Sequence[str], dask_worker: Any) -> None:
    for name in parcels:
        for file in Path(dask_worker.local_directory).glob(f"{name}*"):
            file.unlink()
