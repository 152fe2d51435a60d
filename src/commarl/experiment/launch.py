"""Starting and resuming runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from commarl.configuration.config import Config, load_run_config
from commarl.errors import UserError, format_suggestion
from commarl.experiment.checkpoint_manager import find_recovery_point
from commarl.experiment.evaluation import evaluate
from commarl.experiment.first_update import validate_first_update
from commarl.experiment.sight_sweep import sweep_sight
from commarl.experiment.tactic.offline_trainer import OfflineTrainer
from commarl.experiment.tactic.staged_run import StagedRun
from commarl.experiment.trainer import Trainer
from commarl.storage.checkpoints import Checkpoint
from commarl.storage.run_directory import RunDirectory
from commarl.tracking.callback import Callback
from commarl.tracking.recorder import RESUMABLE_SETTINGS, record_resume


def start_run(config: Config, callback: Callback) -> RunDirectory:
    """Train, after any offline stages that the method needs. With `evaluate=True`, only evaluate."""
    if config.run.evaluate:
        return evaluate(config, callback)
    return _prepare_new_training(config, callback).run()


def resume_run(path: Path, overrides: Sequence[str], callback: Callback) -> RunDirectory:
    """Like `finish_run`, but raises UserError if the run is already finished."""
    return _continue_run(path, overrides, callback, allow_finished=False)


def finish_run(path: Path, callback: Callback, overrides: Sequence[str] = ()) -> RunDirectory:
    """Complete the run in `path` from any state, appending to its logs."""
    return _continue_run(path, overrides, callback, allow_finished=True)


def _prepare_new_training(config: Config, callback: Callback) -> Trainer | StagedRun:
    if config.agent_class.PRETRAINED and not config.checkpoint:
        return StagedRun(config, callback)
    trainer = Trainer(config, callback)
    validate_first_update(trainer)
    return trainer


def _continue_run(path: Path, overrides: Sequence[str], callback: Callback, allow_finished: bool) -> RunDirectory:
    run_directory = RunDirectory.open(path)
    with run_directory.acquire_lock():
        summary = run_directory.read_summary()
        run_kind = summary["kind"]
        completed = summary["status"] == "COMPLETED"
        config = _load_resume_config(run_directory, overrides)
        if completed and (run_kind != "training" or summary["t_env"] >= config.run.t_max):
            if allow_finished:
                callback.on_run_start(path)
                return run_directory
            hint = " To train it further, add: with t_max=N" if run_kind == "training" else ""
            raise UserError(f"{path} is finished, at step {summary['t_env']}.{hint}")
        backend = config.env.get_backend_label()
        if summary["backend"] != backend:
            raise UserError(f"{path} ran on {summary['backend']}, and cannot resume on {backend}.")

        recovery_point = find_recovery_point(run_directory, callback)
        if recovery_point is None:
            if completed:
                raise UserError(f"{path} has no checkpoint to resume from.")
            config = _make_restart_config(config, run_directory)
        if run_kind not in ("training", "pretraining"):
            record_resume(run_directory, config, step=0)
            return _repeat_evaluation(run_directory, config, callback)

        job: Trainer | OfflineTrainer | StagedRun
        if run_kind == "pretraining":
            job = OfflineTrainer(config, callback, recovery_point)
        elif recovery_point:
            job = Trainer(config, callback, recovery_point)
        else:
            job = _prepare_new_training(config, callback)
        step = recovery_point.step if recovery_point else 0
        callback.on_message(f"resuming from step {step:,}" if recovery_point else "no checkpoint yet: restarting")
        for key, (old_value, new_value) in record_resume(run_directory, config, step).items():
            callback.on_message(f"{key}: {old_value} -> {new_value}")
        return job.run(run_directory)


def _load_resume_config(run_directory: RunDirectory, overrides: Sequence[str]) -> Config:
    stored_config = run_directory.read_stored_config()
    for override in overrides:
        key, _, value = override.partition("=")
        # Pre-training compares a moved dataset with the digest of the one that it started on.
        is_moved_dataset = key == "dataset_path" and run_directory.read_summary()["kind"] == "pretraining"
        if key not in RESUMABLE_SETTINGS and not is_moved_dataset and not _matches_stored(key, value, stored_config):
            raise UserError(f"'{key}' cannot change on resume. {format_suggestion(key, RESUMABLE_SETTINGS)}")
    if stored_config["checkpoint_path"]:
        # With evaluate=True, the checkpoint's settings would take precedence over the run's own.
        overrides = [*overrides, "evaluate=False"]
    config = load_run_config(run_directory.path, list(overrides))
    stored_values = {key: stored_config[key] for key in ("checkpoint_path", "load_step", "evaluate")}
    return replace(config, run=config.run.model_copy(update=stored_values))


def _matches_stored(key: str, value: str, stored_config: dict[str, Any]) -> bool:
    """Return whether an override repeats the stored value, or only gives a new path for a plug-in's file."""
    stored_value: Any = stored_config
    for name in key.split("."):
        stored_value = stored_value.get(name) if isinstance(stored_value, dict) else None
    if key in ("agent", "env_args.key") and ".py:" in value and ".py:" in str(stored_value):
        return value.rpartition(":")[2] == stored_value.rpartition(":")[2]
    return stored_value is not None and value == str(stored_value)


def _make_restart_config(config: Config, run_directory: RunDirectory) -> Config:
    """Return `config` with the run's initial checkpoint and inputs, and its current results directory."""
    summary = run_directory.read_summary()
    checkpoint = None
    if summary["started_from"]:
        checkpoint = Checkpoint(Path(summary["started_from"]))
        checkpoint.verify(with_state=False)
    results_directory = run_directory.find_results_directory() or run_directory.path.resolve()
    absolute_paths = {
        key: str(summary["working_directory"] / Path(path).expanduser())
        for key in ("dataset_path", "pretrained_path")
        if (path := getattr(config.offline, key))
    }
    return replace(
        config,
        run=config.run.model_copy(update={"local_results_path": str(results_directory)}),
        offline=config.offline.model_copy(update=absolute_paths),
        checkpoint=checkpoint,
    )


def _repeat_evaluation(run_directory: RunDirectory, config: Config, callback: Callback) -> RunDirectory:
    summary = run_directory.read_summary()
    if summary["kind"] == "evaluation":
        run_directory.truncate_logs({})
        return evaluate(config, callback, run_directory)
    if summary["kind"] == "sight_sweep" and summary["runs"] == 1:
        return sweep_sight([config], summary["ratios"], callback, run_directory)
    raise UserError(f"{run_directory.path} has no state to resume from. Run its command again.")
