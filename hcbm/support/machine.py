"""What this machine has."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch


def cores() -> int:
    """The cores that this process may use, within a container's or a scheduler's limits."""
    from dask.system import CPU_COUNT

    return CPU_COUNT


def backbone_threads() -> int:
    """A large network gets every core, unless ``OMP_NUM_THREADS`` says how many."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(limit)) if limit.isdecimal() else cores()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Small operations are fastest on one thread, and many times so on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def full_precision() -> Iterator[None]:
    """Repeatable float32 arithmetic with gradients on, whatever the caller has set."""
    dtype, products = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    try:
        with ExitStack() as modes:
            for device in ("cpu", "cuda"):
                modes.enter_context(torch.autocast(device, enabled=False))
            cudnn = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
            with cudnn, torch.inference_mode(False), torch.enable_grad():
                yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(products)


def pick_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, if it works; by default a GPU when there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(
            f"device {device!r} cannot be used here: {cause} Give 'cpu', or 'cuda' with a GPU."
        ) from error
    return torch.device(device)


@cache
def hardware(device: torch.device) -> str:
    """The name of the processor that ``device`` computes on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
