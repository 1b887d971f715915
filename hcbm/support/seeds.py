"""Independent random streams, named by what they are for."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from hcbm.support.files import digest

_GLOBAL_GENERATORS = threading.RLock()


def stream(seed: int, *purpose: str | int) -> int:
    """A seed that depends only on these values, never on what ran before."""
    return int(digest([seed, *purpose])[:8], 16)


def generator(
    seed: int, *purpose: str | int, device: torch.device | None = None
) -> torch.Generator:
    return torch.Generator(device or "cpu").manual_seed(stream(seed, *purpose))


@contextmanager
def seeded(
    seed: int, purpose: str = "weights", device: torch.device | None = None
) -> Iterator[None]:
    """Layers and a user's functions draw from the global generators: borrow and restore them."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    start = stream(seed, purpose)
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=gpus), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            set_seed(start)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(start)
        yield
