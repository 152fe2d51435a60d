"""The speed of everything around training: environments, commands, and the Python and PettingZoo interfaces.

    python benchmarks/interfaces.py [PART ...] [--seconds 1]

Run it on an idle machine, with warm caches. Commands are timed whole, with their start-up.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from simulator_speed import measure_rate

MAIN = Path(__file__).resolve().parents[1] / "src/main.py"
BATTLES = ("3m", "MMM2", "27m_vs_30m", "zerg_20_vs_20")
Rows = Iterator[tuple[str, str]]


def create_stepper(env, choose: Callable[[], np.ndarray], on_reset: Callable[[np.ndarray], None] = lambda _: None):
    def advance() -> int:
        for _ in range(20):
            env.step(choose())
            env.reset(ended := env.terminated | env.truncated)
            on_reset(ended)
        return 20 * env.n_envs

    return advance


def measure_environments(seconds: float) -> Rows:
    from commarl.configuration.config import load_config

    cases = [("sc2", f"env_args.map_name={name}", "env_args.backend=sim") for name in BATTLES]
    cases += [("alicebob", "env_args.map_name=344-0"), ("signal", "env_args.map_name=pair")]
    if find_spec("lbforaging"):
        cases.append(("gymma", "env_args.key=lbforaging:Foraging-8x8-2p-2f-v3"))
    if find_spec("gfootball"):
        cases.append(("gfootball", "env_args.map_name=academy_3_vs_1_with_keeper"))
    random = np.random.default_rng(0)
    for name, *overrides in cases:
        settings = load_config("random", name, overrides).env
        count = min(64, settings.get_parallel_limit())
        env = settings.make(settings.list_tasks()[0], np.arange(count, dtype=np.uint64))
        env.reset(np.ones(count, bool))
        advance = create_stepper(env, lambda env=env: (random.random(env.view.avail.shape) * env.view.avail).argmax(-1))
        yield f"{count} x {env.spec.name}, random actions", f"{measure_rate(advance, seconds):,.0f} steps/s"
        env.close()


def measure_policy(seconds: float) -> Rows:
    import commarl

    for task in ("3m", "25m"):
        policy = commarl.load_policy("pretrained:mcs_marine", task)
        for count in (1, 64):
            policy.reset()
            env = policy.make_env(count)
            advance = create_stepper(env, lambda policy=policy, env=env: policy.act(*env.view), policy.reset)
            yield f"`Policy.act` with MCS, {count} x {task}", f"{measure_rate(advance, seconds):,.0f} steps/s"


def measure_pettingzoo(seconds: float) -> Rows:
    from commarl.envs.zoo import parallel_env

    for task in ("3m", "27m_vs_30m"):
        env = parallel_env("sc2", map_name=task, backend="sim")

        def episode(env=env) -> int:
            (observations, _), steps = env.reset(), 0
            while env.agents:
                observations, *_ = env.step(
                    {name: np.flatnonzero(observations[name]["action_mask"])[-1] for name in env.agents}
                )
                steps += 1
            return steps

        yield f"PettingZoo, {task}", f"{measure_rate(episode, seconds):,.0f} steps/s"


def time_command(directory: str, *arguments: str) -> str:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, MAIN, *arguments], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return f"{time.perf_counter() - start_time:.1f} s"


def measure_commands(_: float) -> Rows:
    with tempfile.TemporaryDirectory() as directory:
        yield "`--help`", time_command(directory, "--help")
        for task in ("3m", "25m"):
            overrides = "with", f"env_args.map_name={task}"
            yield (
                f"`evaluate`, MCS, 200 episodes of {task}",
                time_command(directory, "evaluate", "pretrained:mcs_marine", *overrides),
            )
        for task in ("terran_5_vs_5", "zerg_20_vs_20"):
            scenario_arguments = "--env-config=sc2v2", "with", f"env_args.map_name={task}", f"dataset_path={task}"
            yield (
                f"`collect`, 6,000 random episodes of {task}",
                time_command(directory, "collect", "--config=random", *scenario_arguments),
            )
            yield (
                f"`pretrain`, 50 updates on {task}",
                time_command(directory, "pretrain", *scenario_arguments, "pretrain.steps=50"),
            )


def measure_start_up(_: float) -> Rows:
    """Training starts when the evaluation at step 0 has been logged."""
    for method, environment in ("mcs", "sc2_multitask"), ("mappo", "sc2"), ("qmix", "sc2"):
        with tempfile.TemporaryDirectory() as directory:
            start_time = datetime.now(UTC).replace(tzinfo=None)
            time_command(directory, f"--config={method}", f"--env-config={environment}", "with", "t_max=8000")
            (log,) = Path(directory).rglob("metrics.jsonl")
            first = [line for line in map(json.loads, log.read_text().splitlines()) if line["t_env"] == 0][-1]
            seconds = (datetime.fromisoformat(first["timestamp"]) - start_time).total_seconds()
            yield f"Command to first training step, {method} on {environment}", f"{seconds:.1f} s"


def main() -> None:
    measurements = measure_start_up, measure_commands, measure_environments, measure_policy, measure_pettingzoo
    parts = {function.__name__.removeprefix("measure_"): function for function in measurements}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--seconds", type=float, default=1, help="per rate")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown_parts.pop()}; choose from {', '.join(parts)}")
    print("| Work | Speed |\n|---|---|")
    for name in arguments.parts or parts:
        for work, speed in parts[name](arguments.seconds):
            print(f"| {work} | {speed} |", flush=True)


if __name__ == "__main__":
    main()
