"""The speed benchmark, which the GPU check runs, calls the trainer's internals."""

import subprocess
import sys

from support import ROOT


def test_the_speed_benchmark_measures_a_case():
    command = [sys.executable, ROOT / "benchmarks/speed.py", "mappo-3m,threads=1,use_cuda=False", "--seconds=0.01"]
    case, rate = subprocess.check_output(command, text=True).splitlines()[-1].split("|")[1:3]
    assert case.strip().startswith("mappo-3m")
    assert float(rate.replace(",", "")) > 0
