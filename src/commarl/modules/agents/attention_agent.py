"""QMIX-Att, as in PyMARL2: agents attend to each other's current inputs, and keep their hidden states private."""

import torch
from torch import Tensor

from commarl.data.batch import Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.agents.base import Output
from commarl.modules.agents.rnn_agent import RnnAgent, RnnSettings
from commarl.modules.agents.talker import Talker, TalkerSettings
from commarl.modules.comm.channel import Channel
from commarl.modules.layers.basic import Linear
from commarl.modules.layers.mlp import mlp
from commarl.modules.task import Task
from commarl.settings.model import Count


class AttentionSettings(RnnSettings, TalkerSettings):
    att_heads: Count = 4
    """Number of heads of the attention across agents."""
    att_embed_dim: Count = 32
    """Width of each head of the attention across agents."""


class AttentionAgent(Talker, RnnAgent):
    """QMIX-Att: attention across the agents' current inputs."""

    SETTINGS = AttentionSettings
    DEAD_TALK = True

    def __init__(self, settings: AttentionSettings, specs: list[TaskSpec]) -> None:
        super().__init__(settings, specs)
        attention_width = settings.att_heads * settings.att_embed_dim
        self.query = Linear(self.flat_inputs.size, attention_width, bias=False)
        self.key = Linear(self.flat_inputs.size, attention_width, bias=False)
        self.value = Linear(self.flat_inputs.size, attention_width, bias=False)
        self.merge = Linear(attention_width, settings.hidden_dim)
        self.fc2 = mlp(2 * settings.hidden_dim, settings.hidden_dim, specs[0].n_actions)
        self.connect(specs, 2 * attention_width)  # a key and a value

    def talk(
        self, task: Task, steps: Steps, memory: Tensor, noise: Noise, channel: Channel, with_values: bool
    ) -> Output:
        inputs = self.inputs(steps)
        hidden_states, memory = self.remember(inputs, steps.first, memory)  # h [T,B,N,H]
        queries, keys, values = (
            layer(inputs).unflatten(-1, (self.settings.att_heads, -1)) for layer in (self.query, self.key, self.value)
        )
        received_messages = self.merge(channel.attend(queries, keys, values).flatten(-2)).relu()  # c [T,B,N,H]
        return Output(self.fc2(torch.cat([hidden_states, received_messages], dim=-1)), memory)
