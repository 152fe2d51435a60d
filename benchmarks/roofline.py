"""The roofline bound: the most steps per second that matrix multiplications allow. Run it on an idle machine.

    python benchmarks/roofline.py CASE ...

Cases are as in speed.py. It counts the FLOPs of the matrix multiplications in a training iteration, without dead
agents, and divides the machine's peak rate on one large multiplication by them. All other work counts as free.
"""

import argparse
import math
import time
from unittest.mock import patch

import torch
from speed import create_trainer, load_case_config

from commarl.modules.layers.basic import linear
from commarl.modules.layers.cpu import dispatch
from commarl.runtime.accelerator import Accelerator

MATMUL_OPERATORS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
ROWS, SIDES, REPEATS = 16384, {"cpu": 512, "cuda": 8192}, 8


def measure_peak_flops(device: torch.device, kind: torch.dtype) -> float:
    side = SIDES[device.type]
    rows, square = (torch.randn(count, side, device=device, dtype=kind) for count in (ROWS, side))
    times = []
    for _ in range(REPEATS):
        start_time = time.perf_counter()
        linear(rows, square)[0, 0].item()  # reading a result waits for a GPU
        times.append(time.perf_counter() - start_time)
    return 2 * ROWS * side**2 / min(times)


def measure_case(case: str) -> str:
    # Under autocast, the operations would be counted twice.
    runner = create_trainer(f"{case},cuda_graphs=False,precision=float32").group_runners[0]
    while "loss" not in runner.train_iteration(0):
        pass
    start, operations, updated = runner.t_env, 0, False
    while not updated or runner.t_env - start < 1000:
        # The profiler cannot see into our kernels, so PyTorch does the work.
        with patch.object(dispatch, "MIN_MULTIPLY_ADDS", math.inf), torch.profiler.profile(with_flops=True) as profile:
            updated = "loss" in runner.train_iteration(0)
        operations += sum(event.flops for event in profile.events() if event.name in MATMUL_OPERATORS)
    per_step, accelerator = operations / (runner.t_env - start), Accelerator(load_case_config(case).run)
    rate = measure_peak_flops(
        accelerator.device, torch.bfloat16 if accelerator.precision == "bfloat16" else torch.float32
    )
    return f"| {case} | {per_step / 1e6:.1f} | {rate / 1e9:,.0f} | {rate / per_step:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    cases = parser.parse_args().cases
    print("| Case | MFLOP per step | Machine, GFLOP/s | Bound, steps/s |\n|---|---|---|---|")
    for case in cases:
        print(measure_case(case), flush=True)


if __name__ == "__main__":
    main()
