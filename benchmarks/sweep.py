"""Time a sweep of CBM-Res (10 classes, 9 concepts, size 250) against the plain loop.

Run it on an idle machine. Every time includes start-up: imports, workers, and drawing the images.
"""

import argparse
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from measure import measure, measure_sweep

import hcbm
from hcbm.sources.export import export
from hcbm.support.machine import cores, hardware

# Multiplications and additions in one image's forward pass, and in its dense backward pass.
LAYERS = [2 * 64 * 64 * 27 * 8, 2 * 32 * 32 * 72 * 16, 2 * 16 * 16 * 144 * 32, 2 * 2048 * 64]
FORWARD, BACKWARD = sum(LAYERS), 2 * sum(LAYERS) - LAYERS[0]


def peak_flops() -> float:
    """What all the cores would do at the rate of one core's large matrix product."""
    torch.set_num_threads(1)
    a = torch.rand(1536, 1536)
    return cores() * 2 * 1536**3 / min(timeit.repeat(lambda: a @ a, number=1, repeat=20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument(
        "--plain-seeds", type=int, default=1,
        help="seeds that the plain loop trains; its time is scaled up to --seeds (default 1)",
    )  # fmt: skip
    args = parser.parse_args()
    measure_sweep(size=10, seeds=1, epochs=1, per_class=20)  # compiles the kernels, if need be

    with tempfile.TemporaryDirectory() as folder:
        export(hcbm.concept_shapes(), Path(folder))
        script = str(Path(__file__).with_name("plain_loop.py"))
        plain = measure(script, folder, str(args.plain_seeds), str(args.epochs))
    plain["seconds"] += plain["training"] * (args.seeds / args.plain_seeds - 1)
    sweep = {"seeds": args.seeds, "epochs": args.epochs}
    results = {
        f"Plain loop ({args.plain_seeds} of {args.seeds} seeds timed)": plain,
        "Tuned stock PyTorch (`HCBM_KERNELS=off`)": measure_sweep(**sweep, HCBM_KERNELS="off"),
        "`hcbm.sweep`": measure_sweep(**sweep),
        "`hcbm.sweep` with `lockstep=4`": measure_sweep(**sweep, lockstep=4),
    }

    peak = peak_flops()
    work = args.seeds * (args.epochs * (2500 * FORWARD + 1500 * BACKWARD) + 2000 * FORWARD)
    print(f"\n{hardware(torch.device('cpu'))}, {cores()} cores, peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| | Seconds | Speed-up | Share of peak | Mean accuracy |\n| --- |" + " ---: |" * 4)
    for name, result in results.items():
        seconds, accuracy = result["seconds"], statistics.mean(result["accuracy"])
        ratio, share = plain["seconds"] / seconds, work / seconds / peak
        print(f"| {name} | {seconds:.0f} | {ratio:.1f}× | {share:.0%} | {accuracy:.1%} |")


if __name__ == "__main__":
    main()
