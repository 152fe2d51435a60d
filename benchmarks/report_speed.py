"""Time `report` on synthetic runs in the shape of TACTIC's main study.

5 methods x 9 scenarios x 3 sight ratios x 5 seeds are 675 runs, each with an evaluation under 7 ratios.
One more run is damaged. The configs are real ones; the scores are invented, and mean nothing.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import count, product
from pathlib import Path

METHODS = ("tactic", "qmix", "qmix_att", "ndq", "tarmac")
TASKS = [f"{race}_{size}_vs_{size}" for race in ("protoss", "terran", "zerg") for size in (5, 10, 20)]
TRAIN_RATIOS, TEST_RATIOS, SEEDS, T_MAX = (0.2, 1.0, 5.0), (0.2, 0.5, 0.75, 1.0, 2.0, 3.0, 5.0), 5, 10_000_000
OTHERS = ("ep_length_mean", "dead_allies_mean", "dead_enemies_mean", "return_std", "link_rate", "payload_bits_per_step")
LOSSES = ("loss", "grad_norm", "td_error_abs", "q_taken_mean", "target_mean", "epsilon", "episode")


def draw_scores(chance, episodes):
    rate = min(
        1, max(0, round(episodes * chance + random.gauss(0, math.sqrt(episodes * chance * (1 - chance)))) / episodes)
    )
    return {"battle_won_mean": rate, "return_mean": 8 + 12 * rate + random.random()} | dict.fromkeys(OTHERS, math.pi)


def write_run(directory, config, kind, last, lines):
    directory.mkdir(parents=True)
    task = {"win_rate": last["battle_won_mean"], "episodes": config["test_nepisode"]} | last
    summary = {"format": 1, "status": "COMPLETED", "kind": kind, "name": config["name"], "backend": "sim-v1"}
    summary |= {"seed": config["seed"], "t_env": T_MAX, "wall_seconds": 1.0, "device": "cpu"}
    summary |= {"mean_win_rate": task["win_rate"], "tasks": {config["env_args"]["map_name"]: task}}
    for name, content in {"config": config, "summary": summary, "run": {"status": "COMPLETED"}}.items():
        (directory / f"{name}.json").write_text(json.dumps(content, indent=1))
    (directory / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_study(root, tests):
    from commarl.configuration.config import load_config

    random.seed(0)
    for (rank, method), task in product(enumerate(METHODS), TASKS):
        base = load_config(method, "sc2v2", [f"env_args.map_name={task}", f"t_max={T_MAX}"]).to_dict()
        directories = (root / "sacred" / method / f"{task}-sim-v1" / str(number) for number in count(1))
        for ratio, seed in product(TRAIN_RATIOS, range(SEEDS)):
            config = base | {"seed": seed, "env_args": base["env_args"] | {"sight_ratio": ratio}}
            top, speed, lines = random.gauss(0.65 - 0.06 * rank, 0.04), random.gauss(3000 - 300 * rank, 100), []
            for index in range(tests + 1):
                step = min(T_MAX, index * T_MAX // tests + random.randrange(500) * (index > 0))
                last = draw_scores(top * (1 - math.exp(-step / (1e6 + 4e5 * rank))), 32)
                when = {"t_env": step, "seconds": round(step / speed, 3), "timestamp": "2026-01-01T00:00:00.000000"}
                for prefix, more in (("", dict.fromkeys(LOSSES, math.e)), ("test_", {})):
                    named = {f"{own}{prefix}{name}": last[name] for own in (f"{task}/", "") for name in last}
                    lines.append(when | {"metrics": named | more})
            write_run(trained := next(directories), config, "training", last, lines)
            for tested in TEST_RATIOS:
                changes = {"checkpoint_path": str(trained), "evaluate": True, "test_nepisode": 200}
                changes["env_args"] = base["env_args"] | {"sight_ratio": tested}
                last = draw_scores(top * math.exp(-(0.02 + 0.1 * rank) * math.log(tested / ratio) ** 2), 200)
                write_run(next(directories), config | changes, "evaluation", last, [])
    write_run(damaged := next(directories), config, "training", last, [])
    (damaged / "summary.json").write_text('{"format": 1, "sta')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=1000, help="per run; 1,000 is PyMARL2's number, and takes 1.3 GB")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="leave the runs and the report here, or reuse its runs"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).resolve()
        if not (root / "sacred").exists():
            # In a process of its own, because a child's peak memory starts from its parent's.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_study, (root, arguments.tests))
        program, start_time = Path(__file__).parents[1] / "src" / "main.py", time.perf_counter()
        child = subprocess.Popen([sys.executable, program, "report", root / "sacred", "--out", root / "report"])
        _, status, usage = os.wait4(child.pid, 0)
        seconds, peak = time.perf_counter() - start_time, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        print(f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU-s, peak memory {peak:.0f} MB")
        return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
