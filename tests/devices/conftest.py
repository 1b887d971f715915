"""A simulated CUDA device, on which a device mistake fails as it would on a GPU.

Every tensor keeps real values in the CPU's memory, and its storage is marked if it is on the GPU.
Each call from Python into PyTorch is held to CUDA's rules. What runs inside such a call, which
includes a whole backward pass, is not checked.
"""

import re
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch._dynamo  # which would keep the stand-ins, if it were first imported among them
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hcbm.kernels import gpu as kernels
from hcbm.support.machine import hardware

GPU = torch.device("cuda", 0)
REPORTS = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
ANY_DEVICES = {"copy_", "data", "expand_as", "view_as", "_has_compatible_shallow_copy_type"}
NO_WHOLE_NUMBERS = {"matmul", "mm", "bmm", "linear", "conv2d"}
IN_PLACE = re.compile("[a-z_]*[a-z]_|__i(add|sub|mul|or|and)__")
DRAWS = re.compile("rand|normal|uniform|bernoulli|multinomial|dropout|gumbel")
CpuGenerator = torch.Generator


class Generator(CpuGenerator):
    device = None

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        pass


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()  # of each function, on the GPU
        self.generator = CpuGenerator()  # the GPU's default one

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name in REPORTS and args and on_gpu(args[0]):
            return REPORTS[name]
        if name in ("to", "cpu", "cuda", "type_as"):
            return move(name, *args, **kwargs)
        if function is torch.autograd.grad:
            return gradients(*args, **kwargs)
        if name in ANY_DEVICES or name in ("_parse_to", "device"):
            return function(*args, **kwargs)

        given = tensors(args[:1] if name == "__deepcopy__" else [*args, *kwargs.values()])
        if there := any(map(on_gpu, given)):
            check(name, given, args, kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return move("cuda" if there else "cpu", function(*args, **kwargs))
        elif name in ("tensor", "as_tensor"):
            there = on_gpu(args[0])  # a list of the GPU's numbers gives a tensor on the CPU
        if (source := kwargs.get("generator")) and (source.device.type == "cuda") != there:
            raise RuntimeError(f"{name} was given a generator of another device.")
        if not there:
            return function(*args, **kwargs)

        self.calls[name] += 1
        with self.own_draws() if DRAWS.search(name) else nullcontext():
            result = function(*args, **kwargs)
        for tensor in tensors([result]):
            if not any(storage(tensor) is storage(old) for old in given):
                mark(tensor)
        return result

    @contextmanager
    def own_draws(self):
        before = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def check(name, given, args, kwargs):
    """Raise where CUDA would, for a call that has some tensor on the GPU."""
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("A tensor on the device cannot become an array. Use .cpu() first.")
    if name in NO_WHOLE_NUMBERS and not given[0].is_floating_point():
        raise RuntimeError(f"The device has no {name} for {given[0].dtype}.")
    if name in ("__getitem__", "__setitem__"):
        indices = [t for t in tensors([args[1]]) if t.ndim]
        if not indices:
            return  # a slice takes values from any device
        # The CPU's indices serve on the GPU, but not the other way round.
        given, args = [args[0], *filter(on_gpu, indices), *tensors(args[2:])], (args[0], *args[2:])
    written = given[0] if IN_PLACE.fullmatch(name) else None
    # A single number may stay on the CPU, unless it is in a list or is written to.
    numbers = [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and t.ndim == 0]
    for tensor in given:
        if not on_gpu(tensor) and (tensor is written or not any(tensor is t for t in numbers)):
            raise RuntimeError(f"{name} was given tensors on two devices, cuda:0 and cpu.")


def move(name, tensor, *args, copy=False, **kwargs):
    if name in ("cpu", "cuda"):
        there, moved = name == "cuda", tensor
    elif args and isinstance(args[0], Tensor):
        there, moved = on_gpu(args[0]), tensor.to(args[0].dtype)
    else:
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = on_gpu(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(dtype=dtype, memory_format=layout or torch.preserve_format)
    return mark(moved.clone() if copy or there != on_gpu(tensor) else moved, there)


def gradients(outputs, inputs, grad_outputs=None, **options):
    """Each gradient is on the device of its input."""
    for output, given in zip(tensors([outputs]), tensors([grad_outputs]), strict=False):
        if given.ndim and on_gpu(output) != on_gpu(given):
            raise RuntimeError("An output and its gradient are on two devices, cuda:0 and cpu.")
    found = torch.autograd.grad(outputs, inputs, grad_outputs, **options)
    pairs = zip(found, inputs, strict=True)
    return tuple(None if slope is None else mark(slope.clone(), on_gpu(x)) for slope, x in pairs)


def tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors(value)
    return found


def storage(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()  # vmap's wrappers have none


def on_gpu(value):
    return isinstance(value, Tensor) and getattr(storage(value), "on_gpu", False)


def mark(tensor, there=True):
    storage(tensor).on_gpu = there
    return tensor


@pytest.fixture
def gpu(monkeypatch):
    """Makes the simulated GPU the default device. The Triton kernels are never approved on it."""
    simulated = SimulatedGpu()
    stand_ins = {
        "device_count": lambda: 1,
        "get_device_name": lambda device: "Simulated GPU",
        "device": nullcontext,
        "device_of": nullcontext,
        "synchronize": lambda device: None,
        "manual_seed": simulated.generator.manual_seed,
        "get_rng_state": lambda device: simulated.generator.get_state(),
        "set_rng_state": lambda state, device: simulated.generator.set_state(state),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(kernels, "approved", lambda *_: False)
    monkeypatch.setenv("HCBM_DEVICE", "cuda")
    hardware.cache_clear()
    with simulated:
        yield simulated
    hardware.cache_clear()
