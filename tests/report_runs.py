"""Small run directories with specified scores, for the tests of `report`."""

import csv
import json
from itertools import count
from pathlib import Path

from commarl.storage.run_directory import RunDirectory


def write_run(
    name, seed, win_rates, steps=None, status="COMPLETED", backend="sim-v1", unseen=(), root="results", **settings
):
    """`win_rates` has each task's win rate per evaluation. Returns are 20 times those; a step is 0.01 s."""
    win_rates = win_rates if isinstance(win_rates, dict) else {"3m": win_rates}
    tasks = [task for task in win_rates if task not in unseen]
    steps = steps or [100 * index for index in range(len(win_rates[tasks[0]]))]
    kind = settings.pop("kind", "training")
    has_wins = settings.pop("has_wins", True)
    group_count = settings.pop("teams", 1)
    parent = Path(root, "sacred", name.replace("/", "_"), f"{'+'.join(tasks)}-{backend}")
    run_directory = RunDirectory(next(path for number in count(1) if not (path := parent / str(number)).exists()))
    run_directory.path.mkdir(parents=True)
    env_args = {"tasks": tasks, "sight_ratio": 1.0} | settings.pop("env_args", {})
    config = {"name": name, "seed": seed, "env": "sc2", "t_max": 200, "test_nepisode": 32, "checkpoint_path": ""}
    config |= {"lr": 0.001, "channel": {"drop": 0}, "env_args": env_args} | settings
    (run_directory.path / "config.json").write_text(json.dumps(config))
    for index, step in enumerate(steps):
        metrics = {f"{task}/test_return_mean": 20 * rates[index] for task, rates in win_rates.items()}
        metrics |= {f"{task}/test_battle_won_mean": rates[index] for task, rates in win_rates.items() if has_wins}
        run_directory.append_metrics(step, step / 100, metrics)
    final_scores = {
        task: {"win_rate": rates[-1] if has_wins else None, "return_mean": 20 * rates[-1]}
        for task, rates in win_rates.items()
    }
    summary = {"status": status, "kind": kind, "name": name, "backend": backend, "seed": seed, "t_env": steps[-1]}
    summary |= {
        "tasks": {task: final_scores[task] for task in tasks},
        "unseen_tasks": {task: final_scores[task] for task in unseen},
    }
    run_directory.write_summary(summary | {"wall_seconds": steps[-1] / 100, "device": "cpu", "teams": group_count})
    return run_directory.path


def write_evaluation(run, win_rates, step=200, **overrides):
    """Write a run directory as `evaluate RUN with ...` does."""
    config = json.loads((run / "config.json").read_text())
    config |= overrides | {"env_args": config["env_args"] | overrides.get("env_args", {})}
    config |= {"checkpoint_path": str(run.resolve()), "evaluate": True, "kind": "evaluation", "root": run.parts[0]}
    return write_run(win_rates={task: [rate] for task, rate in win_rates.items()}, steps=[step], **config)


def write_fork_run(path, steps, win_rates, status="RUNNING", times=None, **settings):
    """Write a run directory as PyMARL does or, with `times` in seconds, as EPyMARL does."""
    path = Path(path)
    path.mkdir(parents=True)
    config = {"name": "qmix", "seed": 7, "env": "sc2", "env_args": {"map_name": "3m", "seed": None}}
    config |= {"t_max": 200, "test_interval": 100, "checkpoint_path": "", "evaluate": False} | settings
    returns = [{"dtype": "float64", "py/object": "numpy.float64", "value": 20 * rate} for rate in win_rates]
    info = {"test_battle_won_mean": win_rates, "test_return_mean": returns}
    info |= {f"{name}_T": steps for name in info}
    timestamps = [f"2024-01-01T00:00:{second:02}.500000" for second in times or ()]
    metrics = {"test_battle_won_mean": {"steps": steps, "values": win_rates, "timestamps": timestamps}} if times else {}
    sacred_run = {"status": status, "start_time": "2024-01-01T00:00:00.500000"}
    for name, content in {"config": config, "info": info, "metrics": metrics, "run": sacred_run}.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


def read_report_rows(pattern, *keys):
    """Return the columns `keys` of the only CSV file in out/ that matches `pattern`, with numbers parsed."""

    def parse_cell(text):
        try:
            return round(float(text), 6)
        except ValueError:
            return text or None

    (path,) = Path("out").glob(pattern)
    with path.open(newline="", encoding="utf-8") as file:
        return [tuple(parse_cell(row[key]) for key in keys) for row in csv.DictReader(file)]
