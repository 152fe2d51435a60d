"""A callback that formats a job's events as lines of text, and appends them to the run's cout.txt."""

from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from commarl.storage.summary import Summary
from commarl.tracking.callback import Callback
from commarl.utils.files import append_text
from commarl.utils.tables import render_table


class ResultColumn(NamedTuple):
    metric: str
    title: str
    format_spec: str

    def format_value(self, task_summary: dict[str, Any]) -> str:
        value = task_summary.get(self.metric)
        return "-" if value is None else format(value, self.format_spec)


RESULT_COLUMNS = (
    ResultColumn("win_rate", "win rate", ".3f"),
    ResultColumn("return_mean", "return", ".2f"),
    ResultColumn("ep_length_mean", "length", ".1f"),
    ResultColumn("link_rate", "link rate", ".3f"),
    ResultColumn("episodes", "episodes", "d"),
)


class TextLogger(Callback):
    """Prints nothing, unless a subclass overrides `show_text`."""

    def __init__(self) -> None:
        self.pending_lines: list[str] = []  # buffered until the run directory exists
        self.file: Path | None = None
        self.progress_text = ""  # the latest step count, speed and remaining time
        self.scores = ""

    def show_text(self, text: str, progress: bool) -> None:
        """Called for every line. `progress` marks the lines that a live progress bar makes redundant."""

    def on_message(self, text: str) -> None:
        self._write_line(text, progress=False)

    def on_run_start(self, run_directory: Path) -> None:
        self.file = run_directory / "cout.txt"
        self.on_message(f"run directory: {run_directory}")

    def on_progress(self, done: int, total: int, unit: str, per_second: float, scores: dict[str, float]) -> None:
        self.progress_text = f"{done:,}/{total:,} {unit}"
        if per_second:
            remaining_time = timedelta(seconds=round(max(total - done, 0) / per_second))
            self.progress_text += f" | {per_second:,.0f} {unit}/s | {remaining_time} left"
        self.scores = "  ".join(f"{name} {value:.2f}" for name, value in scores.items())

    def on_log_interval(self) -> None:
        self._write_line(" | ".join(filter(None, [self.progress_text, self.scores])), progress=True)

    def on_table(self, title: str, header: list[str], rows: list[list[str]]) -> None:
        self.on_message(f"\n{title}\n{render_table(header, rows, right_align_values=True)}")

    def on_run_end(self, summary: Summary, run_directory: Path) -> None:
        self.on_progress_end()
        if summary["tasks"]:
            self._write_results(summary)
        for figure_path in sorted(run_directory.glob("*.png")):
            self.on_message(f"figure: {figure_path}")
        self.on_message(f"finished in {timedelta(seconds=round(summary['wall_seconds']))}: {run_directory}")
        self.file = None

    def _write_results(self, summary: Summary) -> None:
        tasks = summary["tasks"]
        columns = [column for column in RESULT_COLUMNS if all(column.metric in task for task in tasks.values())]

        def format_row(name: str, task_summary: dict[str, Any]) -> list[str]:
            return [name, *(column.format_value(task_summary) for column in columns)]

        rows = [format_row(name, task) for name, task in tasks.items()]
        if len(tasks) > 1 and summary["mean_win_rate"] is not None:
            rows.append(["mean", f"{summary['mean_win_rate']:.3f}"])
        rows += [format_row(f"{name} (unseen)", task) for name, task in summary.get("unseen_tasks", {}).items()]
        title = f"{summary['name']} on {summary['backend']}, after {summary['t_env']:,} steps"
        self.on_table(title, ["task", *(column.title for column in columns)], rows)
        if (best := summary.get("best")) and best["t_env"] != summary["t_env"]:
            self.on_message(f"the best evaluation was at step {best['t_env']:,}; load_step=best loads that checkpoint")

    def _write_line(self, text: str, progress: bool) -> None:
        self.show_text(text, progress)
        self.pending_lines.append(text + "\n")
        if self.file:
            append_text(self.file, "".join(self.pending_lines))
            self.pending_lines.clear()
