"""RIT's mixer: QMIX whose weights come from attention over the entities, so that it supports any number of agents."""

from typing import Any

import torch
from torch import Tensor, nn

from commarl.data.batch import Steps
from commarl.modules.layers.attention import Attention
from commarl.modules.layers.basic import Linear
from commarl.modules.layers.mlp import get_last_actions, mlp
from commarl.modules.layers.padded import IndexedEntityEmbedding
from commarl.modules.mixers.settings import MixerSettings
from commarl.modules.task import Task


class EntityMixer(nn.Module):
    def __init__(self, feature_count: int, width: int, heads: int, task_dim: int, settings: MixerSettings) -> None:
        super().__init__()
        self.embed = IndexedEntityEmbedding(feature_count, width)
        self.attention = Attention(width, heads, relu_values=True)
        input_size = 2 * width + task_dim
        mixing_dim = settings.mixing_embed_dim
        hidden_sizes = [settings.hypernet_embed] * (settings.hypernet_layers - 1)
        self.hyper_w1 = mlp(input_size, *hidden_sizes, mixing_dim)
        self.hyper_w2 = mlp(input_size, *hidden_sizes, mixing_dim)
        self.hyper_b1 = Linear(input_size, mixing_dim)
        self.hyper_b2 = mlp(input_size, mixing_dim, 1)

    def forward(self, q_values: Tensor, task: Task, steps: Steps, output: Any) -> Tensor:
        """Return Q_tot [T,B,1] from `q_values` [T,B,N]. The task vectors in `output.embedding` get no gradient."""
        assert output.embedding is not None
        rows = task.state_rows(steps.state.flatten(0, 1))  # [T*B,E,F]
        entity_index = torch.arange(rows.shape[1], device=rows.device).expand(len(rows), -1)
        tokens = self.embed(rows, entity_index, get_last_actions(steps).flatten(0, 1), task.n_actions)
        agent_tokens = tokens[:, : task.n_agents]
        present_mask = (rows != 0).any(-1)
        attended = self.attention(agent_tokens, tokens, present_mask[:, None])
        task_vectors = output.embedding.detach().flatten(0, 1)
        features = torch.cat([agent_tokens, attended, task_vectors], -1).unflatten(0, steps.first.shape)  # [T,B,N,·]

        weighted_sum = (q_values[..., None] * self.hyper_w1(features).abs()).sum(2)
        hidden = nn.functional.elu(weighted_sum + self.hyper_b1(features.mean(2)))
        w2 = self.hyper_w2(features).mean(2).abs()
        return (hidden * w2).sum(-1, keepdim=True) + self.hyper_b2(features).mean(2)
