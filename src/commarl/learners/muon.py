"""Muon (Jordan et al., 2024): weight matrices follow their orthogonalized momentum, and other parameters use Adam.

PyTorch's Muon processes one matrix at a time and reads the learning rate on the host, so a CUDA graph cannot capture
it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MOMENTUM = 0.9  # decay of the gradient's running mean
SECOND_MOMENT_DECAY = 0.99  # decay of the gradient's running mean square
WARMUP_UPDATES = 32  # the learning rate rises linearly over this many updates
UPDATE_RMS = 0.2  # of a matrix's update; close to Adam's, so that one learning rate suits both (Liu et al., 2025)
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315  # of x, x^3 and x^5
NEWTON_SCHULZ_STEPS = 5
PADDING_MULTIPLE = 32  # matrix dimensions are padded to a multiple of this, so that few batches cover all matrices


class MatrixBatch(NamedTuple):
    """G matrices of one padded shape, each transposed if necessary to have no more rows than columns."""

    indices: Tensor  # [G,R,C] into the flat gradient; padding has the index one past its end
    scales: Tensor  # [G,1,1]


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: list[nn.Parameter], gradient: Tensor, learning_rate: Tensor, eps: float) -> None:
        """`gradient` is the flat vector that holds the gradients of all `parameters`, in order."""
        super().__init__(parameters, {"lr": learning_rate})
        self.parameters: list[Tensor] = list(parameters)
        self.gradient = gradient
        self.eps = eps
        self.matrix_batches = [
            MatrixBatch(batch.indices.to(gradient.device), batch.scales.to(gradient.device))
            for batch in _batch_matrices(parameters)
        ]
        self.flat_update = gradient.new_zeros(len(gradient) + 1)  # the last element receives the padding
        segments = self.flat_update[:-1].split([parameter.numel() for parameter in parameters])
        self.update_views = [
            segment.view_as(parameter) for segment, parameter in zip(segments, parameters, strict=True)
        ]
        moments = {name: torch.zeros_like(gradient) for name in ("mean", "square")}
        self.state[parameters[0]] = moments | {"updates": gradient.new_zeros(())}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        gradient = self.gradient
        state = self.state[self.parameters[0]]
        update_count = state["updates"].add_(1)
        mean = state["mean"].lerp_(gradient, 1 - MOMENTUM)
        mean_square = state["square"].lerp_(gradient.square(), 1 - SECOND_MOMENT_DECAY)

        # Adam's update for every parameter. The entries of matrices are overwritten below.
        unbiased_square = mean_square / (1 - SECOND_MOMENT_DECAY**update_count)
        torch.div(mean / (1 - MOMENTUM**update_count), unbiased_square.sqrt() + self.eps, out=self.flat_update[:-1])

        nesterov_momentum = nn.functional.pad(gradient.lerp(mean, MOMENTUM), (0, 1))
        for indices, scales in self.matrix_batches:
            self.flat_update.put_(indices, orthogonalize(nesterov_momentum.take(indices), self.eps) * scales)
        self.flat_update.mul_(self.param_groups[0]["lr"] * (update_count / WARMUP_UPDATES).clamp(max=1))
        torch._foreach_sub_(self.parameters, self.update_views)


def orthogonalize(matrices: Tensor, eps: float) -> Tensor:
    """Return `matrices` [G,R,C] with all but the smallest singular values brought near 1 by Newton-Schulz iteration."""
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + eps)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def _batch_matrices(parameters: list[nn.Parameter]) -> list[MatrixBatch]:
    """Group the weight matrices among `parameters` by padded shape."""
    sizes = [parameter.numel() for parameter in parameters]
    groups: dict[tuple[int, ...], list[MatrixBatch]] = {}
    for parameter, flat_indices in zip(parameters, torch.arange(sum(sizes)).split(sizes), strict=True):
        if parameter.ndim == 2 and min(parameter.shape) > 1:
            indices = flat_indices.view(parameter.shape)
            if indices.shape[0] > indices.shape[1]:
                indices = indices.T
            row_count, column_count = indices.shape
            padded = nn.functional.pad(
                indices, (0, -column_count % PADDING_MULTIPLE, 0, -row_count % PADDING_MULTIPLE), value=sum(sizes)
            )
            groups.setdefault(padded.shape, []).append(
                MatrixBatch(padded, torch.full((1, 1), UPDATE_RMS * column_count**0.5))
            )
    return [MatrixBatch(*map(torch.stack, zip(*group, strict=True))) for group in groups.values()]
