"""Memory and the cost of logging, by tenths of a run ten times the default length, and the time spent saving.

    python benchmarks/long_run.py [KEY=VALUE ...]

The run is QMIX on 3m, with the default intervals and replay. A narrow network, many environments and few updates make
it cheap, so that logging and saving are a larger fraction of it than of any real run.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from commarl.configuration.config import load_config
from commarl.experiment import trainer
from commarl.experiment.checkpoint_manager import CheckpointManager
from commarl.runtime.memory import get_resident_bytes
from commarl.tracking.text_logger import TextLogger

OVERRIDES = "t_max=20e6 hidden_dim=16 batch_size_run=512 updates_per_episode=0.001 batch_size=32 threads=1 seed=1"
seconds_by_activity = Counter[str]()


def count_as_logging(owner: object, name: str) -> None:
    function = getattr(owner, name)

    def wrapper(*arguments):
        start_time = time.thread_time()
        result = function(*arguments)
        seconds_by_activity["logging"] += time.thread_time() - start_time
        return result

    setattr(owner, name, wrapper)


def save_with_timing(checkpoint_manager, step, modules, get_state, keep, save=CheckpointManager.save_step) -> None:
    start_time = time.monotonic()  # which includes waiting for the disk
    save(checkpoint_manager, step, modules, get_state, keep)
    seconds_by_activity["recovery points" if get_state else "other models"] += time.monotonic() - start_time


class DecileLogger(TextLogger):
    """Prints a table row after each tenth of the run."""

    row_count = 0
    last_row_step = 0

    def on_progress(self, done: int, total: int, *rest) -> None:
        super().on_progress(done, total, *rest)
        if 10 * done // total > self.row_count:
            logging_ns = 1e9 * seconds_by_activity.pop("logging") / (done - self.last_row_step)
            # The buffer holds 5,000 episodes, however long they are.
            (replay,) = self.trainer.group_runners[0].learner.replay_buffers
            replay_bytes = sum(
                episode.frames.nbytes + episode.actions.nbytes + episode.reward.nbytes for episode in replay.episodes
            )
            print(
                f"| {done:,} | {get_resident_bytes() / 1e6:.0f} | {replay_bytes / 1e6:.0f} | {logging_ns:.0f} |",
                flush=True,
            )
            self.row_count += 1
            self.last_row_step = done


def main() -> None:
    for owner, name in (
        (trainer.Trainer, "_log_metrics"),
        (trainer, "record_evaluation"),
        (DecileLogger, "on_log_interval"),
    ):
        count_as_logging(owner, name)
    CheckpointManager.save_step = save_with_timing
    print("| Steps | Memory, MB | Of it, the replay | Logging, CPU ns per step |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as results:
        overrides = [*OVERRIDES.split(), "env_args.backend=sim", f"local_results_path={results}", *sys.argv[1:]]
        DecileLogger.trainer = trainer.Trainer(load_config("qmix", "sc2", overrides), DecileLogger())
        seconds = DecileLogger.trainer.run().read_summary()["wall_seconds"]
        size = sum(path.stat().st_size for path in Path(results).rglob("*"))
    fractions = " and ".join(
        f"{name} {seconds_by_activity[name] / seconds:.2%}" for name in ("recovery points", "other models")
    )
    print(f"Of {seconds:.0f} s, {fractions}. {size / 1e6:.0f} MB are on disk.")


if __name__ == "__main__":
    main()
