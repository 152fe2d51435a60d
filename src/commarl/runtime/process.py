"""All process-wide settings. The command line applies them; the Python API restores them afterwards."""

import ctypes
import platform
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numba
import numpy as np
import torch

from commarl.runtime.openmp import stop_contention_monitor

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def retain_freed_memory() -> None:
    """Keep freed tensors in the heap: mapping them again in every update costs a page fault per 4 KiB.

    This cannot be undone, so only processes that commarl owns call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def set_compute_options(thread_count: int, allow_tf32: bool | None) -> None:
    """`allow_tf32` is None on a CPU."""
    numba.set_num_threads(thread_count)  # first, because starting Numba's pool resets torch's count
    torch.set_num_threads(thread_count)
    if allow_tf32 is not None:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if allow_tf32 else "ieee"


@contextmanager
def preserve_compute_options() -> Iterator[None]:
    """Undo `set_compute_options` after the block."""
    torch_threads = torch.get_num_threads()
    numba_threads = numba.get_num_threads()
    fp32_precision = torch.backends.cuda.matmul.fp32_precision
    try:
        yield
    finally:
        numba.set_num_threads(numba_threads)
        torch.set_num_threads(torch_threads)
        torch.backends.cuda.matmul.fp32_precision = fp32_precision


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the compute options and the global generators, which Sacred seeds, after the block."""
    with ExitStack() as cleanup:
        cleanup.enter_context(preserve_compute_options())
        cleanup.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
        )
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        cleanup.callback(stop_contention_monitor)
        yield
