"""Training one policy on its list of tasks, one iteration at a time."""

from collections.abc import Callable
from typing import Any

from commarl.data.batch import Transition
from commarl.learners.base import Learner, Stats
from commarl.runners.task_runner import TaskRunner


class MultiTaskRunner:
    """Each task has its own batch, because padding all tasks to the largest would double the computation."""

    def __init__(self, task_runners: list[TaskRunner], learner: Learner) -> None:
        self.task_runners = task_runners
        self.learner = learner
        self.t_env = 0
        self.episode_count = 0
        self.step_callbacks: list[Callable[[Transition], None]] = []  # called with every transition

    def collect_rollout(self) -> None:
        """Step every task for one rollout, and pass each step to the learner."""
        action_selection = self.learner.get_action_selection(self.t_env)
        for runner in self.task_runners:
            runner.start_step(action_selection)
        for remaining_steps in reversed(range(self.learner.settings.rollout_length)):
            for task_index, runner in enumerate(self.task_runners):
                policy_step, transition = runner.finish_step()
                if remaining_steps:
                    # A GPU selects this task's next actions while the host steps the other tasks.
                    runner.start_step(action_selection)
                self.learner.record(task_index, policy_step, transition)
                for callback in self.step_callbacks:
                    callback(transition)
                self.t_env += runner.env.n_envs
                self.episode_count += int(runner.first.sum())

    def train_iteration(self, progress: float) -> Stats:
        self.collect_rollout()
        return self.learner.update(self.t_env, progress)

    def state_dict(self) -> dict[str, Any]:
        runner_states = [runner.state_dict() for runner in self.task_runners]
        return {
            "t_env": self.t_env,
            "episodes": self.episode_count,
            "runners": runner_states,
            "learner": self.learner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.t_env = state["t_env"]
        self.episode_count = state["episodes"]
        self.learner.load_state_dict(state["learner"])
        for runner, runner_state in zip(self.task_runners, state["runners"], strict=True):
            runner.load_state_dict(runner_state)
