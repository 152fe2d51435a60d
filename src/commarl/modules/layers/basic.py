"""PyTorch's basic layers. Large float32 batches on a CPU with AVX-512 use custom kernels, about twice as fast.

The kernels do not check bounds, so mismatched shapes are passed to PyTorch, which raises a descriptive error.
"""

import torch
from torch import Tensor, nn

from commarl.modules.layers.cpu.dispatch import should_use_kernel
from commarl.modules.layers.cpu.gelu import FastGelu
from commarl.modules.layers.cpu.linear import FastLinear
from commarl.modules.layers.cpu.norm import NORM_COST_PER_ELEMENT, FastLayerNorm

GELU_COST_PER_ELEMENT = 2**10  # in multiply-adds


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if should_use_kernel(inputs, inputs.numel() * weight.shape[0]) and inputs.shape[-1] == weight.shape[1]:
        return FastLinear.apply(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return the layer norm of `inputs + residual`. `residual` is broadcast to the shape of `inputs`."""
        shape = self.normalized_shape
        if not (should_use_kernel(inputs, 2 * NORM_COST_PER_ELEMENT * inputs.numel()) and inputs.shape[-1:] == shape):
            return super().forward(inputs if residual is None else inputs + residual)
        weight = self.weight if self.elementwise_affine else torch.ones(shape)
        bias = self.bias if self.elementwise_affine else torch.zeros(shape)
        if residual is not None:
            residual = residual.expand_as(inputs)
        return FastLayerNorm.apply(inputs, residual, weight, bias, self.eps)


class Gelu(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        if should_use_kernel(inputs, GELU_COST_PER_ELEMENT * inputs.numel()):
            return FastGelu.apply(inputs)
        return nn.functional.gelu(inputs)
