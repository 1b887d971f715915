"""Local workers, as child processes.

Dask's own workers start through ``multiprocessing``, which would run a user's script again in each
unless it were guarded by ``if __name__ == "__main__"``.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

DEATHS_ALLOWED = 8  # for each worker, with no run finishing in between


def environment(index: int, device: torch.device) -> dict[str, str]:
    """What a worker's environment adds: quiet libraries, and a GPU of its own if there is one."""
    shared = {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),  # noqa: PTH100
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        # Else glibc hands each batch's buffers back, and takes page faults to get them again.
        "MALLOC_TRIM_THRESHOLD_": str(2**27),
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "passive",  # idle threads must not spin on another worker's core
    }
    if device.type != "cuda" or device.index is not None:
        return shared
    gpus = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(gpu) for gpu in range(gpus)]
    return shared | {"CUDA_VISIBLE_DEVICES": names[index % gpus]}


class LocalWorkers:
    """Keeps a number of workers alive. Each ends when this process does."""

    def __init__(self, scheduler: str, device: torch.device, scratch: Path) -> None:
        arguments = scheduler, str(scratch), str(os.getpid())
        self._command = [sys.executable, "-Pm", "hcbm.sweeps.worker", *arguments]
        self._log = scratch / "workers.log"
        self._device = device
        self._processes: list[subprocess.Popen[bytes]] = []
        self.deaths = 0

    def grow(self, count: int) -> None:
        for index in range(len(self._processes), count):
            self._processes.append(self._start(index))

    def replace_dead(self) -> None:
        for index, process in enumerate(self._processes):
            if process.poll() is not None:
                self.deaths += 1
                if self.deaths > DEATHS_ALLOWED * len(self._processes):
                    tail = self._log.read_text(errors="replace")[-1500:]
                    raise RuntimeError(f"The workers keep dying. Their last output:\n{tail}")
                self._processes[index] = self._start(index)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def _start(self, index: int) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment(index, self._device),
                start_new_session=True,  # Ctrl-C goes to the driver, which then ends them
            )
