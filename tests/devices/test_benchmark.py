"""benchmarks/gpu.py on the simulated GPU, with stand-ins for Triton and the compiler."""

import runpy
from pathlib import Path

import pytest
import torch

from hcbm.kernels import cpu, reference
from hcbm.kernels import gpu as kernels

DEFINITION = reference.conv_blocks
pytestmark = pytest.mark.slow


@pytest.fixture
def main(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(kernels, "_has_triton", lambda: True)
    monkeypatch.setattr(cpu, "covers", lambda *_: False)
    return runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "gpu.py")["main"]


def test_right_kernels_pass(gpu, main, monkeypatch, capsys, store):
    monkeypatch.setattr(kernels, "conv_blocks", DEFINITION)
    main(["--tiny"])
    output = capsys.readouterr()
    assert output.out.startswith("Simulated GPU")
    assert output.out.endswith("Every check passed.\n")
    assert "Traceback" not in output.err
    assert not any(store.iterdir())


def wrong(*arguments):
    return tuple(10 * maps for maps in DEFINITION(*arguments))


def raising(*arguments):
    raise OSError("no compiler")


@pytest.mark.parametrize("stand_in", [wrong, raising])
def test_faulty_kernels_fail_their_own_checks_alone(gpu, main, monkeypatch, stand_in):
    monkeypatch.setattr(kernels, "conv_blocks", stand_in)
    with pytest.raises(SystemExit, match=r"\(Attacking\); the sweep \(Lock-step, kernels\)\.$"):
        main(["--tiny"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(main):
    with pytest.raises(SystemExit, match="needs a GPU"):
        main([])
