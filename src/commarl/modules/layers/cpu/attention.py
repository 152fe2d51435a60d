"""Softmax attention, computed for one batch item and one head at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from commarl.modules.layers.cpu.dispatch import allocate_workspace, as_array, get_thread_count, get_thread_range
from commarl.modules.layers.cpu.matmul import matmul, transpose
from commarl.modules.layers.cpu.simd import LANES, exp, full, load, maximum, reduce_max, reduce_sum, store
from commarl.runtime.jit import jit_kernel
from commarl.utils.arrays import FloatArray

MASK_PENALTY = 1e30  # subtracted from the logit of a masked token


class QueryKeyValue(NamedTuple):
    query: FloatArray
    key: FloatArray
    value: FloatArray


def _as_arrays(query: Tensor, key: Tensor, value: Tensor | None) -> QueryKeyValue:
    return QueryKeyValue(as_array(query), as_array(key), as_array(key if value is None else value))


class FastAttention(torch.autograd.Function):
    """The kernel for `layers.attention.attend`. If `value` is None, the keys are also the values."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor | None, heads: int, scale: float, mask: Tensor | None
    ) -> Tensor:
        batch_size, query_count, width = query.shape
        token_count = key.shape[1]
        query = query.contiguous()
        key = key.contiguous()
        value = None if value is None else value.contiguous()
        out = torch.empty_like(query)
        weights = query.new_empty(batch_size, heads, query_count, token_count)
        if mask is None:
            float_mask = query.new_ones(token_count)
        else:
            float_mask = mask.expand(-1, -1, token_count).float().contiguous()
        workspace = allocate_workspace(get_thread_count(2 * query.numel() * token_count), width // heads, token_count)
        _forward(
            _as_arrays(query, key, value),
            float_mask.expand(batch_size, query_count, token_count).numpy(),
            scale,
            workspace,
            weights.numpy(),
            out.numpy(),
        )
        ctx.save_for_backward(query, key, value, weights)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        _, heads, query_count, token_count = weights.shape
        d_query = torch.empty_like(query)
        d_key = torch.empty_like(key)
        d_value = None if value is None else torch.empty_like(value)
        thread_count = get_thread_count(4 * query.numel() * token_count)
        workspace = allocate_workspace(thread_count, query.shape[2] // heads + query_count, token_count)
        inputs = _as_arrays(query, key, value)
        d_inputs = _as_arrays(d_query, d_key, d_value)
        _backward(as_array(d_out), inputs, weights.numpy(), ctx.scale, workspace, d_inputs, value is None)
        return d_query, d_key, d_value, None, None, None


@jit_kernel(parallel=True, _nrt=False)
def _forward(
    inputs: QueryKeyValue, mask: FloatArray, scale: float, workspace: FloatArray, weights: FloatArray, out: FloatArray
) -> None:
    for thread in prange(len(workspace)):
        for item in range(*get_thread_range(len(out), thread, len(workspace))):
            _forward_item(_get_item(inputs, item), mask[item], scale, workspace[thread], weights[item], out[item])


@jit_kernel(_nrt=False, inline="always")
def _get_item(batch: QueryKeyValue, index: int) -> QueryKeyValue:
    return QueryKeyValue(batch.query[index], batch.key[index], batch.value[index])


@jit_kernel(_nrt=False)
def _forward_item(
    inputs: QueryKeyValue, mask: FloatArray, scale: float, workspace: FloatArray, weights: FloatArray, out: FloatArray
) -> None:
    query, key, value = inputs
    transposed_key = workspace[:, : len(key)]
    head_dim = len(transposed_key)
    for head in range(len(weights)):
        columns = slice(head * head_dim, (head + 1) * head_dim)
        transpose(key[:, columns], transposed_key)
        matmul(query[:, columns], transposed_key, None, weights[head])
        _apply_masked_softmax(weights[head], mask, scale)
        matmul(weights[head], value[:, columns], None, out[:, columns])


@jit_kernel(_nrt=False)
def _apply_masked_softmax(logits: FloatArray, mask: FloatArray, scale: float) -> None:
    """Replace each row of `logits` with softmax(scale * row), in place. Lanes past a row's end load as masked."""
    offsets = range(0, logits.shape[1], LANES)
    for row_index in range(len(logits)):
        row = logits[row_index]
        row_mask = mask[row_index]
        maxima = full(-MASK_PENALTY)
        for i in offsets:
            maxima = maximum(maxima, load(row, i) + (load(row_mask, i) - 1) * MASK_PENALTY)
        row_max = reduce_max(maxima)
        sums = full(1e-30)
        for i in offsets:
            sums += exp((load(row, i) - row_max) * scale * load(row_mask, i)) * load(row_mask, i)
        inverse_sum = np.float32(1) / reduce_sum(sums)
        for i in offsets:
            store(row, i, exp((load(row, i) - row_max) * scale * load(row_mask, i)) * load(row_mask, i) * inverse_sum)


@jit_kernel(parallel=True, _nrt=False)
def _backward(
    d_out: FloatArray,
    inputs: QueryKeyValue,
    weights: FloatArray,
    scale: float,
    workspace: FloatArray,
    d_inputs: QueryKeyValue,
    value_is_key: bool,
) -> None:
    for thread in prange(len(workspace)):
        for item in range(*get_thread_range(len(d_out), thread, len(workspace))):
            _backward_item(
                d_out[item],
                _get_item(inputs, item),
                weights[item],
                scale,
                workspace[thread],
                _get_item(d_inputs, item),
                value_is_key,
            )


@jit_kernel(_nrt=False)
def _backward_item(
    d_out: FloatArray,
    inputs: QueryKeyValue,
    weights: FloatArray,
    scale: float,
    workspace: FloatArray,
    d_inputs: QueryKeyValue,
    value_is_key: bool,
) -> None:
    """If `value_is_key`, the gradients of the keys and of the values accumulate in one array."""
    query, key, value = inputs
    d_query, d_key, d_value = d_inputs
    d_logits = workspace[: len(query), : len(key)]
    transposed_value = workspace[len(query) :, : len(key)]
    head_dim = len(transposed_value)
    for head in range(len(weights)):
        columns = slice(head * head_dim, (head + 1) * head_dim)
        transpose(value[:, columns], transposed_value)
        matmul(d_out[:, columns], transposed_value, None, d_logits)
        for row_index in range(len(query)):  # the softmax's backward pass, in place
            weight_row = weights[head, row_index]
            d_row = d_logits[row_index]
            sums = full(0)
            for i in range(0, len(key), LANES):
                sums += load(weight_row, i) * load(d_row, i)
            weighted_mean = reduce_sum(sums)
            for i in range(0, len(key), LANES):
                store(d_row, i, load(weight_row, i) * (load(d_row, i) - weighted_mean) * scale)
        matmul(weights[head].T, d_out[:, columns], None, d_value[:, columns])
        matmul(d_logits, key[:, columns], None, d_query[:, columns])
        if value_is_key:
            matmul(d_logits.T, query[:, columns], d_key[:, columns], d_key[:, columns])
        else:
            matmul(d_logits.T, query[:, columns], None, d_key[:, columns])
