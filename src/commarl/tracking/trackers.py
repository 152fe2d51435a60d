"""Forwarding a run's metrics to TensorBoard and to Weights & Biases."""

import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path

from commarl.configuration.config import Config
from commarl.configuration.run_settings import RunSettings
from commarl.storage.checkpoints import STATE
from commarl.storage.run_directory import RunDirectory
from commarl.storage.summary import Summary
from commarl.utils.optional_dependencies import import_optional


class Tracker(ABC):
    @abstractmethod
    def __init__(self, config: Config, run_directory: Path, summary: Summary) -> None: ...

    @abstractmethod
    def log_metrics(self, t_env: int, metrics: dict[str, float]) -> None: ...

    def on_checkpoint_kept(self, checkpoint: Path) -> None:  # noqa: B027
        """Called for each saved checkpoint directory that will never be pruned."""

    @abstractmethod
    def close(self, status: str) -> None: ...


def select_tracker_classes(run: RunSettings) -> list[type[Tracker]]:
    """Return the enabled trackers. Raises UserError if one needs a package that is not installed."""
    tracker_classes: list[type[Tracker]] = []
    if run.use_tensorboard:
        tracker_classes.append(TensorBoardTracker)
    if run.use_wandb:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # otherwise even an offline run would use the network
        import_optional("wandb", "wandb")
        tracker_classes.append(WandbTracker)
    return tracker_classes


def _get_log_location(run_directory: Path) -> tuple[Path, str]:
    """Return the root for tracker files and the run's name in it. A run outside a results directory is its own root."""
    parts = run_directory.resolve().parts
    if results_directory := RunDirectory(run_directory).find_results_directory():
        return results_directory, "_".join(parts[-3:])
    return run_directory, parts[-1]


class TensorBoardTracker(Tracker):
    def __init__(self, config: Config, run_directory: Path, summary: Summary) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and most runs do not use it

        log_root, run_name = _get_log_location(run_directory)
        t_env = summary["t_env"]
        self.writer = SummaryWriter(str(log_root / "tb_logs" / run_name), purge_step=t_env + 1 if t_env else None)

    def log_metrics(self, t_env: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, t_env)

    def close(self, status: str) -> None:
        self.writer.close()


class WandbTracker(Tracker):
    """A resumed run keeps its id. Seeds of one method and task list form a group."""

    def __init__(self, config: Config, run_directory: Path, summary: Summary) -> None:
        import wandb

        run = config.run
        log_root, run_name = _get_log_location(run_directory)
        self.save_model = run.wandb_save_model
        self.run = wandb.init(
            entity=run.wandb_team,
            project=run.wandb_project or "commarl",
            mode=run.wandb_mode,
            dir=log_root,
            id=summary["id"],
            resume="allow" if run.wandb_mode == "online" else None,
            name=run_name,
            group=f"{run.name}_{config.tasks_label}"[:100] + f"-{summary['backend']}",
            job_type=summary["kind"],
            config=config.to_dict() | {"backend": summary["backend"]},
            allow_val_change=True,  # a resume may change t_max
            reinit="create_new",  # a pre-training stage is nested in its training run
            settings=wandb.Settings(console="off", quiet=True),
        )

    def log_metrics(self, t_env: int, metrics: dict[str, float]) -> None:
        self.run.log(metrics, step=t_env)

    def on_checkpoint_kept(self, checkpoint: Path) -> None:
        if self.save_model:
            copy_directory = Path(self.run.dir, "models", checkpoint.name)
            shutil.copytree(checkpoint, copy_directory, ignore=shutil.ignore_patterns(STATE), dirs_exist_ok=True)
            for path in copy_directory.rglob("*.*"):
                self.run.save(path, base_path=self.run.dir, policy="now")

    def close(self, status: str) -> None:
        self.run.finish(exit_code=int(status != "COMPLETED"))
