"""When the kernels replace PyTorch's operations, and how they partition rows among threads."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from commarl.modules.layers.cpu.simd import LANES
from commarl.runtime.accelerator import get_cpu_capability
from commarl.runtime.cuda_graphs import requires_static_shapes
from commarl.runtime.jit import jit_kernel
from commarl.utils.arrays import FloatArray

MIN_MULTIPLY_ADDS = 2**20  # below this, PyTorch is faster because its call overhead is lower
MULTIPLY_ADDS_PER_THREAD = 2**20


def should_use_kernel(inputs: Tensor, multiply_adds: int) -> bool:
    is_supported = (
        inputs.is_cpu
        and inputs.dtype == torch.float32
        and not (requires_static_shapes() or torch.is_autocast_enabled("cpu"))
    )
    return is_supported and multiply_adds >= MIN_MULTIPLY_ADDS and get_cpu_capability() == "AVX512"


def get_thread_count(multiply_adds: int) -> int:
    return max(1, min(torch.get_num_threads(), multiply_adds // MULTIPLY_ADDS_PER_THREAD))


@jit_kernel(_nrt=False)
def get_thread_range(count: int, thread: int, thread_count: int) -> tuple[int, int]:
    """Split `count` items into `thread_count` nearly equal ranges, and return the start and end for `thread`."""
    index: Any = np.int64(thread)  # prange's index is unsigned, and unsigned times signed would give a float
    return count * index // thread_count, count * (index + 1) // thread_count


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Return a NumPy array, which shares the memory of a contiguous `tensor`. bfloat16 is viewed as uint16."""
    tensor = tensor.contiguous()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy(force=True)


def allocate_workspace(*shape: int) -> FloatArray:
    """Return an uninitialized array whose last axis is padded, so that each row starts on a cache line."""
    padding = -shape[-1] % LANES
    return torch.empty(*shape[:-1], shape[-1] + padding).numpy()
