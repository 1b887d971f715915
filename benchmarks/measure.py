"""Time a whole Python process from outside, with an empty store."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

HERE = str(Path(__file__).resolve().parents[1])
SWEEP = """
import json, sys, hcbm
from hcbm.models.architectures import CBMRes
class Mine(CBMRes): pass
per_class, classes, size, seeds, epochs, lockstep, own = json.loads(sys.argv[1])
data = hcbm.concept_shapes(classes, per_class=per_class)
recipe = hcbm.Recipe(Mine if own else "cbm_res", epochs=epochs)
table = hcbm.sweep(data, recipe, size, seeds, device="cpu", lockstep=lockstep)
print(json.dumps({"accuracy": list(table["accuracy"]), "run": table["seconds"].mean()}))
"""


def measure(*arguments: str, **environment: str) -> dict[str, Any]:
    """The JSON that the process prints, with its seconds and its largest child's peak memory.

    ``PYTHONPATH`` chooses another checkout, and ``HCBM_HOME`` a store that is not empty.
    """
    with tempfile.TemporaryDirectory() as store:
        started, peak = time.perf_counter(), 0
        env = os.environ | {"HCBM_HOME": store, "PYTHONPATH": HERE} | environment
        command = [sys.executable, "-P", *arguments]
        with psutil.Popen(command, stdout=subprocess.PIPE, env=env) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max([peak, *(child.memory_info().rss for child in process.children())])
                time.sleep(0.25)
            seconds = time.perf_counter() - started
            if process.returncode:
                raise SystemExit(f"The benchmark's process failed with {process.returncode}.")
            return json.loads(process.stdout.read()) | {"seconds": seconds, "worker_gb": peak / 1e9}


def measure_sweep(
    size: int = 250,
    seeds: int = 8,
    epochs: int = 50,
    per_class: int = 1000,
    classes: int = 10,
    lockstep: int = 1,
    own: bool = False,
    **environment: str,
) -> dict[str, Any]:
    """With ``own``, the model is a user's subclass of the built-in one."""
    settings = json.dumps([per_class, classes, size, seeds, epochs, lockstep, own])
    return measure("-c", SWEEP, settings, **environment)
