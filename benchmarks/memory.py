"""A run's memory estimate beside its measured peak. Exits with an error if a case passes its limit.

    python benchmarks/memory.py [CASE ...]

Each case is a whole command in a process of its own, after a first run has filled the kernel cache.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAIN = Path(__file__).resolve().parents[1] / "src" / "main.py"
COMMON = "seed=1 use_cuda=False env_args.backend=sim"
ONE_UPDATE = "t_max=1 epochs=1 test_nepisode=4"
# By name: the command, and its limit in GB.
CASES = {
    "evaluate-100m": ("evaluate pretrained:mcs_marine with env_args.tasks=100m", 3),
    "mcs_paper-27m_vs_30m": (f"--config=mcs_paper --env-config=sc2 with env_args.map_name=27m_vs_30m {ONE_UPDATE}", 8),
    "mcs_paper-marine": (f"--config=mcs_paper --env-config=sc2_multitask with {ONE_UPDATE}", 8),
    "mcs-marine": ("--config=mcs --env-config=sc2_multitask with t_max=20000", 8),
    "mappo-27m_vs_30m": ("--config=mappo --env-config=sc2 with env_args.map_name=27m_vs_30m t_max=10000", 8),
}


def measure_case(command: str) -> tuple[float, float]:
    """Return the estimate and the peak resident memory, in GB."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = [sys.executable, MAIN, *command.split(), *COMMON.split()]
        process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"FAILED: {command}")
        (summary_path,) = Path(directory).glob("**/summary.json")
        return json.loads(summary_path.read_text())["estimated_memory_bytes"] / 1e9, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    measure_case("--config=mcs --env-config=sc2 with t_max=1")
    print("| Case | Estimate, GB | Peak, GB |\n|---|---|---|")
    for name in sys.argv[1:] or CASES:
        command, limit = CASES[name]
        estimate, peak = measure_case(command)
        print(f"| {name} | {estimate:.2f} | {peak:.2f} |", flush=True)
        if peak > limit:
            sys.exit(f"FAILED: {name} is above its limit of {limit} GB")


if __name__ == "__main__":
    main()
