"""What runs on a worker. ``python -m hcbm.sweeps.worker`` starts a local one."""

import asyncio
import os
import pickle
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from distributed import Worker, get_worker

from hcbm.support.machine import pick_device
from hcbm.support.version import __version__
from hcbm.training.assembly import recipe_code
from hcbm.training.loop import Trained, train

_TRAINING = threading.Lock()  # PyTorch's settings and generator are shared by a process's threads


def train_parcel(parcel: str, sent: bytes, device: str | None, version: str) -> list[Trained]:
    """Train on a parcel of data: a local file, or one that is being sent to this worker."""
    if version != __version__:
        raise RuntimeError(f"This worker has hcbm {__version__}, and the sweep has {version}.")
    worker = get_worker()
    task, path = worker.get_current_task(), Path(worker.local_directory, parcel)

    def stop_if_unwanted() -> None:  # Dask cannot end a task that has started
        if worker.state.tasks[task].state == "cancelled":
            raise InterruptedError("The sweep was stopped.")

    while not path.exists():
        stop_if_unwanted()
        time.sleep(0.1)
    with _TRAINING:
        stop_if_unwanted()
        # The driver wrote this file, and is trusted as it is for every task. Mapping it into memory
        # lets a machine's workers share one copy, and read only the images that they need.
        problem = torch.load(path, mmap=True, weights_only=False)
        jobs, edited = pickle.loads(sent)
        if recipe_code(jobs[0].recipe, problem.backbone).edited != edited:
            raise RuntimeError(
                f"This worker's copy of hcbm has other code for {jobs[0].recipe.name} than the "
                "sweep's. After an edit to its files, restart Python and the workers; after a "
                "change in memory, give workers=1 or make a subclass."
            )
        return train(problem, jobs, pick_device(device), after_epoch=stop_if_unwanted)


def lacking(parcels: Sequence[str], dask_worker: Any) -> list[str]:
    return [name for name in parcels if not Path(dask_worker.local_directory, name).exists()]


def receive(parcel: str, offset: int, chunk: bytes, last: bool, dask_worker: Any) -> None:
    draft = Path(dask_worker.local_directory, f"{parcel}.partial")
    with draft.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(chunk)
    if last:
        draft.replace(draft.with_name(parcel))


def discard(parcels: Sequence[str], dask_worker: Any) -> None:
    for name in parcels:
        for file in Path(dask_worker.local_directory).glob(f"{name}*"):
            file.unlink()


def _exit_with_driver(driver: int, scratch: str) -> None:
    # Polled, since on Windows a thread that waits on a pipe can hang the loading of libraries.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(driver)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


async def _serve(scheduler: str, scratch: str) -> None:
    async with Worker(
        scheduler,
        nthreads=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=0,
        local_directory=scratch,
    ) as worker:
        await worker.finished()


if __name__ == "__main__":
    scheduler, scratch, driver = sys.argv[1:]
    threading.Thread(target=_exit_with_driver, args=(int(driver), scratch), daemon=True).start()
    asyncio.run(_serve(scheduler, scratch))
