"""Faults that a run must survive. Exits with an error if one does not.

    python benchmarks/faults.py kills [--count 100] [--seed 0] [--length 1.0]
    python benchmarks/faults.py folders [--count 32]
    python benchmarks/faults.py signals
    python benchmarks/faults.py large-replay

kills    Sends SIGKILL at random times to short MCS, QMIX and TACTIC runs, and resumes them. After every kill all
         files must parse, and in the end weights and metrics must equal those of an uninterrupted run.
folders  Starts that many runs at once, which must get a directory each.
signals  Times how long a run takes to stop, in the middle of work that would last minutes.
large-replay  Sends SIGTERM to a run whose replay buffer holds 4 GB, which must be saved within 10 s and resume.

Each command line runs in a fork of this process, which has done the slow imports and run no kernel.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from numba.core.registry import cpu_target

from commarl.cli import main as run_cli
from commarl.experiment import checkpoint_manager
from commarl.storage import replay_archive
from commarl.storage.checkpoints import SEGMENTS, STATE, find_checkpoint, list_checkpoints

FORK = multiprocessing.get_context("fork")
SLOW_IMPORTS = "commarl.cli.commands", "commarl.envs.simulator.env", "torch._dynamo"
SLOW_IMPORTS += "matplotlib.figure", "matplotlib.backends.backend_agg"
COMMON = "seed=1 threads=1 use_cuda=False env_args.backend=sim"
SHORT = "batch_size_run=8 test_nepisode=2 log_interval=200 test_interval=700 save_model_interval=900 recovery_seconds=0"
REPLAY = "batch_size=4 buffer_size=24 target_update_interval=5 updates_per_episode=0.5"
STAGES = "collect.config=random collect.episodes=60 pretrain.episodes=4 pretrain.check_interval=4"
RUNS = {
    "mcs": "--env-config=sc2 with env_args.tasks=3m,2s3z rollout_length=20 epochs=1 minibatches=2",
    "qmix": f"--env-config=sc2 with env_args.map_name=2s3z {REPLAY}",
    "tactic": f"--env-config=sc2v2 with {REPLAY} {STAGES} messenger.hidden_dim=32 pretrain.steps={{updates}}",
}
# Case -> the signal, the command, and a glob for the file that appears just before the long operation starts.
SIGNAL_CASES = {
    "short iterations": (signal.SIGTERM, "--config=qmix --env-config=sc2 with", "**/models/0"),
    "a long iteration": (signal.SIGINT, "--config=mcs --env-config=sc2 with epochs=100000", "**/models/0"),
    "a long evaluation": (signal.SIGUSR1, "--config=mcs --env-config=sc2 with test_nepisode=1000000", "**/cout.txt"),
    "collection": (signal.SIGUSR2, "--config=tactic --env-config=sc2v2 with", "**/datasets/.draft*"),
    "pre-training": (
        signal.SIGTERM,
        "--config=tactic --env-config=sc2v2 with collect.config=random collect.episodes=500",
        "**/*_pretrain/**/run.json",
    ),
}
LARGE_REPLAY_BYTES = 4.1e9
LARGE_OBSERVATION_ENV = f"{Path(__file__).resolve().with_name('large_observation_env.py')}:LargeObservationEnv"
# A tiny network and few updates, so that the buffer fills as fast as the disk allows.
LARGE_REPLAY = (
    f"--config=vdn --env-config=gymma with env_args.key={LARGE_OBSERVATION_ENV} seed=1 threads=1 use_cuda=False "
    "hidden_dim=4 t_max=1e9 batch_size=2 buffer_size=900 updates_per_episode=0.01 test_interval=1e9 test_nepisode=1"
)


def start_process(command: str, barrier: object = None) -> BaseProcess:
    def run_child() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())
        if barrier:
            barrier.wait()
        sys.exit(run_cli(command.split()))

    process = FORK.Process(target=run_child, daemon=True)
    process.start()
    return process


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def run_to_completion(command: str) -> float:
    """Run a command to completion, and return its CPU seconds."""
    start_seconds = get_child_cpu_seconds()
    process = start_process(command)
    process.join()
    require(process.exitcode == 0, f"exit code {process.exitcode} from: {command}")
    return get_child_cpu_seconds() - start_seconds


def kill_after(process: BaseProcess, seconds: float) -> None:
    """Kill `process` after `seconds` of CPU time, which does not depend on the machine's load."""
    while process.is_alive():
        ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        if sum(map(int, ticks)) >= seconds * os.sysconf("SC_CLK_TCK"):
            process.kill()
        process.join(0.003)


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {message}")


def list_complete_files(results: str, pattern: str) -> list[Path]:
    return [path for path in Path(results).glob(pattern) if ".draft-" not in str(path)]


def read_status(run: Path) -> str:
    return json.loads((run / "summary.json").read_bytes())["status"]


def parse_every_file(results: str) -> None:
    for path in list_complete_files(results, "**/*.json"):
        json.loads(path.read_bytes())
    for path in list_complete_files(results, "**/*.jsonl"):
        list(map(json.loads, path.read_bytes().splitlines()))
    for models in list_complete_files(results, "**/models"):
        for checkpoint in list_checkpoints(models):
            checkpoint.verify(with_state=(checkpoint.directory / STATE).exists())


def read_results(run: Path) -> dict[str, object]:
    """Return the bytes of the last and the best weights, and of the logs that hold no timestamps."""
    contents: dict[str, object] = {name: (run / name).read_bytes() for name in ("info.json", "test_episodes.jsonl")}
    for step in (0, "best"):
        for path in find_checkpoint(run, step).directory.glob("*.th"):
            if path.name != STATE:
                contents[f"{step}/{path.name}"] = {
                    key: value.numpy().tobytes() for key, value in torch.load(path).items()
                }
    return contents


def classify_kill_phase(results: str, run: Path | None) -> str:
    if run is None:
        return "before the run directory"
    if not list_complete_files(str(run), "models/*"):
        return "before the first checkpoint"
    return "inside a write" if any(Path(results).glob("**/.draft-*")) else "elsewhere"


def check_kills(arguments: argparse.Namespace) -> None:
    replay_archive.SEGMENT_BYTES = 20_000  # so that these small buffers have segments too
    checkpoint_manager.MAX_SAVE_TIME_FRACTION = 0.5  # so that many kills land inside a write
    rng = random.Random(arguments.seed)
    steps = int(3200 * arguments.length)
    updates = int(40 * arguments.length)
    run_to_completion(
        f"--config=random --env-config=sc2 with {COMMON} test_nepisode=1"
    )  # compiles the kernels, if need be
    print("| Method | Kills | Runs, all equal to the reference run | Phase at the kill |\n|---|---|---|---|")
    for index, (method, options) in enumerate(RUNS.items()):
        command = (
            f"--config={method} {options.format(updates=updates)} {COMMON} {SHORT} t_max={steps} local_results_path="
        )
        seconds = run_to_completion(command + method)
        expected = read_results(list_complete_files(method, f"sacred/{method}/*/*")[0])
        kill_count = len(range(index, arguments.count, len(RUNS)))
        kill_phases = Counter[str]()
        run_count = 0
        while kill_phases.total() < kill_count:
            results = f"{method}{run_count}"
            run_count += 1
            run = None
            while run is None or read_status(run) != "COMPLETED":
                process = start_process(f"resume {run}" if run else command + results)
                if kill_phases.total() < kill_count:
                    kill_after(process, rng.uniform(0, 0.6 * seconds))
                process.join()
                require(process.exitcode in (0, -signal.SIGKILL), f"exit code {process.exitcode} in {results}")
                run = next(iter(list_complete_files(results, f"sacred/{method}/*/*")), None)
                if process.exitcode:
                    kill_phases[classify_kill_phase(results, run)] += 1
                parse_every_file(results)
            require(read_results(run) == expected, f"{run} differs from the reference run")
            expected_run_count = 2 if method == "tactic" else 1  # TACTIC's pre-training is a run too
            require(
                len(list_complete_files(results, "sacred/*/*/*")) == expected_run_count,
                f"{results} has unexpected runs",
            )
        phase_counts = ", ".join(f"{count} {name}" for name, count in sorted(kill_phases.items()))
        print(f"| {method} | {kill_phases.total()} | {run_count} | {phase_counts} |", flush=True)


def check_directories(arguments: argparse.Namespace) -> None:
    barrier = FORK.Barrier(arguments.count)
    command = f"--config=random --env-config=sc2 with {COMMON} test_nepisode=1"
    processes = [start_process(f"{command} seed={seed}", barrier) for seed in range(arguments.count)]
    for process in processes:
        process.join()
    runs = list_complete_files("results", "sacred/*/*/*")
    seeds = sorted(json.loads((run / "config.json").read_bytes())["seed"] for run in runs)
    require(seeds == list(range(arguments.count)), f"the run directories hold the seeds {seeds}")
    require({read_status(run) for run in runs} == {"COMPLETED"}, "not all runs are completed")
    print(f"{arguments.count} runs started at once got {len(runs)} directories, each with its own run.")


def check_signals(arguments: argparse.Namespace) -> None:
    print("| Signal | During | Seconds to exit | Newest recovery point |\n|---|---|---|---|")
    for index, (case, (number, options, marker_pattern)) in enumerate(SIGNAL_CASES.items()):
        results = f"case{index}"
        process = start_process(f"{options} {COMMON} local_results_path={results}")
        while process.is_alive() and not any(Path(results).glob(marker_pattern)):
            time.sleep(0.5)
        time.sleep(5)
        start_time = time.monotonic()
        os.kill(process.pid, number)
        process.join()
        seconds = time.monotonic() - start_time
        runs = list_complete_files(results, "sacred/*/*/*")
        statuses = {read_status(run) for run in runs}
        require(statuses == {"INTERRUPTED"} and seconds < 10, f"{case}: {statuses} after {seconds:.1f} s")
        step = max((int(path.parent.name) for path in list_complete_files(results, f"**/{STATE}")), default="none")
        print(f"| {number.name} | {case} | {seconds:.1f} | {step} |", flush=True)


def check_large_replay(arguments: argparse.Namespace) -> None:
    process = start_process(LARGE_REPLAY)
    while process.is_alive() and measure_directory(Path("results")) < LARGE_REPLAY_BYTES:
        time.sleep(1)
    start_time = time.monotonic()
    process.terminate()
    process.join()
    seconds = time.monotonic() - start_time
    (run,) = list_complete_files("results", "sacred/*/*/*")
    step = json.loads((run / "summary.json").read_bytes())["t_env"]
    checkpoint = list_checkpoints(run / "models")[-1]
    require(read_status(run) == "INTERRUPTED" and seconds < 10, f"{read_status(run)} after {seconds:.1f} s")
    require(checkpoint.step == step and (checkpoint.directory / STATE).exists(), f"step {step} was not saved")
    size = sum((run / "models" / SEGMENTS / name).stat().st_size for name in checkpoint.read_manifest()["segments"])
    require(size >= LARGE_REPLAY_BYTES * 0.98, f"the buffer held only {size / 1e9:.1f} GB")
    run_to_completion(f"resume {run} with t_max={step + 1}")
    print(f"SIGTERM saved step {step:,} and a replay buffer of {size / 1e9:.1f} GB in {seconds:.1f} s, and it resumed.")


def measure_directory(directory: Path) -> int:
    return sum(path.stat().st_size for path in list_complete_files(str(directory), f"**/{SEGMENTS}/*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = {
        "kills": check_kills,
        "folders": check_directories,
        "signals": check_signals,
        "large-replay": check_large_replay,
    }
    parser.add_argument("check", choices=checks)
    parser.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--length", type=float, default=1.0, help="scales the runs that are killed")
    arguments = parser.parse_args()
    arguments.count = arguments.count or (100 if arguments.check == "kills" else 32)
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    cpu_target.target_context.refresh()  # the rest of Numba's imports
    gc.freeze()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        checks[arguments.check](arguments)


if __name__ == "__main__":
    main()
