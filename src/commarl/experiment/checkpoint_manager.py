"""When a run saves checkpoints, which ones it keeps, and which one a resume restores.

A recovery point is a checkpoint that holds the complete training state (state.th) as well as the weights.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from commarl.errors import UserError
from commarl.runners.finite import NonFiniteError
from commarl.runtime.memory import release_freed_memory
from commarl.runtime.signals import SAVE_TIMEOUT_SECONDS, defer_interrupt
from commarl.storage.checkpoint_writer import save_checkpoint
from commarl.storage.checkpoints import MANIFEST, STATE, Checkpoint, list_checkpoints
from commarl.storage.replay_archive import ReplayArchive
from commarl.storage.run_directory import RunDirectory
from commarl.tracking.callback import Callback
from commarl.tracking.recorder import Recorder
from commarl.utils.files import CorruptFileError, remove_directory, remove_temporary_files

MAX_RECOVERY_POINTS = 2
# The next optional recovery point waits until the last one's save time is at most this fraction of the time since.
MAX_SAVE_TIME_FRACTION = 0.01


class TrainingPosition(NamedTuple):
    """How far a run has progressed. Two positions at one step differ if a periodic action ran between them."""

    step: int
    last_periodic_steps: dict[str, int]  # periodic action -> the step at which it last ran


class SaveRequest(NamedTuple):
    """What a trainer needs saved at its current step."""

    requires_weights: bool = False
    requires_state: bool = False  # write a recovery point
    should_save_state: bool = False  # write a recovery point if MAX_SAVE_TIME_FRACTION allows it
    exempt_from_pruning: bool = False  # never prune a checkpoint of this step


class _RecoveryPointInfo(NamedTuple):
    best_step: int | None  # of the best evaluation when the recovery point was written
    segment_files: list[str]  # the replay segments that it references


def find_recovery_point(run_directory: RunDirectory, callback: Callback) -> Checkpoint | None:
    """Return the newest intact recovery point, or None if the run must restart from step 0."""
    checkpoints = list_checkpoints(run_directory.models)
    errors: list[str] = []
    recovery_point = None
    for checkpoint in reversed(checkpoints):
        try:
            if not (manifest := checkpoint.read_manifest()):
                raise CorruptFileError(f"{checkpoint.directory / MANIFEST} is missing.")
            if STATE in manifest["files"]:
                checkpoint.verify(with_state=True)
                recovery_point = checkpoint
                break
        except CorruptFileError as error:
            errors.append(str(error))

    path = run_directory.path
    summary = run_directory.read_summary()
    completed = summary["status"] == "COMPLETED"
    if not checkpoints and "saving_seconds" in summary and not completed:
        raise UserError(f"{path} has saved checkpoints, but {run_directory.models} holds none. Copy them back first.")
    would_lose_progress = recovery_point is None or (completed and recovery_point.step < summary["t_env"])
    if would_lose_progress and checkpoints and checkpoints[-1].step:
        raise UserError(
            f"{path} has no intact recovery point at its last step. {' '.join(errors[:MAX_RECOVERY_POINTS])} "
            f"To continue training from its weights in a new run, use checkpoint_path={path}"
        )
    fallback_step = recovery_point.step if recovery_point else 0
    for message in errors:
        callback.on_message(f"warning: {message} Falling back to step {fallback_step:,}.")
    return recovery_point


class CheckpointManager:
    """Saves a run's checkpoints. Prunes all but those marked `keep`, the best, and the newest recovery points."""

    def __init__(
        self,
        recorder: Recorder,
        metadata: dict[str, Any],
        archive: ReplayArchive,
        restored_position: TrainingPosition | None,
    ) -> None:
        """`metadata` goes into every manifest. Checkpoints after `restored_position` move to superseded/."""
        self.recorder = recorder
        self.models_directory = recorder.run_directory.models
        self.metadata = metadata | {"config": recorder.config.to_dict()}
        self.replay_archive = archive
        self.prunable_steps: set[int] = set()  # of checkpoints that are not marked `keep`
        self.recovery_points: dict[int, _RecoveryPointInfo] = {}  # by step
        # These three describe the newest recovery point.
        self.saved_position = restored_position
        self.last_save_time = time.monotonic()
        self.last_save_seconds = 0.0

        remove_temporary_files(self.models_directory)
        for checkpoint in reversed(list_checkpoints(self.models_directory)):
            if restored_position is None or checkpoint.step > restored_position.step:
                (checkpoint.directory / STATE).unlink(missing_ok=True)
                checkpoint.directory.rename(recorder.run_directory.make_superseded_path(checkpoint.directory.name))
            else:
                with suppress(CorruptFileError):  # a corrupt checkpoint is never pruned
                    self._register_checkpoint(checkpoint)
        self._prune_checkpoints()

    def _register_checkpoint(self, checkpoint: Checkpoint) -> None:
        manifest = checkpoint.read_manifest()
        if not manifest.get("keep", True):
            self.prunable_steps.add(checkpoint.step)
        if (checkpoint.directory / STATE).exists():
            segment_files = list(manifest.get("segments", ()))
            self.recovery_points[checkpoint.step] = _RecoveryPointInfo(manifest.get("best"), segment_files)

    def archive_episodes(self) -> None:
        with defer_interrupt(SAVE_TIMEOUT_SECONDS):
            if self.replay_archive.write_full_segments(self.models_directory):
                self._delete_unused_segments()

    def is_recovery_point_due(self, ignore_interval: bool = False) -> bool:
        """Apply the time budget and, unless `ignore_interval` is set, the interval `recovery_seconds`."""
        elapsed_seconds = time.monotonic() - self.last_save_time
        within_budget = self.last_save_seconds <= MAX_SAVE_TIME_FRACTION * elapsed_seconds
        return within_budget and (ignore_interval or elapsed_seconds >= self.recorder.config.run.recovery_seconds)

    def save_if_due(
        self,
        position: TrainingPosition,
        request: SaveRequest,
        get_modules: Callable[[], Mapping[str, nn.Module]],
        get_state: Callable[[], dict[str, Any]],
    ) -> None:
        """Save a recovery point, the weights alone, or nothing."""
        state_is_due = request.requires_state or self.is_recovery_point_due(ignore_interval=request.should_save_state)
        save_state = state_is_due and position != self.saved_position
        if not save_state and not request.requires_weights:
            return
        if self.saved_position is not None and self.saved_position.step == position.step:
            save_state = True  # this checkpoint replaces a recovery point, so it must be one too
        self.save_step(position.step, get_modules(), get_state if save_state else None, request.exempt_from_pruning)
        if save_state:
            self.saved_position = position

    def save_step(
        self,
        step: int,
        modules: Mapping[str, nn.Module],
        get_state: Callable[[], dict[str, Any]] | None,
        exempt_from_pruning: bool,
    ) -> None:
        """`modules` maps file names to networks. With `get_state`, the checkpoint is a recovery point."""
        recorder = self.recorder
        start_time = time.monotonic()
        directory = self.models_directory / str(step)
        with defer_interrupt(SAVE_TIMEOUT_SECONDS):
            contents: dict[str, Any] = {name: _copy_finite_weights(name, module) for name, module in modules.items()}
            manifest: dict[str, Any] = self.metadata | {"keep": exempt_from_pruning, "best": recorder.best_step}
            if get_state:
                recorder.write_summary()
                manifest["segments"] = self.replay_archive.get_checksums()
                contents[STATE] = get_state() | {
                    "summary": recorder.summary,
                    "log_sizes": recorder.run_directory.flush_logs(),
                    "segments": self.replay_archive.segments,
                }
            save_checkpoint(directory, contents, manifest)
            if exempt_from_pruning:
                self.prunable_steps.discard(step)
            else:
                self.prunable_steps.add(step)
            if get_state:
                self.recovery_points[step] = _RecoveryPointInfo(recorder.best_step, list(manifest["segments"]))
            self._prune_checkpoints(recorder.best_step)
        if get_state:
            del contents
            release_freed_memory()
            self.last_save_time = time.monotonic()
            self.last_save_seconds = self.last_save_time - start_time
        recorder.add_saving_time(time.monotonic() - start_time)
        if exempt_from_pruning:
            for tracker in recorder.trackers:
                tracker.on_checkpoint_kept(directory)

    def _prune_checkpoints(self, best_step: int | None = None) -> None:
        for step in sorted(self.recovery_points)[:-MAX_RECOVERY_POINTS]:
            (self.models_directory / str(step) / STATE).unlink(missing_ok=True)
            del self.recovery_points[step]
        self._delete_unused_segments()
        # A run that resumes from a recovery point needs the checkpoint that was the best at that time.
        earlier_best_steps = [info.best_step for info in self.recovery_points.values()]
        for step in self.prunable_steps - {best_step, *self.recovery_points, *earlier_best_steps}:
            with suppress(FileNotFoundError):
                remove_directory(self.models_directory / str(step))
            self.prunable_steps.remove(step)

    def _delete_unused_segments(self) -> None:
        referenced_files = (file for info in self.recovery_points.values() for file in info.segment_files)
        self.replay_archive.delete_unused_segments(self.models_directory, referenced_files)


def _copy_finite_weights(file_name: str, module: nn.Module) -> dict[str, Any]:
    """Return the module's state dict on the CPU. Raises NonFiniteError if it holds NaN or infinity."""
    weights = {name: values.cpu() for name, values in module.state_dict().items()}
    for name, values in weights.items():
        if not values.isfinite().all():
            raise NonFiniteError(f"the weight {name} for {file_name} is not finite")
    return weights
