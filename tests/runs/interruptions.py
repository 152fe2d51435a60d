"""Interrupting runs, and comparing them with uninterrupted reference runs."""

import pytest
import torch
from support import read_json, read_logged_metrics
from torch.testing import assert_close

from commarl.experiment import base_trainer, checkpoint_manager, trainer
from commarl.experiment.launch import start_run
from commarl.storage.checkpoints import STATE, find_checkpoint
from commarl.tracking.callback import Callback

FREQUENT_LOGGING = "t_max=960", "log_interval=300", "test_interval=500", "test_nepisode=1"
TINY_STAGES = "collect.config=random", "collect.episodes=20", "pretrain.steps=2", "pretrain.episodes=4"


@pytest.fixture(autouse=True)
def disable_clock_and_figures(monkeypatch):
    """Make checkpoints independent of the machine's speed, and skip figures, which take longer than these runs."""
    monkeypatch.setattr(
        checkpoint_manager.CheckpointManager, "is_recovery_point_due", lambda _, ignore_interval=False: ignore_interval
    )
    monkeypatch.setattr(checkpoint_manager, "SAVE_TIMEOUT_SECONDS", 1e6)
    monkeypatch.setattr(base_trainer, "ITERATION_TIMEOUT_SECONDS", 1e6)
    monkeypatch.setattr(trainer, "ITERATION_TIMEOUT_SECONDS", 1e6)
    monkeypatch.setattr(trainer, "draw_learning_curve", lambda *_: None)


class Killed(BaseException):
    """Simulates SIGKILL: the job saves no checkpoint."""


class TriggerCallback(Callback):
    """Once `step` is reached, calls `action` if one is given, and otherwise requests a stop."""

    def __init__(self, step, unit="steps", action=None):
        self.step = step
        self.unit = unit
        self.action = action
        self.run_directories = []
        self.messages = []

    def on_run_start(self, run_directory):
        self.run_directories.append(run_directory)

    def on_message(self, text):
        self.messages.append(text)

    def on_progress(self, done, total, unit, *_):
        if unit == self.unit and done >= self.step:
            self.stop_requested = self.action is None
            if self.action:
                self.action()


def kill(*_):
    raise Killed


def run_until_interrupted(config, callback, error=KeyboardInterrupt):
    with pytest.raises(error):
        start_run(config, callback)
    (run_directory,) = callback.run_directories
    return run_directory


def list_saved_steps(run_directory, pattern="agent.th"):
    return sorted(int(path.parent.name) for path in run_directory.glob(f"models/[0-9]*/{pattern}"))


def load_weights(run_directory, step=0):
    directory = find_checkpoint(run_directory, step).directory
    return {
        str(path.relative_to(directory)): torch.load(path) for path in directory.glob("**/*.th") if path.name != STATE
    }


def assert_same_run(resumed_run, reference_run):
    for step in (0, "best"):
        assert_close(load_weights(resumed_run, step), load_weights(reference_run, step), rtol=0, atol=0)
    assert read_logged_metrics(resumed_run) == read_logged_metrics(reference_run)
    assert read_json(resumed_run / "info.json") == read_json(reference_run / "info.json")
    assert (
        read_json(resumed_run / "summary.json")["status"]
        == read_json(resumed_run / "run.json")["status"]
        == "COMPLETED"
    )
