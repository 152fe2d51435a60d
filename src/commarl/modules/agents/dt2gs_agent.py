"""DT2GS (Tian et al., 2023): each agent selects a subtask from its observation, which then attends to the entities.

Shapes: T steps, B environments, N agents, P observers, E entities, F features, L latent size, K subtasks.
"""

from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from commarl.data.batch import Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.agents.base import Agent, Output
from commarl.modules.critics.entity_critic import CriticInput, build_agent_state_rows, get_critic_feature_count
from commarl.modules.layers.action_head import EntityActionHead
from commarl.modules.layers.attention import CrossAttentionBlock, TransformerStackSettings
from commarl.modules.layers.basic import LayerNorm, Linear
from commarl.modules.layers.mlp import init_orthogonal, mlp, straight_through_argmax
from commarl.modules.layers.packing import Packing
from commarl.modules.layers.recurrence import run_gru
from commarl.modules.task import Task
from commarl.runtime.seeding import sample_gumbel
from commarl.settings.model import Count, NonNegative, Settings

ACTOR, CRITIC = 0, 1  # indices along the network axis of the hidden state and of the noise


class Dt2gsSettings(Settings):
    transformer: TransformerStackSettings = TransformerStackSettings()
    """Sizes of the transformer over the subtask and the entities."""
    hidden_dim: Count = 64
    """Width of the entity encoder and decoder, and of the hidden layer before the action and value heads."""
    latent_dim: Count = 8
    """Size of each entity's Gaussian latent, and of the GRU's hidden state."""
    subtasks: Count = 4
    """Number of discrete subtasks."""
    critic_input: CriticInput = "agent_state"
    """The critic's input: the state encoded per agent, the state encoded once per team, or the observation."""
    reconstruction_coef: NonNegative = 1.0
    """Weight of the loss for reconstructing each entity from its Gaussian latent."""


def multiply_gaussians(means: Tensor, log_variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean [P,L] and the log-variance [P,L] of the product of E Gaussians [P,E,L]."""
    mean = ((-log_variances).softmax(1) * means).sum(1)  # weighted by precision
    log_variance = -(-log_variances).logsumexp(1)
    return mean, log_variance


class SubtaskOutput(NamedTuple):
    features: Tensor  # [P,Q,hidden_dim] of the first Q entities
    memory: Tensor  # [B,N,L+K] the GRU's hidden state and the last subtask
    observation_latent: Tensor  # [P,L] a sample from the product of the entities' Gaussians
    samples: Tensor  # [P,E,L] a sample from each entity's Gaussian


class SubtaskNetwork(nn.Module):
    """The subtask encoder and the entity transformer. The actor and the critic have one each."""

    def __init__(self, feature_count: int, settings: Dt2gsSettings) -> None:
        super().__init__()
        transformer = settings.transformer
        hidden_dim = settings.hidden_dim
        latent_dim = settings.latent_dim

        def build_activation() -> nn.Module:
            return nn.Sequential(LayerNorm(hidden_dim), nn.ReLU())

        self.encoder = mlp(feature_count, hidden_dim, hidden_dim, 2 * latent_dim, activation=build_activation)
        self.decoder = mlp(latent_dim, hidden_dim, hidden_dim, feature_count, activation=build_activation)
        self.cell = nn.GRUCell(latent_dim + settings.subtasks, latent_dim)
        self.to_subtask = Linear(latent_dim, settings.subtasks)
        self.embed_subtask = nn.Sequential(
            Linear(settings.subtasks, hidden_dim), Linear(hidden_dim, transformer.width), nn.Tanh()
        )
        self.embed = Linear(feature_count, transformer.width)
        self.blocks = nn.ModuleList(CrossAttentionBlock(transformer) for _ in range(transformer.blocks))
        # The sum of these two is one linear layer on [entity token; subtask token], without copying the subtask token.
        self.read_entity = Linear(transformer.width, hidden_dim)
        self.read_subtask = Linear(transformer.width, hidden_dim, bias=False)

    def forward(
        self,
        rows: Tensor,
        packing: Packing,
        first: Tensor,
        memory: Tensor,
        noise: Noise,
        output_count: int | None = None,
    ) -> SubtaskOutput:
        """Encode the entity `rows` [P,E,F]. Features are computed for the first `output_count` entities, or for all."""
        means, log_variances = self.encoder(rows).float().chunk(2, -1)
        mean, log_variance = multiply_gaussians(means, log_variances)
        normal_noise = packing.pack(noise["normal"])
        observation_latent = mean + (log_variance / 2).exp() * normal_noise
        # All samples share one draw. Each enters a separate loss term, so no expectation changes.
        samples = means + (log_variances / 2).exp() * normal_noise[:, None]

        previous_subtask = packing.pack(noise["previous"].masked_fill(first[..., None, None], 0))
        initial_state = memory[..., : self.cell.hidden_size]
        rnn_inputs = torch.cat([observation_latent, previous_subtask], 1)
        hidden_states, last_state = run_gru(self.cell, rnn_inputs, packing, first, initial_state)
        subtask = straight_through_argmax((self.to_subtask(hidden_states) + packing.pack(noise["gumbel"])).softmax(-1))

        tokens = torch.cat([self.embed_subtask(subtask)[:, None], self.embed(rows)], 1)
        for block in self.blocks:
            queries = tokens
            if output_count and block is self.blocks[-1]:
                queries = tokens[:, : 1 + output_count]
            tokens = block(queries, tokens[:, 1:])  # the subtask token is a query, but not a key
        features = (self.read_entity(tokens[:, 1:]) + self.read_subtask(tokens[:, :1])).relu()
        memory = torch.cat([last_state, packing.unpack(subtask.detach())[-1]], -1)
        return SubtaskOutput(features, memory, observation_latent, samples)

    def compute_reconstruction_error(self, rows: Tensor, samples: Tensor) -> Tensor:
        """Return the squared error [P], summed over features and averaged over entities."""
        return (self.decoder(samples) - rows).square().sum(2).mean(1)


class SubtaskCritic(SubtaskNetwork):
    def __init__(self, feature_count: int, settings: Dt2gsSettings) -> None:
        super().__init__(feature_count, settings)
        self.value = Linear(settings.hidden_dim, 1)


class Dt2gsLatent(NamedTuple):
    """The inputs of the reconstruction losses: entity rows [P,E,F], and the latent samples [P,E,L] that encode them."""

    actor_rows: Tensor
    actor_samples: Tensor
    critic_rows: Tensor | None = None
    critic_samples: Tensor | None = None


class Dt2gsAgent(Agent):
    """DT2GS: a multi-task policy over entities, conditioned on a learned subtask."""

    SETTINGS = Dt2gsSettings
    LEARNER = "ppo"
    MULTI_TASK = True

    def __init__(self, settings: Dt2gsSettings, specs: list[TaskSpec]) -> None:
        super().__init__(settings, specs)
        layout = specs[0].entities
        self.actor = SubtaskNetwork(layout.observed.source.shape[1], settings)
        self.head = EntityActionHead(settings.hidden_dim, layout.n_untargeted_actions)
        init_orthogonal(self.head, gain=0.01)
        self.critic = SubtaskCritic(get_critic_feature_count(settings.critic_input, layout), settings)
        self.memory_size = 2 * (settings.latent_dim + settings.subtasks)

    def draw_noise(self, task: Task, shape: tuple[int, ...], generator: Generator, testing: bool) -> Noise:
        networks_shape = (*shape, task.n_agents, 2)  # the last axis is ACTOR, CRITIC
        normal_noise = torch.randn(*networks_shape, self.settings.latent_dim, generator=generator)
        gumbel_noise = sample_gumbel((*networks_shape, self.settings.subtasks), generator)
        if testing:
            normal_noise.zero_()
            gumbel_noise.zero_()
        return {"normal": normal_noise, "gumbel": gumbel_noise}

    def forward(self, task: Task, steps: Steps, memory: Tensor, noise: Noise, with_values: bool = False) -> Output:
        memories = memory.unflatten(-1, (2, -1))  # [B,N,2,L+K]
        # An update replays the recorded previous subtasks, so that one scan runs the GRU over the whole sequence.
        recorded_choices = {"previous": noise.get("previous", memories[None, ..., self.settings.latent_dim :])}
        noise = {"normal": noise["normal"], "gumbel": noise["gumbel"]} | recorded_choices

        def run_network(
            network: nn.Module, network_index: int, rows: Tensor, packing: Packing, output_count: int | None
        ) -> SubtaskOutput:
            observer_count = packing.mask.shape[-1]
            network_noise = {name: values[:, :, :observer_count, network_index] for name, values in noise.items()}
            network_memory = memories[:, :observer_count, network_index]
            return network(rows, packing, steps.first, network_memory, network_noise, output_count)

        alive_packing = Packing(steps.alive)
        rows = task.observed_rows(alive_packing.pack(steps.obs))
        output_count = None if task.targets.numel() else 1  # without targeted actions, only the agent's row is used
        actor_output = run_network(self.actor, ACTOR, rows, alive_packing, output_count)
        target_rows = task.get_target_rows(rows, alive_packing.get_last_axis_indices())
        logits = alive_packing.unpack(self.head.compute_scores(actor_output.features, target_rows))
        latent = Dt2gsLatent(rows, actor_output.samples)

        values = None
        critic_memory = memories[:, :, CRITIC]
        if with_values:
            critic_packing = self._create_critic_packing(steps)
            if self.settings.critic_input == "team_state":
                rows = task.state_rows(critic_packing.pack_shared(steps.state))
            elif self.settings.critic_input == "agent_state":
                rows = build_agent_state_rows(task, steps, alive_packing, rows)
            critic_output = run_network(self.critic, CRITIC, rows, critic_packing, None)
            critic_values = critic_packing.unpack(self.critic.value(critic_output.features.mean(1)))[..., 0]
            values = torch.where(steps.alive, critic_values, 0.0)
            critic_memory = critic_output.memory.expand_as(actor_output.memory)
            latent = latent._replace(critic_rows=rows, critic_samples=critic_output.samples)
        return Output(
            logits,
            torch.cat([actor_output.memory, critic_memory], -1),
            values,
            latent=latent,
            recorded_choices=recorded_choices,
            embedding=alive_packing.unpack(actor_output.observation_latent.detach()),
        )

    def _create_critic_packing(self, steps: Steps) -> Packing:
        """Return the packing of the critic's rows: one per team for `team_state`, otherwise one per alive agent."""
        if self.settings.critic_input == "team_state":
            return Packing(steps.alive.any(-1, keepdim=True))
        return Packing(steps.alive)

    def auxiliary_losses(self, output: Output, steps: Steps, labels: Tensor) -> dict[str, tuple[float, Tensor]]:
        weight = self.settings.reconstruction_coef
        if weight == 0:
            return {}
        latent = output.latent
        actor_error = self.actor.compute_reconstruction_error(latent.actor_rows, latent.actor_samples)
        actor_loss = Packing(steps.alive).unpack(actor_error)
        critic_error = self.critic.compute_reconstruction_error(latent.critic_rows, latent.critic_samples)
        critic_loss = self._create_critic_packing(steps).unpack(critic_error).expand_as(actor_loss)
        return {"reconstruction_loss": (weight, actor_loss), "critic_reconstruction_loss": (weight, critic_loss)}
