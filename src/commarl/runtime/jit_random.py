"""Random number streams for Numba kernels."""

import numpy as np

from commarl.runtime.jit import jit_kernel
from commarl.utils.arrays import SeedArray


@jit_kernel()
def random_uniform(streams: SeedArray, index: int) -> float:
    """Advance stream `index` (SplitMix64) and return a number in [0, 1)."""
    streams[index] += np.uint64(0x9E3779B97F4A7C15)
    bits = streams[index]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@jit_kernel()
def random_integer(streams: SeedArray, index: int, limit: int) -> int:
    """Advance stream `index` and return an integer in [0, limit)."""
    return int(random_uniform(streams, index) * limit)
