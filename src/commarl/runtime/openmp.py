"""Makes waiting OpenMP threads sleep while other processes contend for their cores, and spin otherwise.

Spin-waiting for a thread that has no core makes a run about ten times slower, and sleeping on an idle machine halves
its speed. GNU OpenMP stops spinning while it has more threads than cores, so starting an extra OpenMP team of idle
threads switches spinning off. The working team keeps its size, so rounding does not change.
"""

import ctypes
import os
import sys
import time
from threading import Event, Thread

import psutil
import torch

SAMPLE_INTERVAL_SECONDS = 0.25

_thread_count = 1
_monitor_thread: Thread | None = None
_stop_requested = Event()


def start_contention_monitor(thread_count: int) -> None:
    """Start a daemon thread that disables spinning whenever fewer than `thread_count` cores are free."""
    global _thread_count, _monitor_thread
    _thread_count = thread_count
    if (
        thread_count > 1
        and _monitor_thread is None
        and sys.platform == "linux"
        and torch.backends.openmp.is_available()
    ):
        _monitor_thread = Thread(target=_monitor_contention, daemon=True)
        _monitor_thread.start()


def stop_contention_monitor() -> None:
    global _monitor_thread
    if _monitor_thread is not None:
        _stop_requested.set()
        _monitor_thread.join()
        _monitor_thread = None
        _stop_requested.clear()


def _monitor_contention() -> None:
    while not _stop_requested.is_set():
        if _is_contended():
            # An OpenMP team exits with the thread that started it.
            owner_thread = Thread(target=_run_idle_team_while_contended, daemon=True)
            owner_thread.start()
            owner_thread.join()


def _run_idle_team_while_contended() -> None:
    library = ctypes.CDLL(torch._C.__file__)  # PyTorch's own copy of OpenMP
    library.GOMP_parallel(library.free, None, len(os.sched_getaffinity(0)), 0)  # each calls free(NULL), a no-op
    while _is_contended():
        pass


def _is_contended() -> bool:
    return _measure_free_cores() < _thread_count - 0.5 and _thread_count > 1 and not _stop_requested.is_set()


def _measure_free_cores() -> float:
    """Return how many of this process's cores other processes leave unused, over one sample interval."""
    cores = os.sched_getaffinity(0)

    def get_other_cpu_seconds() -> float:
        times = (core_times for core, core_times in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        return sum(core_times.user + core_times.nice + core_times.system for core_times in times) - time.process_time()

    start_time = time.monotonic()
    start_cpu_seconds = get_other_cpu_seconds()
    time.sleep(SAMPLE_INTERVAL_SECONDS)
    return len(cores) - (get_other_cpu_seconds() - start_cpu_seconds) / (time.monotonic() - start_time)
