import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import hcbm
from hcbm.support import machine
from hcbm.support.machine import full_precision, pick_device

SETTINGS = [
    "pass",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'bf16'",
    "b.fp32_precision = 'ieee'",
    "b.cudnn.fp32_precision = 'tf32'; b.cudnn.conv.fp32_precision = 'ieee'",
    "b.mkldnn.conv.fp32_precision = 'bf16'; b.cudnn.rnn.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_tf32 = True; b.cudnn.allow_tf32 = True; b.cudnn.benchmark = True",
    "b.cudnn.allow_tf32 = False; b.cudnn.enabled = False; torch.set_default_dtype(torch.float64)",
    "torch.set_float32_matmul_precision('high'); b.cuda.matmul.fp32_precision = 'ieee'",
]
OPERATIONS = [
    "cuda.matmul",
    "cudnn.conv",
    "cudnn.rnn",
    "mkldnn.matmul",
    "mkldnn.conv",
    "mkldnn.rnn",
]
PRECISIONS = [f"b.{operation}.fp32_precision" for operation in OPERATIONS]
OLDER = ["torch.get_float32_matmul_precision()", "b.cuda.matmul.allow_tf32"]
OTHERS = [f"b.cudnn.{flag}" for flag in ("allow_tf32", "enabled", "benchmark", "deterministic")]
NAMES = {"torch": torch, "b": torch.backends}


def read(expression):
    try:
        return eval(expression, NAMES)
    except RuntimeError:
        return "raises"


def settings():
    """Also as they would be after a later change, which shows the ones that are inherited."""
    seen, own = [torch.get_default_dtype()], torch.backends.fp32_precision
    for value in ("ieee", "tf32", own):
        torch.backends.fp32_precision = value
        seen += map(read, PRECISIONS + OLDER + OTHERS)
    return [own, *seen]


def around(setting):
    exec(setting, NAMES)
    before = settings()
    with full_precision(), full_precision():
        inside = [read(expression) for expression in PRECISIONS + OLDER]
    return before, inside, settings()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("setting", SETTINGS)
def test_precision_is_full_inside_and_the_callers_outside(setting):
    # In a process of its own, since some of these settings cannot be undone.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context) as pool:
        before, inside, after = pool.submit(around, setting).result()
    assert inside == ["ieee"] * 6 + ["highest", False]
    assert after == before


def test_tf32_changes_no_run(shapes, monkeypatch, tmp_path, request):
    recipe = hcbm.Recipe("cbm", epochs=1)
    usual = hcbm.fit(shapes, recipe)
    monkeypatch.setenv("HCBM_HOME", str(tmp_path))
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert torch.equal(hcbm.fit(shapes, recipe).predictions.target, usual.predictions.target)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.fixture
def old_gpu(monkeypatch):
    """It is found and holds tensors, but has no kernels."""

    def no_kernel(*_):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice.")

    monkeypatch.delenv("HCBM_DEVICE", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr(torch, "conv2d", no_kernel)
    machine._gpu_if_it_works.cache_clear()
    yield
    machine._gpu_if_it_works.cache_clear()


def test_a_gpu_that_fails_gives_way_to_the_cpu_with_one_warning(old_gpu):
    with pytest.warns(RuntimeWarning, match="CPU is used.*no kernel image") as said:
        devices = [pick_device(None), pick_device(None)]
    assert devices == [torch.device("cpu")] * 2
    assert len(said) == 1
    with pytest.raises(ValueError, match=r"device 'cuda' cannot be used.*no kernel image"):
        pick_device("cuda")


def test_a_gpu_that_works_is_the_default_unless_the_environment_says(old_gpu, monkeypatch):
    monkeypatch.setattr(machine, "_fault", lambda _: None)
    assert pick_device(None).type == "cuda"
    monkeypatch.setenv("HCBM_DEVICE", "cpu")
    assert (pick_device(None).type, pick_device("cuda").type) == ("cpu", "cuda")
    monkeypatch.setenv("HCBM_DEVICE", "")
    assert pick_device(None).type == "cuda"


@pytest.mark.parametrize("value", ["gpu", "cuda:99", "0", "meta"])
def test_a_bad_device_in_the_environment_is_named(shapes, monkeypatch, value):
    monkeypatch.setenv("HCBM_DEVICE", value)
    with pytest.raises(ValueError, match=f"HCBM_DEVICE '{value}' cannot be used"):
        hcbm.fit(shapes, "cbm")
