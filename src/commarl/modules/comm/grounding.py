"""Grounding of MCS's learned messages in the receiver's egocentric state. The MCS paper does not have this.

Shapes: T steps, B environments, N agents, P alive receivers, M message dimensions, D token width, F state features.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from commarl.data.batch import Steps
from commarl.modules.layers.basic import Linear
from commarl.modules.layers.packing import Packing
from commarl.modules.task import Task

OFFSET_UNIT = 4  # in map units; offsets between teammates then vary about as much as the other features


class SenderTokens(NamedTuple):
    """What each receiver has decoded about its teammates, in the order of its observation's rows."""

    task: Task
    tokens: Tensor  # [P,N-1,D]; zero for a closed link
    link_mask: Tensor  # [P,N-1,1]


class SenderDecoder(nn.Module):
    """Decodes a received message into a token for its sender's entity row, which is empty if the sender is unseen."""

    def __init__(self, message_dim: int, width: int, state_feature_count: int) -> None:
        super().__init__()
        self.sender = Linear(message_dim, width)
        # The receiver's own message encodes its position as the sender's does, so their difference is an offset.
        self.difference = Linear(message_dim, width, bias=False)
        self.reconstruct = Linear(width, state_feature_count)

    def forward(
        self, task: Task, alive_packing: Packing, own_messages: Tensor, received_messages: Tensor, weights: Tensor
    ) -> SenderTokens:
        """Decode `received_messages` [T,B,N,N,M], which the channel has scaled by `weights` [T,B,N,N].

        `own_messages` is [P,M].
        """
        teammates = task.agent_entity_order[alive_packing.get_last_axis_indices(), 1 : task.n_agents, None]  # [P,N-1,1]
        messages = alive_packing.pack(received_messages).gather(1, teammates.expand(-1, -1, own_messages.shape[-1]))
        weights = alive_packing.pack(weights)[..., None].gather(1, teammates)
        link_mask = weights > 0
        messages = messages / torch.where(link_mask, weights, 1.0)
        tokens = self.sender(messages) + self.difference(messages - own_messages[:, None])
        return SenderTokens(task, tokens * weights, link_mask)

    def compute_loss(self, sender_tokens: SenderTokens, steps: Steps) -> Tensor:
        """Return the squared error [T,B,N] of a sender's state row, averaged over senders. Positions are relative."""
        task, tokens, link_mask = sender_tokens
        alive_packing = Packing(steps.alive)
        team_rows = alive_packing.pack_shared(task.extract_team_rows(steps.state))  # [P,N,F]
        team_order = task.agent_entity_order[alive_packing.get_last_axis_indices(), : task.n_agents, None]
        own_rows, teammate_rows = team_rows.gather(1, team_order.expand_as(team_rows)).tensor_split([1], dim=1)
        targets = teammate_rows.clone()
        if position_scale := task.spec.entities.position_scale:
            for column in task.position_columns:
                targets[..., column] = (teammate_rows - own_rows)[..., column] * (position_scale / OFFSET_UNIT)
        errors = (self.reconstruct(tokens).float() - targets).square() * link_mask
        return alive_packing.unpack(errors.sum((1, 2)) / link_mask.sum((1, 2)).clamp(min=1))
