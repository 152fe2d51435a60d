"""A run's console output: a live progress bar on a terminal, and plain lines otherwise."""

import logging
import sys
from contextlib import ExitStack, suppress
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from commarl.runtime.signals import stop_on_signals
from commarl.tracking.text_logger import TextLogger


class ConsoleLogger(TextLogger):
    def __init__(self) -> None:
        super().__init__()
        self.progress_bar: ProgressBar | None = None
        self.console = Console(markup=False, highlight=False, emoji=False)  # user input is printed verbatim
        self.live = Live(
            console=self.console, transient=True, refresh_per_second=2, get_renderable=self._render_progress
        )
        self.exit_stack = ExitStack()

    def __enter__(self) -> Self:
        logging.basicConfig(format="warning: %(message)s", stream=sys.stderr)
        if self.console.is_terminal:
            self.exit_stack.enter_context(self.live)
        self.exit_stack.enter_context(stop_on_signals(self))
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self.exit_stack.__exit__(*exception_info)

    def show_text(self, text: str, progress: bool) -> None:
        if not (progress and self.console.is_terminal):
            # Ctrl-C also terminates a `| tee`, and SIGHUP closes the terminal. A write error must not prevent saving.
            with suppress(OSError, SystemExit):
                self.console.print(text, soft_wrap=True)

    def on_progress(self, done: int, total: int, unit: str, per_second: float, scores: dict[str, float]) -> None:
        super().on_progress(done, total, unit, per_second, scores)
        self.progress_bar = ProgressBar(total=total, completed=done, width=20)

    def on_progress_end(self) -> None:
        self.progress_bar = None

    def _render_progress(self) -> Group:
        if self.progress_bar is None:
            return Group(Text("working (the first run compiles the environment)", style="dim"))
        row = Table.grid(padding=(0, 1))
        row.add_row(self.progress_bar, Text(self.progress_text))
        return Group(row, Text(self.scores, style="bold"))
