"""A linear layer that processes blocks of rows, so that each row is loaded from memory once."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from commarl.modules.layers.cpu.dispatch import allocate_workspace, as_array, get_thread_count, get_thread_range
from commarl.modules.layers.cpu.matmul import matmul, transpose
from commarl.modules.layers.cpu.simd import LANES, load, store
from commarl.runtime.jit import jit_kernel
from commarl.utils.arrays import FloatArray

BLOCK_ROWS = 64


class FastLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.contiguous()
        output_size, input_size = weight.shape
        ctx.save_for_backward(inputs, weight)
        out = inputs.new_empty(*inputs.shape[:-1], output_size)
        bias_row = np.zeros((1, output_size), np.float32) if bias is None else as_array(bias)[None]
        rows = as_array(inputs).reshape(-1, input_size)
        out_rows = out.numpy().reshape(-1, output_size)
        workspace = allocate_workspace(input_size, output_size)
        _forward(rows, as_array(weight), bias_row, workspace, out_rows, get_thread_count(out.numel() * input_size))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gradients = compute_linear_gradients(d_out, inputs, weight, needs_input_grad=ctx.needs_input_grad[0])
        return tuple(
            gradient if is_needed else None for gradient, is_needed in zip(gradients, ctx.needs_input_grad, strict=True)
        )


def compute_linear_gradients(
    d_out: Tensor, inputs: Tensor, weight: Tensor, needs_input_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the inputs (empty unless `needs_input_grad`), of the weight and of the bias."""
    output_size, input_size = weight.shape
    thread_count = get_thread_count(d_out.numel() * input_size)
    d_inputs = inputs.new_empty(inputs.shape if needs_input_grad else 0)
    d_weights = weight.new_zeros(thread_count, output_size, input_size)
    d_biases = np.zeros((thread_count, output_size + LANES), np.float32)  # padded so that threads share no cache line
    _backward(
        as_array(d_out).reshape(-1, output_size),
        as_array(inputs).reshape(-1, input_size),
        as_array(weight),
        d_inputs.numpy().reshape(-1, input_size),
        d_weights.numpy(),
        d_biases,
    )
    return d_inputs, d_weights.sum(0), torch.from_numpy(d_biases[:, :output_size].sum(0))


@jit_kernel(parallel=True, _nrt=False)
def _forward(
    rows: FloatArray,
    weight: FloatArray,
    bias: FloatArray,
    transposed_weight: FloatArray,
    out: FloatArray,
    thread_count: int,
) -> None:
    transpose(weight, transposed_weight[:, : len(weight)])
    for thread in prange(thread_count):
        _forward_partition(rows, transposed_weight, bias, out, thread, thread_count)


@jit_kernel(_nrt=False)
def _forward_partition(
    rows: FloatArray, transposed_weight: FloatArray, bias: FloatArray, out: FloatArray, thread: int, thread_count: int
) -> None:
    thread_start, thread_end = get_thread_range(len(rows), thread, thread_count)
    for start in range(thread_start, thread_end, BLOCK_ROWS):
        end = min(start + BLOCK_ROWS, thread_end)
        matmul(rows[start:end], transposed_weight[:, : out.shape[1]], bias, out[start:end])


@jit_kernel(parallel=True, _nrt=False)
def _backward(
    d_out: FloatArray,
    rows: FloatArray,
    weight: FloatArray,
    d_rows: FloatArray,
    d_weights: FloatArray,
    d_biases: FloatArray,
) -> None:
    """`d_weights` and `d_biases` have one accumulator per thread."""
    for thread in prange(len(d_weights)):
        _backward_partition(d_out, rows, weight, d_rows, d_weights, d_biases, thread)


@jit_kernel(_nrt=False)
def _backward_partition(
    d_out: FloatArray,
    rows: FloatArray,
    weight: FloatArray,
    d_rows: FloatArray,
    d_weights: FloatArray,
    d_biases: FloatArray,
    thread: int,
) -> None:
    thread_start, thread_end = get_thread_range(len(rows), thread, len(d_weights))
    for start in range(thread_start, thread_end, BLOCK_ROWS):
        end = min(start + BLOCK_ROWS, thread_end)
        d_out_block = d_out[start:end]
        d_bias = d_biases[thread]
        for row in range(start, end):  # the bias comes first, because this loop loads the block into cache sequentially
            for i in range(0, len(weight), LANES):
                store(d_bias, i, load(d_bias, i) + load(d_out[row], i))
        if len(d_rows):
            matmul(d_out_block, weight, None, d_rows[start:end])
        matmul(d_out_block.T, rows[start:end], d_weights[thread], d_weights[thread])
