"""Graceful shutdown of a job, within ten seconds of a signal.

A signal sets the callback's `stop_requested` and raises KeyboardInterrupt wherever the job is executing. Code that
should complete first runs under `defer_interrupt`, and checks `stop_requested` itself.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

# Slurm sends the last two before a job's time limit.
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# Each is measured from the arrival of the signal.
ITERATION_TIMEOUT_SECONDS = 3.0
SAVE_TIMEOUT_SECONDS = 7.0
CLOSE_TIMEOUT_SECONDS = 9.0
ALARM_INTERVAL_SECONDS = 0.2

_interrupt_delay = 0.0  # seconds after the signal before which KeyboardInterrupt is not raised


class Stoppable(Protocol):
    stop_requested: bool


@contextmanager
def defer_interrupt(seconds: float) -> Iterator[None]:
    """The block is interrupted only if it is still running `seconds` after a signal."""
    global _interrupt_delay
    previous_delay = _interrupt_delay
    _interrupt_delay = seconds
    try:
        yield
    except Exception as error:
        if _is_caused_by_interrupt(error):  # compiled code wraps it in another exception
            raise KeyboardInterrupt from None
        raise
    finally:
        _interrupt_delay = previous_delay


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_caused_by_interrupt(error.__context__))


@contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for the block. SIGHUP stays ignored under `nohup`."""
    with ExitStack() as cleanup:
        for number in STOP_SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue
            previous_handler = signal.signal(number, handler)
            cleanup.callback(signal.signal, number, previous_handler)
        yield


@contextmanager
def stop_on_signals(callback: Stoppable) -> Iterator[None]:
    """Stop the block on the first signal. Later ones are ignored: schedulers and wrappers often send one twice."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread receives signals
        yield
        return
    signal_time = 0.0

    def request_stop(*_: object) -> None:
        nonlocal signal_time
        if not signal_time:
            signal_time = time.monotonic()
            callback.stop_requested = True
            cleanup.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, raise_interrupt_if_due))
            cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            # The alarm repeats, because compilers and finalizers suppress exceptions.
            signal.setitimer(signal.ITIMER_REAL, ALARM_INTERVAL_SECONDS, ALARM_INTERVAL_SECONDS)
            raise_interrupt_if_due()

    def raise_interrupt_if_due(*_: object) -> None:
        cleaning_up = _is_caused_by_interrupt(sys.exception())
        if time.monotonic() - signal_time >= _interrupt_delay and not cleaning_up:
            raise KeyboardInterrupt

    with handle_stop_signals(request_stop), ExitStack() as cleanup, defer_interrupt(0):
        yield
