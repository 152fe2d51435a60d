"""The CPU kernels, compared with PyTorch's operations."""

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import METHODS, ON_POLICY, AgentHarness, compute_gradients, force_kernels
from torch.testing import assert_close

from commarl.modules.layers.attention import attend
from commarl.modules.layers.basic import Gelu, LayerNorm, linear
from commarl.modules.layers.cpu import simd
from commarl.modules.layers.cpu.dispatch import as_array
from commarl.modules.layers.cpu.matmul import matmul, transpose

SEEDS = st.integers(0, 10**6)
SIZES = st.integers(1, 70)
THREAD_COUNTS = st.integers(1, 4)


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_kernel_matches_pytorch(function, leaves, thread_count=3, atol=2e-5):
    """`function` gives the same result and gradients with kernels as without."""
    with force_kernels(False):
        expected = function()
    weights = torch.randn(expected.shape[::-1]).permute(
        *reversed(range(expected.ndim))
    )  # gradients need not be contiguous
    with force_kernels(True, thread_count):
        actual = function()
        actual_gradients = torch.autograd.grad(actual, leaves, weights)
    assert actual.grad_fn.name().startswith("Fast") and not expected.grad_fn.name().startswith("Fast")
    assert_close(actual, expected, atol=atol, rtol=1e-5)
    assert_close(actual_gradients, torch.autograd.grad(expected, leaves, weights), atol=5 * atol, rtol=1e-4)


@given(seed=SEEDS, rows=SIZES, inner=SIZES, columns=SIZES)
def test_matmul_and_transpose_stay_within_array_bounds(seed, rows, inner, columns):
    rng = np.random.default_rng(seed)

    def make_nan_padded(*shape):
        buffer = np.full(np.add(shape, 40), np.nan, np.float32)
        buffer[20:-20, 20:-20] = rng.normal(size=shape)
        return buffer[20:-20, 20:-20]

    left, right, out, transposed = (
        make_nan_padded(rows, inner),
        make_nan_padded(inner, columns),
        make_nan_padded(rows, columns),
        make_nan_padded(inner, rows),
    )
    expected = out + left @ right
    matmul(left, right, out, out)
    transpose(left, transposed)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    np.testing.assert_array_equal(transposed, left.T)
    assert all(np.isfinite(array.base).sum() == array.size for array in (out, transposed))


@given(
    seed=SEEDS,
    rows=SIZES,
    size=SIZES,
    outputs=SIZES,
    thread_count=THREAD_COUNTS,
    has_bias=st.booleans(),
    is_first_layer=st.booleans(),
)
def test_linear(seed, rows, size, outputs, thread_count, has_bias, is_first_layer):
    torch.manual_seed(seed)
    inputs, weight, bias = make_leaf(rows, 3, size), make_leaf(size, outputs), make_leaf(outputs) if has_bias else None
    inputs.requires_grad_(not is_first_layer)
    leaves = [tensor for tensor in (weight, bias, inputs) if tensor is not None and tensor.requires_grad]
    assert_kernel_matches_pytorch(lambda: linear(inputs.transpose(0, 1), weight.T, bias), leaves, thread_count)


@given(
    seed=SEEDS,
    rows=SIZES,
    width=st.integers(8, 70),
    thread_count=THREAD_COUNTS,
    residual_type=st.sampled_from([None, "broadcast", "full"]),
    affine=st.booleans(),
)
def test_layer_norm(seed, rows, width, thread_count, residual_type, affine):
    torch.manual_seed(seed)
    norm = LayerNorm(width, elementwise_affine=affine)
    for parameter in norm.parameters():
        parameter.data.normal_()
    inputs = make_leaf(rows, 2, width)
    residuals = {None: [], "broadcast": [make_leaf(width)], "full": [make_leaf(rows, 2, width)]}[residual_type]
    assert_kernel_matches_pytorch(
        lambda: norm(inputs + 3, *residuals), [inputs, *residuals, *norm.parameters()], thread_count
    )


def test_gelu():
    inputs = torch.cat([torch.linspace(-20, 20, 10_001), torch.tensor([1e4, -1e4])]).requires_grad_()
    assert_kernel_matches_pytorch(lambda: Gelu()(inputs), [inputs], atol=1e-6)


@given(
    seed=SEEDS,
    query_count=st.integers(1, 20),
    tokens=SIZES,
    heads=st.integers(1, 3),
    width=st.integers(1, 40),
    value_is_key=st.booleans(),
    masked=st.sampled_from([None, "each", "shared"]),
    thread_count=THREAD_COUNTS,
)
def test_attention(seed, query_count, tokens, heads, width, value_is_key, masked, thread_count):
    torch.manual_seed(seed)
    query, key, value = (make_leaf(3, count, heads * width) for count in (query_count, tokens, tokens))
    mask = None
    if masked:  # some queries have all tokens masked, and some have none
        shape = (3, query_count) if masked == "each" else (1, 1)
        mask = torch.rand(*shape, tokens) < 2 * torch.rand(*shape, 1) - 0.5
    leaves = [query, key] if value_is_key else [query, key, value]
    assert_kernel_matches_pytorch(lambda: attend(3 * query, key, leaves[-1], heads, mask), leaves, thread_count)


@pytest.mark.parametrize(
    "call",
    [
        lambda: linear(torch.ones(4, 8), torch.ones(3, 16)),
        lambda: LayerNorm(16)(torch.ones(4, 8)),
        lambda: attend(torch.ones(4, 3, 8), torch.ones(2, 5, 8), torch.ones(2, 5, 8), 1),
        lambda: attend(torch.ones(4, 3, 8), torch.ones(4, 5, 8), torch.ones(4, 2, 8), 1),
    ],
)
def test_mismatched_shapes_raise(call):
    with force_kernels(True), pytest.raises(RuntimeError, match=r"shape|size"):
        call()


def test_every_kernel_propagates_nan():
    inputs = torch.randn(2, 5, 8)
    inputs[0, 0, 0] = torch.nan
    with force_kernels(True):
        results = linear(inputs, torch.ones(3, 8)), LayerNorm(8)(inputs), Gelu()(inputs), attend(*[inputs] * 3, 1)
    assert all(result[0, 0, 0].isnan() and result[1].isfinite().all() for result in results)


@numba.njit
def map_vectors(function, values, results):
    for offset in range(0, len(values), simd.LANES):
        simd.store(results, offset, function(simd.load(values, offset)))


@pytest.mark.parametrize(
    ("kernel", "reference", "tolerance"), [(simd.sigmoid, torch.sigmoid, 2e-7), (simd.tanh, torch.tanh, 4e-7)]
)
def test_activations_are_accurate_and_propagate_nan(kernel, reference, tolerance):
    values = torch.cat([torch.linspace(-40, 40, 200_001), torch.tensor([1e30, -1e30, np.inf, -np.inf, np.nan])])
    results = torch.empty_like(values)
    map_vectors(kernel, values.numpy(), results.numpy())
    assert_close(results.double(), reference(values.double()), atol=tolerance, rtol=0, equal_nan=True)


def test_kernels_load_and_round_bfloat16_as_torch_does():
    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0)) * 100
    identity = numba.njit(lambda x: x)
    values = torch.cat([values, torch.tensor([0, np.inf, -np.inf, np.nan])])
    rounded, widened = torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values)
    map_vectors(identity, values.numpy(), as_array(rounded))
    map_vectors(identity, as_array(rounded), widened.numpy())
    assert_close(widened, values.bfloat16().float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("method", METHODS)
def test_kernels_match_pytorch_loss_and_gradients_for_every_method(method):
    overrides = ["rollout_length=40"] if method in ON_POLICY else []
    losses, networks = AgentHarness(method, *overrides, length=0).make_loss_function()
    results = []
    for enabled in True, False:
        with force_kernels(enabled):
            stats = losses()
            results.append((stats, compute_gradients(stats["loss"], networks)))
    (kernel_stats, kernel_gradients), (pytorch_stats, pytorch_gradients) = results
    assert_close(kernel_stats, pytorch_stats, atol=1e-5, rtol=1e-4)
    assert_close(kernel_gradients, pytorch_gradients, atol=1e-5, rtol=1e-3)
    assert not torch.equal(kernel_gradients, pytorch_gradients)  # equality would mean that no kernel ran
