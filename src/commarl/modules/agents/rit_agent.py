"""RIT: each Q-value is a selfish utility plus an incremental utility of the earlier agents' actions.

Both are conditioned on an inferred task vector.
Shapes: T steps, B environments, N agents, P alive agents, E entities, D hidden width, Z task vector size.
"""

from typing import NamedTuple, Self

import torch
from pydantic import model_validator
from torch import Generator, Tensor, nn

from commarl.data.batch import Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.errors import UserError
from commarl.modules.agents.base import ActionSelector, Agent, Output
from commarl.modules.layers.attention import Attention
from commarl.modules.layers.autoregressive import (
    START_TOKEN,
    CausalAttention,
    DecodeFunction,
    KeyValueCache,
    decode_sequentially,
    decode_teacher_forced,
)
from commarl.modules.layers.basic import Linear
from commarl.modules.layers.mlp import get_last_actions, mlp, one_hot
from commarl.modules.layers.packing import Packing
from commarl.modules.layers.padded import (
    MAX_PADDED_SIZE,
    IndexedEntityEmbedding,
    PaddedLinear,
    create_padded_embeddings,
)
from commarl.modules.layers.recurrence import run_gru
from commarl.modules.mixers.entity_mixer import EntityMixer
from commarl.modules.mixers.settings import MixerSettings
from commarl.modules.task import Task
from commarl.settings.model import Count, NonNegative, Settings


class RitSettings(Settings):
    hidden_dim: Count = 64
    """Width of the entity embeddings, the attention layers and the GRUs."""
    heads: Count = 2
    """Number of heads in each attention layer."""
    task_dim: Count = 20
    """Size of the inferred task vector."""
    reward_dim: Count = 8
    """Size of the previous reward's embedding."""
    baseline_coef: NonNegative = 0.5
    """Weight of the loss that keeps the incremental utility at 0 when no agent has acted yet."""
    classifier_coef: NonNegative = 1.0
    """Weight of the loss for classifying whether two task vectors come from the same task."""

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if self.hidden_dim % self.heads:
            raise ValueError(f"hidden_dim={self.hidden_dim} must be a multiple of heads={self.heads}.")
        return self


class Trunk(nn.Module):
    """One attention layer from an agent to its visible entities, then a GRU."""

    def __init__(self, settings: RitSettings, extra_input_size: int = 0) -> None:
        super().__init__()
        self.attention = Attention(settings.hidden_dim, settings.heads, relu_values=True)
        self.cell = nn.GRUCell(2 * settings.hidden_dim + extra_input_size, settings.hidden_dim)

    def forward(
        self,
        tokens: Tensor,
        visible_mask: Tensor,
        alive_packing: Packing,
        first: Tensor,
        memory: Tensor,
        *extra_inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states [P,D] and the last one [B,N,D]. Row 0 of `tokens` [P,E,D] is the agent's own."""
        attended = self.attention(tokens[:, :1], tokens, visible_mask[:, None])[:, 0]
        inputs = torch.cat([tokens[:, 0], attended, *extra_inputs], 1)
        return run_gru(self.cell, inputs, alive_packing, first, memory)


class RitLatent(NamedTuple):
    """The inputs of RIT's auxiliary and joint losses."""

    features: Tensor  # [T,B,N,D+Z] each agent's hidden state, followed by its task vector
    alive: Tensor  # [T,B,N]
    pairing_keys: Tensor  # [T,B,N] random sort keys that pair the task vectors


class RitAgent(Agent):
    """RIT: multi-task Q-learning with autoregressive action selection and task inference."""

    SETTINGS = RitSettings
    LEARNER = "q"
    MULTI_TASK = True
    READS = ("actions", "reward")

    def __init__(self, settings: RitSettings, specs: list[TaskSpec]) -> None:
        super().__init__(settings, specs)
        for spec in specs:
            required_size = max(spec.n_actions + 1, len(spec.entities.observed.source))
            if required_size > MAX_PADDED_SIZE:
                raise UserError(
                    f"RIT supports at most {MAX_PADDED_SIZE} actions or entities, "
                    f"and {spec.name} needs {required_size}. Use --config=updet."
                )
        width = settings.hidden_dim
        task_dim = settings.task_dim
        feature_count = specs[0].entities.observed.source.shape[1]
        self.embed = IndexedEntityEmbedding(feature_count, 2 * width)  # one half for each trunk
        self.trunk = Trunk(settings)
        self.task_trunk = Trunk(settings, settings.reward_dim)
        self.embed_reward = nn.Sequential(Linear(1, settings.reward_dim), nn.ReLU())
        self.to_task = Linear(width, task_dim)
        self.selfish = PaddedLinear(width + task_dim)
        self.incremental = PaddedLinear(2 * width + task_dim)
        self.choices = create_padded_embeddings(width)  # of the start token and of each action
        self.earlier = CausalAttention(width, settings.heads, relu_values=True)  # over the earlier agents' actions
        self.classifier = mlp(2 * task_dim, width, 2)
        self.memory_size = 2 * width

    def make_mixer(self, settings: MixerSettings, specs: list[TaskSpec]) -> nn.Module:
        if settings.mixer != "qmix":
            return super().make_mixer(settings, specs)
        feature_count = specs[0].entities.state.source.shape[1]
        return EntityMixer(
            feature_count, self.settings.hidden_dim, self.settings.heads, self.settings.task_dim, settings
        )

    def draw_noise(self, task: Task, shape: tuple[int, ...], generator: Generator, testing: bool) -> Noise:
        return {"pairing": torch.rand(*shape, task.n_agents, generator=generator)}

    def forward(self, task: Task, steps: Steps, memory: Tensor, noise: Noise, with_values: bool = False) -> Output:
        features, memory = self._encode(task, steps, memory)
        decode = self._make_decode_function(task, steps, features)
        q_values = decode_teacher_forced(decode, steps.actions.flatten(0, 1))
        return self._build_output(q_values, steps, memory, features, noise)

    def act(
        self, task: Task, steps: Steps, memory: Tensor, noise: Noise, select_actions: ActionSelector, with_values: bool
    ) -> tuple[Output, Tensor]:
        features, memory = self._encode(task, steps, memory)

        def select_action(position: int, q_values: Tensor) -> Tensor:
            return select_actions(q_values.expand_as(steps.avail))[0, :, position, None]

        decode = self._make_decode_function(task, steps, features)
        q_values, actions = decode_sequentially(decode, select_action, steps.actions[0])
        return self._build_output(q_values, steps, memory, features, noise), actions[None]

    def _encode(self, task: Task, steps: Steps, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features [h; z] [T,B,N,D+Z], and both trunks' last hidden states [B,N,2D]."""
        alive_packing = Packing(steps.alive)
        entity_rows = task.observed_rows(alive_packing.pack(steps.obs))
        # Row 0 is the agent itself. The other rows follow in the state's order.
        row_index = torch.arange(entity_rows.shape[1], device=entity_rows.device)
        agent_index = alive_packing.get_last_axis_indices()[:, None]
        entity_index = torch.where(row_index == 0, agent_index, row_index - (row_index <= agent_index).long())
        last_actions = alive_packing.pack_shared(get_last_actions(steps))
        tokens, task_tokens = self.embed(entity_rows, entity_index, last_actions, task.n_actions).chunk(2, -1)
        visible_mask = (entity_rows != 0).any(-1) & (row_index > 0)
        last_reward = steps.last_reward.masked_fill(steps.first, 0)
        reward_embedding = self.embed_reward(alive_packing.pack_shared(last_reward[..., None]))

        memory, task_memory = memory.chunk(2, -1)
        hidden_states, memory = self.trunk(tokens, visible_mask, alive_packing, steps.first, memory)
        task_states, task_memory = self.task_trunk(
            task_tokens, visible_mask, alive_packing, steps.first, task_memory, reward_embedding
        )
        features = alive_packing.unpack(torch.cat([hidden_states, self.to_task(task_states)], 1))
        return features, torch.cat([memory, task_memory], -1)

    def _make_decode_function(self, task: Task, steps: Steps, features: Tensor) -> DecodeFunction:
        """Return the decoder of Q = S + U, the selfish plus the incremental utility. Q is 0 for dead agents."""
        n_actions = task.n_actions
        features = features.flatten(0, 1)
        alive = steps.alive.flatten(0, 1)[..., None]
        selfish_utility = self.selfish.forward_prefix(n_actions, features)

        def decode(positions: slice, previous_actions: Tensor, cache: KeyValueCache) -> Tensor:
            token_one_hot = one_hot(previous_actions - START_TOKEN, n_actions + 1)
            action_tokens = (token_one_hot @ self.choices[: n_actions + 1]).relu()
            hidden_states = features[:, positions, : self.settings.hidden_dim]
            attended = self.earlier.attend_causally(hidden_states, action_tokens, cache)
            incremental_inputs = torch.cat([features[:, positions], attended], -1)
            incremental_utility = self.incremental.forward_prefix(n_actions, incremental_inputs)
            has_predecessor = (previous_actions != START_TOKEN)[..., None]
            q_values = selfish_utility[:, positions] + torch.where(has_predecessor, incremental_utility, 0.0)
            return torch.where(alive[:, positions], q_values, 0.0)

        return decode

    def _build_output(self, q_values: Tensor, steps: Steps, memory: Tensor, features: Tensor, noise: Noise) -> Output:
        latent = RitLatent(features, steps.alive, noise["pairing"])
        task_vectors = features[..., self.settings.hidden_dim :]
        return Output(q_values.unflatten(0, steps.first.shape), memory, latent=latent, embedding=task_vectors)

    def auxiliary_losses(self, output: Output, steps: Steps, labels: Tensor) -> dict[str, tuple[float, Tensor]]:
        features = output.latent.features
        start_value = self.earlier.value(self.choices[0].relu())  # attention over one token returns its value
        inputs = torch.cat([features, start_value.expand(*features.shape[:3], -1)], -1)
        incremental_utility = self.incremental.forward_prefix(steps.avail.shape[-1], inputs)
        baseline_loss = torch.where(steps.alive, incremental_utility.float().square().mean(-1), 0.0)
        return {"baseline_loss": (self.settings.baseline_coef, baseline_loss)}

    def compute_joint_losses(self, outputs: list[Output], valid_masks: list[Tensor]) -> dict[str, tuple[float, Tensor]]:
        """Pair each task vector with a random one from any task, and classify whether their tasks are the same."""
        if len(outputs) == 1:
            return {}
        tensors_by_task = []
        for task_index, (output, step_mask) in enumerate(zip(outputs, valid_masks, strict=True)):
            latent = output.latent
            task_vectors = latent.features[..., self.settings.hidden_dim :]
            task_ids = torch.full_like(latent.alive, task_index, dtype=torch.long)
            tensors = task_vectors, latent.alive & step_mask, latent.pairing_keys, task_ids
            tensors_by_task.append([tensor.flatten(0, 2) for tensor in tensors])
        task_vectors, valid_mask, sort_keys, task_ids = map(torch.cat, zip(*tensors_by_task, strict=True))

        # The valid vectors come first, in random order. Each is paired with its successor.
        order = sort_keys.masked_fill(~valid_mask, 2).argsort()
        task_vectors = task_vectors.index_select(0, order)
        valid_pairs = valid_mask.index_select(0, order)[1:]
        task_ids = task_ids.index_select(0, order)
        logits = self.classifier(torch.cat([task_vectors[:-1], task_vectors[1:]], 1)).float()
        same_task = (task_ids[:-1] == task_ids[1:]).long()
        pair_losses = nn.functional.cross_entropy(logits, same_task, reduction="none")
        loss = torch.where(valid_pairs, pair_losses, 0).sum() / valid_pairs.sum().clamp(min=1)
        return {"classifier_loss": (self.settings.classifier_coef, loss)}
