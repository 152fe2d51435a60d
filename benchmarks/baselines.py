"""Steps and seconds until each method first reaches a target win rate. Run it on an idle machine.

    python benchmarks/baselines.py [METHOD ...] [--target 0.8] [--minutes 10] [--with env_args.map_name=2s3z]

Each run has a process of its own. The times include the evaluations, and leave out the start-up.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

DEFAULTS = ["test_nepisode=128", "test_interval=20_000"]


def list_trainable_methods() -> list[str]:
    """Each method's main config: `mcs_paper` is a variant of `mcs`, but `qmix_att` has a network of its own."""
    from commarl.modules.agents import get_agent_class
    from commarl.settings.layers import list_config_names, merge_layers, read_config_layers

    agents = {
        name: merge_layers(read_config_layers(name, "algs", "config")).values["agent"]
        for name in list_config_names("algs")
    }
    main = [name for name, agent in agents.items() if "_" not in name or agents.get(name.split("_")[0]) != agent]
    return [name for name in main if (kind := get_agent_class(agents[name])).LEARNER and not kind.PRETRAINED]


def measure_run(method: str, seed: int, arguments: argparse.Namespace) -> str:
    from commarl.configuration.config import load_config
    from commarl.experiment.evaluation import evaluate_agents
    from commarl.experiment.trainer import Trainer
    from commarl.tracking.callback import Callback

    config = load_config(method, arguments.env_config, [*DEFAULTS, f"seed={seed}", *arguments.pairs])
    trainer = Trainer(config, Callback())
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    while True:
        due = min(trainer.t_env + config.run.test_interval, config.run.t_max)
        while trainer.t_env < due:
            trainer.train_iteration()
        results = evaluate_agents(trainer.agent_groups, f"test {trainer.t_env}")
        win_rate = sum(episodes["battle_won"].mean() for episodes in results.values()) / len(results)
        wall, cpu = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        print(f"{method}: {win_rate:.2f} after {trainer.t_env:,} steps and {cpu:.0f} CPU seconds", file=sys.stderr)
        reached = win_rate >= arguments.target
        if reached or wall >= 60 * arguments.minutes or trainer.t_env >= config.run.t_max:
            break
    device = "{device}, {precision}, {threads} threads".format(**trainer.agent_groups.accelerator.describe())
    result = f"{win_rate:.2f}{'' if reached else ' (missed)'} | {trainer.t_env:,} | {wall:.0f} | {cpu:.0f}"
    backend = config.env.get_backend_label()
    return f"| `{method}` | {', '.join(config.task_names)} | {seed} | {result} | {backend} | {device} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help="default: all that need no pre-training")
    parser.add_argument("--env-config", default="sc2")
    parser.add_argument("--target", type=float, default=0.8, help="mean evaluation win rate")
    parser.add_argument("--minutes", type=float, default=10, help="stop a run after this long")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--with", dest="pairs", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    print("| Method | Tasks | Seed | Win rate | Steps | Seconds | CPU seconds | Backend | Device |")
    print("|---" * 9 + "|", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for method in arguments.methods or list_trainable_methods():
            for seed in arguments.seeds:
                print(pool.submit(measure_run, method, seed, arguments).result(), flush=True)


if __name__ == "__main__":
    main()
