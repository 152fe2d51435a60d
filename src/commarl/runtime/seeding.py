"""Independent random streams, derived from a seed and a purpose."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from commarl.utils.arrays import SeedArray


def derive_seeds(count: int, seed: int, *purpose: object) -> SeedArray:
    """Return `count` seeds. A larger `count` leaves the first seeds unchanged."""
    entropy = int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest())
    return np.random.SeedSequence(entropy).generate_state(count, np.uint64).astype(np.uint64)


def create_generator(seed: int, *purpose: object) -> Generator:
    return Generator().manual_seed(int(derive_seeds(1, seed, *purpose)[0]))


def sample_gumbel(shape: Sequence[int], generator: Generator) -> Tensor:
    uniform = torch.rand(*shape, generator=generator, device=generator.device).clamp_(min=1e-20)
    return uniform.log_().neg_().log_().neg_()
