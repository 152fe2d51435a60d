"""The two TACTIC modules that are pre-trained and then frozen (Yu et al., arXiv 2501.02174, section 4.1)."""

import torch
from torch import Tensor, nn

from commarl.envs.interface import TaskSpec
from commarl.modules.comm.channel import Channel
from commarl.modules.layers.basic import LayerNorm
from commarl.modules.layers.mlp import Standardize, mlp
from commarl.modules.layers.packing import Packing
from commarl.settings.model import Count, Settings


class MessengerSettings(Settings):
    message_dim: Count = 32
    """Number of dimensions of the message to each teammate."""
    hidden_dim: Count = 256
    """Width of the hidden layers of the message generator and the message-observation integrator."""
    embedding_dim: Count = 128
    """Size of the integrated feature, which is the policy's input."""


def build_embedder(input_size: int, settings: MessengerSettings) -> nn.Module:
    """Return an MLP with a final layer norm.

    The norm fixes the frozen embedding's scale, and keeps the forward model's loss from collapsing it to zero.
    """
    layers = mlp(input_size, settings.hidden_dim, settings.hidden_dim, settings.embedding_dim, activation=nn.SiLU)
    return layers.append(LayerNorm(settings.embedding_dim, elementwise_affine=False))


class Messenger(nn.Module):
    """The message generator and the message-observation integrator. The sight range is not an input of either."""

    def __init__(self, spec: TaskSpec, settings: MessengerSettings) -> None:
        super().__init__()
        hidden_dim = settings.hidden_dim
        total_message_dim = spec.n_agents * settings.message_dim
        self.standardise = Standardize(spec.obs_size)
        self.generator = mlp(spec.obs_size, hidden_dim, hidden_dim, total_message_dim, activation=nn.SiLU)
        self.integrator = build_embedder(spec.obs_size + total_message_dim, settings)

    def forward(self, obs: Tensor, alive: Tensor, channel: Channel) -> Tensor:
        """Return the features z [...,N,embedding_dim] from `obs` [...,N,obs_size]. They are zero for dead agents."""
        n_agents = alive.shape[-1]
        alive_packing = Packing(alive)
        inputs = self.standardise(alive_packing.pack(obs))
        messages = alive_packing.unpack(self.generator(inputs)).unflatten(-1, (n_agents, -1))  # [...,sender,receiver,M]
        received_messages = channel.send(messages.transpose(-3, -2)).flatten(-2)
        features = self.integrator(torch.cat([inputs, alive_packing.pack(received_messages)], dim=1))
        return alive_packing.unpack(features)
