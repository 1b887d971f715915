import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from hcbm.kernels import gpu, reference
from hcbm.kernels.gpu import check

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

CPU = torch.device("cpu")
COMPARE = Path(__file__).with_name("compare_gpu.py")
SMALL = check.Layers(8, 9, (3, 4, 5), torch.float32, stacked=True)
DEFINITION = reference.conv_blocks


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HCBM_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    check.approved.cache_clear()
    yield tmp_path
    check.approved.cache_clear()


def network(members=(), images=16, side=64, channels=(3, 8, 16, 32), dtype=torch.uint8):
    x = torch.zeros(*members, images, side, side, channels[0], dtype=dtype)
    weights = [torch.zeros(*members, out, c, 3, 3) for c, out in pairwise(channels)]
    return x, weights, [torch.zeros(*members, out) for out in channels[1:]]


def python(*arguments, **environment):
    command = [sys.executable, "-W", "error", *arguments]
    environment["PYTHONPATH"] = str(Path(gpu.__file__).parents[3])  # the same hcbm as here
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# The kernels


@pytest.mark.slow
@needs_triton
def test_kernels_match_the_reference_in_the_interpreter():
    python(COMPARE, "cpu", TRITON_INTERPRET="1")


@pytest.mark.slow
@needs_triton
@needs_gpu
def test_kernels_match_the_reference_on_a_gpu():
    python(COMPARE, "cuda")


@needs_triton
@needs_gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_check_finds_no_problem_on_a_gpu(home, dtype):
    with torch.device("cuda"):
        arguments = network((2,), dtype=dtype)
    used = gpu.usable(*arguments)
    assert stored(home)["problem"] is None
    assert stored(home)["use"] is used


@pytest.fixture
def launches(monkeypatch):
    """Record each launch as (kernel, arguments) instead of running it."""
    import triton

    calls = []

    def record(kernel, *arguments, grid, warmup):
        calls.append((kernel, arguments))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return calls


def backpropagate(x, weights, biases, leaves):
    for leaf in leaves:
        leaf.requires_grad_()
    last = gpu.conv_blocks(x, weights, biases)[-1]
    last.backward(torch.ones_like(last))


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_to_plain_float32_without_atomics(launches, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    x, weights, biases = network()
    backpropagate(x, weights, biases, weights)
    x = x.float()
    backpropagate(x, weights[:1], biases[:1], [x])

    types = {torch.uint8: "*u8", torch.float32: "*fp32", int: "i32", float: "fp32"}
    for kernel, arguments in launches:  # a repeated one comes from Triton's cache
        signature, constants, aligned = {}, {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = types[getattr(value, "dtype", type(value))]
            if torch.is_tensor(value):
                aligned[(parameter.num,)] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
        assert code["cubin"]
        assert not re.findall(r"\.tf32|\b(?:mma|wgmma|atom|red)\.\w+", code["ptx"])
    assert len({kernel.__name__ for kernel, _ in launches}) == 4


@needs_triton
def test_only_the_gradients_that_are_needed_are_computed(launches):
    x, weights, biases = network(channels=(3, 8), dtype=torch.float32)
    backpropagate(x.clone(), [weight := weights[0].clone()], biases, [weight])
    backpropagate(x, weights, biases, [x])
    assert [kernel.__name__ for kernel, _ in launches] == [
        *("forward", "partial_gradients", "sum_partials"),
        *("forward", "input_gradient"),
    ]


# What is covered


@pytest.mark.slow
def test_importing_needs_no_triton():
    python("-c", "import sys; sys.modules['triton'] = None; import hcbm.kernels.gpu")


def test_cpu_tensors_are_not_usable():
    assert not gpu.usable(*network())


def test_one_configuration_serves_every_batch_size_and_number_of_members():
    layers = check.Layers(64, 64, (3, 8, 16, 32), torch.uint8, stacked=True)
    assert gpu.covered_layers(*network((1,), images=1)) == layers
    assert gpu.covered_layers(*network((3,), images=7)) == layers


@pytest.mark.parametrize(
    "options",
    [
        {"images": 0},
        {"side": 7},
        {"side": 5000},
        {"dtype": torch.float16},
        {"channels": (3,)},
        {"channels": (3, 65)},
        {"members": (2**16,)},
        {"members": (2, 2)},
    ],
    ids=str,
)
def test_uncovered_shapes(options):
    with torch.device("meta"):
        assert gpu.covered_layers(*network(**options)) is None


def test_mismatched_parameters_are_not_covered():
    x, weights, biases = network((2,))
    for arguments in [
        (x[:1], weights, biases),
        (x[0], weights, biases),
        (x, weights, biases[:2]),
        (x, weights[::-1], biases[::-1]),
        (x, [w[..., :1, :1] for w in weights], biases),
        (x, [w.double() for w in weights], biases),
        (x, weights, [b.to("meta") for b in biases]),
    ]:
        assert gpu.covered_layers(*arguments) is None


# The first-use check, with stand-ins for the kernels


@pytest.fixture
def machine(monkeypatch):
    """A made-up GPU, with a clock that only the reference and `slow` move."""
    environment = {"gpu": "A"}
    monkeypatch.setattr(check, "_environment", lambda device: environment)
    monkeypatch.setattr(check, "perf_counter", lambda: sum(ticks))
    monkeypatch.setattr(check, "REPEATS", 3)
    monkeypatch.setattr(reference, "conv_blocks", slow)
    return environment


ticks = []


def slow(*arguments):
    ticks.append(1)
    return DEFINITION(*arguments)


def slower(*arguments):
    slow(*arguments)
    return slow(*arguments)


def raising(*arguments):
    raise OSError("no compiler")


def wrong_values(*arguments):
    return tuple(m + 1e-3 for m in DEFINITION(*arguments))


def not_a_number(*arguments):
    return tuple(m * torch.nan for m in DEFINITION(*arguments))


def steeper(tensor):
    return tensor + (tensor - tensor.detach()) / 100


def wrong_input_gradient(x, weights, biases, *affine):
    return DEFINITION(steeper(x), weights, biases, *affine)


def wrong_weight_gradient(x, weights, biases, *affine):
    return DEFINITION(x, [steeper(w) for w in weights], biases, *affine)


def wrong_bias_gradient(x, weights, biases, *affine):
    return DEFINITION(x, weights, [steeper(b) for b in biases], *affine)


def ten_bit_weights(x, weights, biases, *affine):
    return DEFINITION(x, [w + (w.half() - w).detach() for w in weights], biases, *affine)


def stored(home):
    (path,) = (home / "kernels").glob("*.json")
    return json.loads(path.read_text())


def ask_afresh(candidate, layers=SMALL):
    """Ask as a new process would."""
    return check.approved.__wrapped__(candidate, layers, CPU)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layers", [SMALL, SMALL._replace(dtype=torch.uint8, stacked=False)])
def test_right_and_faster_is_accepted(machine, mode, layers):
    state = torch.get_rng_state()
    with mode():
        assert ask_afresh(DEFINITION, layers)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_near_ties_do_not_refuse_a_right_candidate(machine, monkeypatch):
    def rounds_differently(x, weights, biases, *affine):
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
        return DEFINITION(x * (1 + 1e-5 * noise), weights, biases, *affine)

    layers = check.Layers(64, 64, (3, 8), torch.float32, stacked=True)
    assert ask_afresh(rounds_differently, layers)
    machine["gpu"] = "B"
    monkeypatch.setattr(check, "NEAR_TIE", 0)
    with pytest.warns(RuntimeWarning, match="disagrees"):
        assert not ask_afresh(rounds_differently, layers)


def test_slower_is_refused_quietly_and_remembered(machine):
    assert not ask_afresh(slower)
    assert not ask_afresh(DEFINITION)


@pytest.mark.parametrize(
    "candidate",
    [
        wrong_values,
        not_a_number,
        wrong_input_gradient,
        wrong_weight_gradient,
        wrong_bias_gradient,
        ten_bit_weights,
    ],
)
def test_wrong_is_refused(machine, candidate):
    with pytest.warns(RuntimeWarning, match="disagrees with the reference"):
        assert not ask_afresh(candidate)


def test_raising_is_refused_with_one_warning(machine, home):
    with pytest.warns(RuntimeWarning, match="no compiler.*Delete") as caught:
        verdicts = [ask_afresh(raising), ask_afresh(raising)]
    assert verdicts == [False, False]
    assert len(caught) == 1
    assert "no compiler" in stored(home)["problem"]


def test_a_verdict_that_cannot_be_stored_is_a_refusal(machine, home):
    (home / "kernels").touch()
    with pytest.warns(RuntimeWarning, match="FileExistsError") as caught:
        verdicts = [check.approved(DEFINITION, SMALL, CPU) for _ in range(2)]
    assert verdicts == [False, False]
    assert len(caught) == 1


def test_verdict_is_remembered_for_its_gpu_and_layers_only(machine):
    assert ask_afresh(DEFINITION)
    assert ask_afresh(raising)
    assert not ask_afresh(slower, SMALL._replace(height=4))
    machine["gpu"] = "B"
    assert not ask_afresh(slower)


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b"{}", b'{"use": "no"}'])
def test_unreadable_verdict_is_checked_again(machine, home, content):
    assert not ask_afresh(slower)
    (path,) = (home / "kernels").glob("*.json")
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert ask_afresh(DEFINITION)
    assert stored(home)["use"] is True


def test_workers_that_start_together_share_one_verdict(machine, monkeypatch):
    def dawdle(verdict, layers, device):
        time.sleep(0.1)
        return verdict

    monkeypatch.setattr(check, "_check", dawdle)
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(ask_afresh, [True, False]))) == 1


@needs_triton
def test_verdicts_are_keyed_by_gpu_versions_and_source(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A")
    assert check._environment(CPU).keys() == {"gpu", "torch", "triton", "source"}
