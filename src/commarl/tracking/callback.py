"""The interface through which a running job reports to its caller."""

from pathlib import Path

from commarl.storage.summary import Summary


class Callback:
    """Ignores every event. `TextLogger` formats the events as text."""

    stop_requested = False  # when set, the job saves and stops as soon as it can

    def on_message(self, text: str) -> None:
        """Receive a line for the run's log."""

    def on_run_start(self, run_directory: Path) -> None:
        """Called once, before any stage, when the run directory exists and the run can be resumed."""

    def on_progress(self, done: int, total: int, unit: str, per_second: float, scores: dict[str, float]) -> None:
        """Called after every iteration. `scores` holds the latest results, such as each task's win rate."""

    def on_log_interval(self) -> None:
        """Called when a log interval has passed."""

    def on_progress_end(self) -> None:
        """Called when the work that reported progress has ended."""

    def on_table(self, title: str, header: list[str], rows: list[list[str]]) -> None:
        """Receive a table of results."""

    def on_run_end(self, summary: Summary, run_directory: Path) -> None:
        """Called when the run has completed successfully."""
