"""Layers with one weight vector per action or entity, padded to MAX_PADDED_SIZE so that they fit any task.

Shapes: P observers, E entities, F entity features, N agents, D embedding width.
"""

import torch
from torch import Tensor, nn

from commarl.modules.layers.basic import Linear, linear
from commarl.modules.layers.mlp import one_hot

MAX_PADDED_SIZE = 512


class PaddedLinear(Linear):
    """A linear layer with MAX_PADDED_SIZE outputs, of which a task uses a prefix."""

    def __init__(self, input_size: int) -> None:
        super().__init__(input_size, MAX_PADDED_SIZE)

    def forward_prefix(self, output_count: int, features: Tensor) -> Tensor:
        """Compute only the first `output_count` outputs."""
        return linear(features, self.weight[:output_count], self.bias[:output_count])


def create_padded_embeddings(width: int) -> nn.Parameter:
    """Return an embedding table [MAX_PADDED_SIZE,width], at the scale of a linear layer on a few one-hot inputs."""
    return nn.Parameter(torch.empty(MAX_PADDED_SIZE, width).uniform_(-0.25, 0.25))


class IndexedEntityEmbedding(nn.Module):
    """One ReLU layer on each entity's row, its one-hot index and, for an agent, its one-hot last action.

    The index associates an entity with its output in a `PaddedLinear` head.
    """

    def __init__(self, feature_count: int, width: int) -> None:
        super().__init__()
        self.rows = Linear(feature_count, width)
        self.actions = create_padded_embeddings(width)
        self.agents = create_padded_embeddings(width)
        self.others = create_padded_embeddings(width)

    def forward(self, rows: Tensor, entity_index: Tensor, last_actions: Tensor, n_actions: int) -> Tensor:
        """Return tokens [P,E,D] from `rows` [P,E,F].

        `entity_index` [P,E] is each row's index in the state. `last_actions` [P,N] is -1 where there is none.
        """
        entity_count = rows.shape[1]
        n_agents = last_actions.shape[1]
        other_count = entity_count - n_agents
        entity_actions = nn.functional.pad(last_actions, (0, other_count), value=-1).gather(1, entity_index)
        weights = self.rows.weight.T, self.actions[:n_actions], self.agents[:n_agents], self.others[:other_count]
        inputs = torch.cat([rows, one_hot(entity_actions, n_actions), one_hot(entity_index, entity_count)], -1)
        return linear(inputs, torch.cat(weights).T, self.rows.bias).relu_()
