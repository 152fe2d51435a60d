"""Layer norm fused with a residual addition."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from commarl.modules.layers.cpu.dispatch import as_array, get_thread_count, get_thread_range
from commarl.modules.layers.cpu.simd import LANES, full, load, reduce_sum, store
from commarl.runtime.jit import jit_kernel
from commarl.utils.arrays import FloatArray

NORM_COST_PER_ELEMENT = 32  # in the multiply-adds of a matrix multiplication that takes the same time


class FastLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        width = len(weight)
        rows = as_array(inputs).reshape(-1, width)
        # Empty rows load as zeros.
        residual_rows = rows[:, :0] if residual is None else as_array(residual).reshape(-1, width)
        out = inputs.new_empty(inputs.shape)
        # Only the backward pass needs `normalized`. Without one, it aliases `out` and is overwritten.
        normalized = inputs.new_empty(rows.shape) if any(ctx.needs_input_grad) else out.view(rows.shape)
        inverse_std = inputs.new_empty(len(rows))
        _forward(
            rows,
            residual_rows,
            as_array(weight),
            as_array(bias),
            eps,
            np.ones(width, np.float32),
            out.numpy().reshape(rows.shape),
            normalized.numpy(),
            inverse_std.numpy(),
            get_thread_count(NORM_COST_PER_ELEMENT * rows.size),
        )
        ctx.save_for_backward(normalized, inverse_std, weight)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        normalized, inverse_std, weight = ctx.saved_tensors
        d_inputs = d_out.new_empty(d_out.shape)
        thread_count = get_thread_count(NORM_COST_PER_ELEMENT * d_out.numel())
        d_affine = weight.new_zeros(thread_count, 2, len(weight) + LANES)  # padded so that threads share no cache line
        d_out_rows = as_array(d_out).reshape(normalized.shape)
        d_rows = as_array(d_inputs).reshape(normalized.shape)
        _backward(d_out_rows, d_rows, normalized.numpy(), inverse_std.numpy(), as_array(weight), d_affine.numpy())
        d_weight, d_bias = d_affine[..., : len(weight)].sum(0)
        d_residual = d_inputs if ctx.needs_input_grad[1] else None
        return d_inputs, d_residual, d_weight, d_bias, None


@jit_kernel(parallel=True, _nrt=False)
def _forward(
    rows: FloatArray,
    residual_rows: FloatArray,
    weight: FloatArray,
    bias: FloatArray,
    eps: float,
    ones: FloatArray,
    out: FloatArray,
    normalized: FloatArray,
    inverse_std: FloatArray,
    thread_count: int,
) -> None:
    """`ones` is a lane mask: it loads as 0 past the end of a row."""
    width = len(weight)
    inverse_width = np.float32(1 / width)
    eps32 = np.float32(eps)
    for thread in prange(thread_count):
        for row_index in range(*get_thread_range(len(rows), thread, thread_count)):
            row = rows[row_index]
            residual = residual_rows[row_index]
            sums = full(0)
            for i in range(0, width, LANES):
                sums = sums + load(row, i) + load(residual, i)
            mean = reduce_sum(sums) * inverse_width
            square_sums = full(0)
            for i in range(0, width, LANES):
                centered = load(row, i) + load(residual, i) - load(ones, i) * mean
                square_sums = square_sums + centered * centered
            scale = np.float32(1) / np.sqrt(reduce_sum(square_sums) * inverse_width + eps32)
            inverse_std[row_index] = scale
            for i in range(0, width, LANES):
                vector = (load(row, i) + load(residual, i) - mean) * scale
                store(normalized[row_index], i, vector)
                store(out[row_index], i, vector * load(weight, i) + load(bias, i))


@jit_kernel(parallel=True, _nrt=False)
def _backward(
    d_out: FloatArray,
    d_rows: FloatArray,
    normalized: FloatArray,
    inverse_std: FloatArray,
    weight: FloatArray,
    d_affine: FloatArray,
) -> None:
    """`d_affine` [threads,2,·] accumulates each thread's gradients of the weight and of the bias."""
    width = len(weight)
    inverse_width = np.float32(1 / width)
    for thread in prange(len(d_affine)):
        d_weight = d_affine[thread, 0]
        d_bias = d_affine[thread, 1]
        for row_index in range(*get_thread_range(len(d_out), thread, len(d_affine))):
            d_out_row = d_out[row_index]
            normalized_row = normalized[row_index]
            sums = full(0)
            product_sums = full(0)
            for i in range(0, width, LANES):
                product = load(d_out_row, i) * load(normalized_row, i)
                store(d_weight, i, load(d_weight, i) + product)
                store(d_bias, i, load(d_bias, i) + load(d_out_row, i))
                sums = sums + load(d_out_row, i) * load(weight, i)
                product_sums = product_sums + product * load(weight, i)
            mean = reduce_sum(sums) * inverse_width
            product_mean = reduce_sum(product_sums) * inverse_width
            for i in range(0, width, LANES):
                d_centered = load(d_out_row, i) * load(weight, i) - mean - load(normalized_row, i) * product_mean
                store(d_rows[row_index], i, d_centered * inverse_std[row_index])
