"""NDQ (Wang et al., 2020): Gaussian messages, one per receiver, trained to be expressive and succinct."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Generator, Tensor

from commarl.data.batch import Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.agents.base import Output, gather_actions
from commarl.modules.agents.rnn_agent import RnnAgent, RnnSettings
from commarl.modules.agents.talker import Talker, TalkerSettings
from commarl.modules.comm.channel import Channel
from commarl.modules.layers.mlp import mlp
from commarl.modules.task import Task
from commarl.settings.model import Count, NonNegative


class NdqSettings(RnnSettings, TalkerSettings):
    message_dim: Count = 3
    """Number of dimensions of the message to each teammate."""
    c_beta: NonNegative = 0.1
    """Weight of the expressiveness and succinctness losses, relative to the TD loss."""
    comm_beta: NonNegative = 1e-4
    """Weight of the succinctness loss, relative to the expressiveness loss."""
    prune_threshold: Annotated[float, Field(ge=0)] = 0
    """In evaluation, drop each message dimension whose mean has an absolute value below this threshold."""


class NdqLatent(NamedTuple):
    """The inputs of NDQ's auxiliary losses."""

    inputs: Tensor  # [T,B,N,·] each agent's inputs, followed by its received messages
    means: Tensor  # [T,B,receiver,sender,M] of the messages


class NdqAgent(Talker, RnnAgent):
    """NDQ: a short, noisy message for each teammate."""

    SETTINGS = NdqSettings
    DEAD_TALK = True

    def __init__(self, settings: NdqSettings, specs: list[TaskSpec]) -> None:
        (spec,) = specs
        message_size = spec.n_agents * settings.message_dim
        super().__init__(settings, specs, message_size=message_size)
        input_size = self.flat_inputs.size
        self.encoder = mlp(input_size, settings.hidden_dim, settings.hidden_dim, message_size)
        self.posterior = mlp(input_size + message_size, 4 * message_size, 4 * message_size, spec.n_actions)
        self.connect(specs, message_size)

    def draw_noise(self, task: Task, shape: tuple[int, ...], generator: Generator, testing: bool) -> Noise:
        message_shape = (*shape, task.n_agents, task.n_agents, self.settings.message_dim)
        threshold = float(self.settings.prune_threshold) if testing else 0.0
        noise = {
            "message": torch.randn(message_shape, generator=generator, device=generator.device),
            "threshold": torch.full((*shape, 1, 1, 1), threshold, device=generator.device),
        }
        return noise | super().draw_noise(task, shape, generator, testing)

    def talk(
        self, task: Task, steps: Steps, memory: Tensor, noise: Noise, channel: Channel, with_values: bool
    ) -> Output:
        inputs = self.inputs(steps)
        means = self.encoder(inputs).unflatten(-1, (task.n_agents, -1)).transpose(2, 3)  # mu [T,B,receiver,sender,M]
        messages = torch.where(means.abs() < noise["threshold"], 0.0, means + noise["message"])
        # An agent's message to itself does not go through the channel.
        received_messages = torch.where(channel.self_mask[..., None], messages, channel.send(messages, skip_zeros=True))
        rnn_inputs = torch.cat([inputs, received_messages.flatten(-2)], dim=-1)
        hidden_states, memory = self.remember(rnn_inputs, steps.first, memory)
        return Output(self.fc2(hidden_states), memory, latent=NdqLatent(rnn_inputs, means))

    def auxiliary_losses(self, output: Output, steps: Steps, labels: Tensor) -> dict[str, tuple[float, Tensor]]:
        n_agents = labels.shape[-1]
        weight = self.settings.c_beta * n_agents  # NDQ sums over agents, whereas the learner averages
        log_probs = self.posterior(output.latent.inputs).float().log_softmax(-1)
        cross_entropy = -gather_actions(log_probs, labels)
        kl = 0.5 * output.latent.means.square().sum((-2, -1))  # KL(N(mu, I) || N(0, I))
        return {
            "expressiveness_loss": (weight, cross_entropy),
            "succinctness_loss": (weight * self.settings.comm_beta, kl),
        }
