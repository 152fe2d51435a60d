"""The number of CPU cores that a run may use."""

import joblib

MAX_THREADS = 8  # upper bound of the default thread count; the batches are too small to benefit from more


def count_usable_cores() -> int:
    """Count the cores within the process's affinity mask and its container's quota, such as Docker's `--cpus`."""
    return joblib.cpu_count()
