"""Numba kernels that replace PyTorch's operations on a CPU. The layers in the parent package select between the two.

The prefix `d_` marks the gradient of the loss with respect to a value.
"""
