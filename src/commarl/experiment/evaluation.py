"""Evaluating policies, during training or from a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from commarl.configuration.config import Config
from commarl.controllers.controller import ActionSelection
from commarl.experiment.agent_groups import AgentGroups
from commarl.runners.task_runner import EpisodeStats
from commarl.runtime.memory import MemoryEstimate, get_resident_bytes, require_memory
from commarl.storage.run_directory import EVALUATION_EPISODES, RunDirectory
from commarl.storage.summary import Summary
from commarl.tracking.callback import Callback
from commarl.tracking.metrics import compute_episode_metrics, summarize_task
from commarl.tracking.recorder import Recorder

MAX_EVALUATION_ENVS = 256
STANDALONE_STREAM = "evaluation"  # the seed purpose of an evaluation outside training


def get_evaluation_selection(config: Config) -> ActionSelection:
    if config.learner is None:
        return ActionSelection(testing=True)
    return config.learner_class.get_evaluation_selection(config.learner, config.run.test_greedy)


def count_parallel_envs(config: Config) -> int:
    return min(config.run.test_nepisode, MAX_EVALUATION_ENVS, config.env.get_parallel_limit())


def estimate_evaluation_memory(agent_groups: AgentGroups) -> MemoryEstimate:
    config = agent_groups.config
    tasks = [task for group in agent_groups.groups for task in (*group.tasks, *group.unseen_tasks)]
    env_count = count_parallel_envs(config)
    estimate = agent_groups.estimate_acting_memory(env_count, tasks)
    # The other tasks' worker processes stay alive for their next evaluation.
    idle_worker_count = env_count * (len(tasks) - 1)
    return estimate._replace(host=estimate.host + idle_worker_count * config.env.get_process_bytes())


def check_evaluation_memory(agent_groups: AgentGroups) -> int:
    """Raise UserError unless an evaluation fits in memory. Returns the estimated peak host memory in bytes."""
    estimates = [estimate_evaluation_memory(agent_groups)]
    return require_memory(get_resident_bytes(), estimates, agent_groups.accelerator.device, "Lower test_nepisode.")


def evaluate_agents(
    agent_groups: AgentGroups,
    purpose: str = STANDALONE_STREAM,
    replay_directory: Path | None = None,
    scenario_copies: Mapping[str, str] | None = None,
) -> dict[str, EpisodeStats]:
    """Play exactly `test_nepisode` episodes per task, with environments and noise separate from those of training.

    `purpose` names the random stream. The default differs from those in training, which selected the best checkpoint.
    `scenario_copies` maps scenario files, which may have changed since the run started, to the run's copies.
    """
    config = agent_groups.config
    action_selection = get_evaluation_selection(config)
    env_count = count_parallel_envs(config)
    results = {}
    for group in agent_groups.groups:
        for task in (*group.tasks, *group.unseen_tasks):
            runner = agent_groups.create_runner(
                group, task, env_count, purpose, config.run.test_nepisode, scenario_copies
            )
            while not runner.done:
                runner.step(action_selection)
            results[task.name] = runner.pop_episode_stats()
            if runner.discarded_count:
                agent_groups.callback.on_message(
                    f"{runner.discarded_count} evaluation episodes on {task.name} failed and were repeated"
                )
            if replay_directory:
                for path in runner.env.save_replays(replay_directory):
                    agent_groups.callback.on_message(f"replay: {path}")
            runner.env.close()
    return results


def record_evaluation(recorder: Recorder, t_env: int, results: dict[str, EpisodeStats]) -> None:
    """Log `results` and update the summary. The means over tasks exclude `test_tasks`."""
    training_results = {task: results[task] for task in recorder.config.task_names}
    task_metrics = {name: value for name, value in compute_episode_metrics(results, "test_").items() if "/" in name}
    recorder.log_metrics(t_env, task_metrics | compute_episode_metrics(training_results, "test_"))
    for task, episodes in results.items():
        columns = {name: values.round(5).tolist() for name, values in episodes.items()}
        recorder.run_directory.append_record(EVALUATION_EPISODES, {"t_env": t_env, "task": task} | columns)

    task_summaries = {task: summarize_task(episodes) for task, episodes in training_results.items()}
    unseen_summaries = {task: summarize_task(results[task]) for task in results if task not in training_results}
    if unseen_summaries:
        recorder.update_summary(unseen_tasks=unseen_summaries)
    win_rates = [summary["win_rate"] for summary in task_summaries.values()]
    mean_win_rate = None if None in win_rates else float(np.mean(win_rates))  # some environments define no win
    recorder.update_summary(
        t_env=t_env, mean_win_rate=mean_win_rate, tasks=task_summaries, test_greedy=recorder.config.run.test_greedy
    )
    recorder.write_summary()


def play_episodes(config: Config) -> dict[str, EpisodeStats]:
    """Return each task's evaluation episodes, without recording a run."""
    return evaluate_agents(AgentGroups(config, Callback()))


def evaluate(config: Config, callback: Callback, run_directory: RunDirectory | None = None) -> RunDirectory:
    """Record an evaluation as a new run, or repeat the unfinished one in `run_directory`."""
    agent_groups = AgentGroups(config, callback)
    summary: Summary = {
        "kind": "evaluation",
        "estimated_memory_bytes": check_evaluation_memory(agent_groups),
        **agent_groups.describe_device(),
    }

    def run_evaluation(recorder: Recorder) -> None:
        replay_directory = recorder.run_directory.path / "replays" if config.run.save_replay else None
        results = evaluate_agents(agent_groups, STANDALONE_STREAM, replay_directory)
        record_evaluation(recorder, config.first_step, results)

    return Recorder(config, callback, summary, run_directory).record_run(run_evaluation)
