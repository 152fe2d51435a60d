"""Online training: iterations of rollout and update, with periodic logging, evaluation and checkpoints."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from commarl.configuration.config import Config
from commarl.errors import UserError
from commarl.experiment.agent_groups import AgentGroups
from commarl.experiment.base_trainer import BaseTrainer
from commarl.experiment.checkpoint_manager import SaveRequest, TrainingPosition
from commarl.experiment.construction import build_runners, load_agent_weights, load_learner_weights
from commarl.experiment.evaluation import evaluate_agents, record_evaluation
from commarl.learners.base import Stats
from commarl.runners.task_runner import TaskRunner
from commarl.runtime.signals import ITERATION_TIMEOUT_SECONDS, defer_interrupt
from commarl.storage.checkpoints import Checkpoint
from commarl.storage.replay_archive import ReplayArchive
from commarl.storage.run_directory import RunDirectory
from commarl.storage.summary import Summary
from commarl.tracking.callback import Callback
from commarl.tracking.metrics import average_metrics, compute_episode_metrics, compute_ranking_score, get_primary_scores
from commarl.tracking.plots import draw_learning_curve
from commarl.tracking.recorder import Recorder
from commarl.utils.files import remove_directory


def convert_finite_stats(stats: Stats, step: int) -> dict[str, float]:
    """Convert `stats` to floats. A non-finite value aborts the run before it can reach a checkpoint."""
    values = torch.stack([value.float().cpu() for value in stats.values()]).tolist() if stats else []
    for name, value in zip(stats, values, strict=True):
        if not math.isfinite(value):
            raise UserError(f"training diverged: {name} is {value} at step {step}. Earlier checkpoints are kept.")
    return dict(zip(stats, values, strict=True))


def run_recorded_training(recorder: Recorder, train: Callable[[Recorder], None]) -> RunDirectory:
    """Record `train` as a run. With `save_model=False`, delete its recovery points once it has completed."""
    run_directory = recorder.record_run(train)
    if not recorder.config.run.save_model:
        remove_directory(run_directory.models)
    return run_directory


@dataclass
class TrainerState:
    """The trainer's own part of state.th. The runners and learners save theirs."""

    stats: list[dict[str, float]]  # the latest learner statistics of each agent group
    first_step: int = 0  # `t_env` when the run started
    train_seconds: float = 0.0
    # The step at which each periodic action last ran: "runner", "learner", "log", "test" or "save".
    last_periodic_steps: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "first_step": self.first_step,
            "last": self.last_periodic_steps,
            "train_seconds": self.train_seconds,
            "stats": self.stats,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TrainerState":
        return cls(
            first_step=stored["first_step"],
            last_periodic_steps=stored["last"],
            train_seconds=stored["train_seconds"],
            stats=stored["stats"],
        )


class Trainer(BaseTrainer):
    """Trains every agent group of a config, each once per iteration."""

    LOGS_BEFORE_FIRST_ITERATION = True

    def __init__(
        self,
        config: Config,
        callback: Callback,
        recovery_point: Checkpoint | None = None,
        messengers: Mapping[str, Checkpoint] | None = None,
        verbose: bool = True,
    ) -> None:
        """Load the agents' weights, then build the learners around them.

        `messengers` holds TACTIC's pre-trained modules by task. `verbose` reports the setup to `callback`.
        """
        self.agent_groups = AgentGroups(config, callback, verbose)  # loads the agents of `config.checkpoint`
        load_agent_weights(self.agent_groups, recovery_point, messengers)
        self.group_runners, self.estimated_bytes = build_runners(self.agent_groups, verbose)
        if checkpoint := recovery_point or config.checkpoint:
            load_learner_weights(self.agent_groups, self.group_runners, checkpoint)
        self.replay_archive = ReplayArchive(
            [buffer for runner in self.group_runners for buffer in runner.learner.replay_buffers]
        )
        self.state = TrainerState(stats=[{} for _ in self.group_runners])
        self.iteration_seconds = 0.0  # of the latest iteration
        super().__init__(config, callback, recovery_point)
        if config.checkpoint and not recovery_point:
            self._set_first_step(config.checkpoint)

    def _set_first_step(self, checkpoint: Checkpoint) -> None:
        """Start at the checkpoint's step, as PyMARL does, except when fine-tuning on other tasks."""
        task_names = self.config.task_names
        trained_tasks = checkpoint.read_manifest().get("trained_on", task_names)
        if set(trained_tasks) != set(task_names):
            self.callback.on_message(
                f"fine-tuning a policy trained on {', '.join(trained_tasks)}: steps and schedules start at 0"
            )
            return
        for runner in self.group_runners:
            runner.t_env = checkpoint.step // len(self.group_runners)
        self._require_steps_left()
        self.state.first_step = self.t_env

    def _require_steps_left(self) -> None:
        if self.is_finished:
            raise UserError(f"t_max={self.config.run.t_max} must exceed the checkpoint's step, {self.t_env}.")

    def state_dict(self) -> dict[str, Any]:
        return self.state.to_dict() | {"runners": [runner.state_dict() for runner in self.group_runners]}

    def load_state_dict(self, state: dict[str, Any], recovery_point: Checkpoint) -> None:
        self.state = TrainerState.from_dict(state)
        for runner, runner_state in zip(self.group_runners, state["runners"], strict=True):
            runner.load_state_dict(runner_state)
        self.replay_archive.restore(recovery_point, state)
        # A run that had reached its own t_max resumes only to write its final evaluation and files.
        if self.t_env < recovery_point.read_manifest()["config"]["t_max"]:
            self._require_steps_left()

    def get_modules(self) -> dict[str, nn.Module]:
        modules: dict[str, nn.Module] = {}
        for group, runner in zip(self.agent_groups.groups, self.group_runners, strict=True):
            modules[f"{group.subdirectory}agent.th"] = group.agent
            for name, module in runner.learner.modules.items():
                modules[f"{group.subdirectory}{name}.th"] = module
        return modules

    @property
    def t_env(self) -> int:
        return sum(runner.t_env for runner in self.group_runners)

    @property
    def position(self) -> TrainingPosition:
        return TrainingPosition(self.t_env, dict(self.state.last_periodic_steps))

    @property
    def is_finished(self) -> bool:
        return self.t_env >= self.config.run.t_max

    @property
    def stats(self) -> list[dict[str, float]]:
        return self.state.stats

    @property
    def steps_per_second(self) -> float:
        state = self.state
        return (self.t_env - state.first_step) / state.train_seconds if state.train_seconds else 0.0

    @property
    def task_runners(self) -> list[TaskRunner]:
        return [task_runner for runner in self.group_runners for task_runner in runner.task_runners]

    def train_iteration(self) -> None:
        start_time = time.perf_counter()
        progress = self.t_env / self.config.run.t_max
        for runner, stats in zip(self.group_runners, self.stats, strict=True):
            stats |= convert_finite_stats(runner.train_iteration(progress), self.t_env)
        self.iteration_seconds = time.perf_counter() - start_time
        self.state.train_seconds += self.iteration_seconds

    def run(self, run_directory: RunDirectory | None = None) -> RunDirectory:
        """Train as a recorded run, in `run_directory` if this is a resume and otherwise in a new directory."""
        with closing(self):
            recorder = Recorder(
                self.config, self.callback, self.describe_run(), run_directory, self.get_custom_mixer_name()
            )
            return run_recorded_training(recorder, self.train)

    def train(self, recorder: Recorder) -> None:
        super().train(recorder)
        draw_learning_curve(recorder.run_directory, self.config.task_names, recorder.summary)

    def close(self) -> None:
        with ExitStack() as cleanup:
            for runner in self.task_runners:
                cleanup.callback(runner.env.close)

    def describe_run(self) -> Summary:
        """Return the initial entries of the run's summary."""
        return {
            **self.restored_summary,
            "status": "RUNNING",
            "kind": "training",
            "teams": len(self.group_runners),
            "estimated_memory_bytes": self.estimated_bytes,
            "bits_per_sender": self.agent_groups.measure_message_bits(),
            **self.agent_groups.describe_device(),
        }

    def get_custom_mixer_name(self) -> str | None:
        return self.group_runners[0].learner.get_custom_mixer_name()

    def _describe_checkpoints(self) -> dict[str, Any]:
        return {"backend": self.config.env.get_backend_label(), "trained_on": self.config.task_names}

    def _get_replay_archive(self) -> ReplayArchive:
        return self.replay_archive

    def _has_work_left(self) -> bool:
        return not self.is_finished or self._is_due("test", self.config.run.test_interval)

    def _is_due(self, periodic_action: str, interval: int) -> bool:
        """A periodic action runs at the first step, after every `interval` steps, and at the last step."""
        if periodic_action not in self.state.last_periodic_steps:
            return True
        elapsed_steps = self.t_env - self.state.last_periodic_steps[periodic_action]
        return elapsed_steps >= interval or (elapsed_steps > 0 and self.is_finished)

    def _run_periodic_actions(self, recorder: Recorder) -> SaveRequest:
        settings = self.config.run
        t_env = self.t_env
        log_interval_passed = self._log_metrics(recorder)
        evaluated = False
        if self._is_due("test", settings.test_interval):
            evaluated = self._run_evaluation(recorder)
        scores = get_primary_scores(recorder.summary["tasks"])
        self.callback.on_progress(t_env, settings.t_max, "steps", self.steps_per_second, scores)
        if log_interval_passed or evaluated:
            self.callback.on_log_interval()

        save_is_due = settings.save_model and self._is_due("save", settings.save_model_interval)
        if save_is_due:
            self.state.last_periodic_steps["save"] = t_env
        is_new_best = evaluated and recorder.best_step == t_env
        # A signal aborts an iteration that exceeds the timeout, which loses the steps since the last recovery point.
        iteration_is_slow = self.iteration_seconds > ITERATION_TIMEOUT_SECONDS / 2
        return SaveRequest(
            requires_weights=save_is_due or is_new_best,
            should_save_state=save_is_due or iteration_is_slow,
            exempt_from_pruning=self.state.last_periodic_steps.get("save") == t_env,
        )

    def _log_metrics(self, recorder: Recorder) -> bool:
        """Log the metrics that are due. Returns whether `log_interval` has passed."""
        settings = self.config.run
        intervals = {
            "runner": settings.runner_log_interval or settings.log_interval,
            "learner": settings.learner_log_interval or settings.log_interval,
            "log": settings.log_interval,
        }
        due_actions = [name for name, interval in intervals.items() if self._is_due(name, interval)]
        metrics: dict[str, float] = {}
        if "runner" in due_actions:
            episodes = {runner.env.spec.name: runner.pop_episode_stats() for runner in self.task_runners}
            metrics |= compute_episode_metrics(episodes)
        if "learner" in due_actions:
            metrics |= average_metrics(self.stats)
        if "log" in due_actions:
            metrics["episode"] = sum(runner.episode_count for runner in self.group_runners)
            if discarded_count := sum(runner.discarded_count for runner in self.task_runners):
                metrics["discarded_episodes"] = discarded_count
                recorder.update_summary(discarded_episodes=discarded_count)
        if metrics:
            recorder.log_metrics(self.t_env, metrics)
        recorder.update_summary(t_env=self.t_env, steps_per_second=round(self.steps_per_second, 1))
        self.state.last_periodic_steps |= dict.fromkeys(due_actions, self.t_env)
        return "log" in due_actions

    def _run_evaluation(self, recorder: Recorder) -> bool:
        """Return whether it completed. It changes no state, so a signal aborts it at once and a resume repeats it."""
        results = None
        with suppress(KeyboardInterrupt), defer_interrupt(0):
            if not self.callback.stop_requested:
                scenario_copies = recorder.get_scenario_copies()
                results = evaluate_agents(self.agent_groups, f"test {self.t_env}", None, scenario_copies)
        if results is None:
            self.callback.stop_requested = True
            return False
        record_evaluation(recorder, self.t_env, results)
        self.state.last_periodic_steps["test"] = self.t_env
        summary = recorder.summary
        score = compute_ranking_score(summary["tasks"])
        if self.config.run.save_model and ("best" not in summary or score >= summary["best"]["score"]):
            recorder.update_summary(
                best={"t_env": self.t_env, "mean_win_rate": summary["mean_win_rate"], "score": score}
            )
        return True
