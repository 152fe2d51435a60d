"""The loop that online training and offline pre-training share: restore, train, log, save and stop."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import nn

from commarl.configuration.config import Config
from commarl.experiment.checkpoint_manager import CheckpointManager, SaveRequest, TrainingPosition
from commarl.runners.finite import annotate_non_finite_errors
from commarl.runtime.signals import ITERATION_TIMEOUT_SECONDS, defer_interrupt
from commarl.storage.checkpoints import STATE, Checkpoint
from commarl.storage.replay_archive import ReplayArchive
from commarl.storage.summary import Summary
from commarl.tracking.callback import Callback
from commarl.tracking.recorder import Recorder


class BaseTrainer(ABC):
    """Construction validates the config, restores `recovery_point` if one is given, and writes nothing."""

    LOGS_BEFORE_FIRST_ITERATION: ClassVar[bool]

    def __init__(self, config: Config, callback: Callback, recovery_point: Checkpoint | None) -> None:
        """A subclass calls this last, once it has built everything that `load_state_dict` fills."""
        self.config = config
        self.callback = callback
        self.recovery_point = recovery_point
        self.restored_summary: Summary = {}
        self.restored_log_sizes: dict[str, int] = {}
        if recovery_point:
            state = recovery_point.read(STATE)
            self.load_state_dict(state, recovery_point)
            self.restored_summary = state["summary"]
            self.restored_log_sizes = state["log_sizes"]

    @property
    @abstractmethod
    def position(self) -> TrainingPosition: ...

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether no training iteration is left."""

    @abstractmethod
    def train_iteration(self) -> None: ...

    @abstractmethod
    def get_modules(self) -> dict[str, nn.Module]:
        """Return the networks to save, by file name within a checkpoint."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return everything that a resume needs, apart from the weights of `get_modules`."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], recovery_point: Checkpoint) -> None:
        """Restore `state`, which was read from `recovery_point`."""

    @abstractmethod
    def _describe_checkpoints(self) -> dict[str, Any]:
        """Return the metadata for every checkpoint's manifest."""

    @abstractmethod
    def _run_periodic_actions(self, recorder: Recorder) -> SaveRequest:
        """Log and evaluate if either is due at the current step."""

    def _get_replay_archive(self) -> ReplayArchive:
        return ReplayArchive()

    def _has_work_left(self) -> bool:
        return not self.is_finished

    def train(self, recorder: Recorder) -> None:
        """Train until finished. On a stop request, save a recovery point and raise KeyboardInterrupt."""
        checkpoint_manager = CheckpointManager(
            recorder,
            self._describe_checkpoints(),
            self._get_replay_archive(),
            restored_position=self.position if self.recovery_point else None,
        )
        recorder.run_directory.truncate_logs(self.restored_log_sizes)
        with annotate_non_finite_errors(lambda: self.position.step), defer_interrupt(ITERATION_TIMEOUT_SECONDS):
            if self.LOGS_BEFORE_FIRST_ITERATION:
                self._finish_step(recorder, checkpoint_manager)
            while not self.is_finished:
                self.train_iteration()
                self._finish_step(recorder, checkpoint_manager)

    def _finish_step(self, recorder: Recorder, checkpoint_manager: CheckpointManager) -> None:
        checkpoint_manager.archive_episodes()
        request = self._run_periodic_actions(recorder)
        stop_requested = self.callback.stop_requested
        if stop_requested or self.is_finished:
            request = request._replace(requires_state=True)
        checkpoint_manager.save_if_due(self.position, request, self.get_modules, self.state_dict)
        if stop_requested and self._has_work_left():
            raise KeyboardInterrupt
