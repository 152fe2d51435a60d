"""MAT (Wen et al., 2022): a transformer encodes all observations, and decodes the actions autoregressively."""

from typing import Literal

import torch
from torch import Generator, Tensor, nn

from commarl.data.batch import Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.agents.base import ActionSelector, Agent, Output
from commarl.modules.layers.attention import SelfAttentionBlock, TransformerStackSettings
from commarl.modules.layers.autoregressive import Decoder, decode_sequentially, decode_teacher_forced
from commarl.modules.layers.mlp import FlatInputs, InputSettings, build_normalized_embedding, build_normalized_head
from commarl.modules.layers.packing import Packing
from commarl.modules.task import Task


class MatSettings(InputSettings):
    obs_last_action: bool = False
    transformer: TransformerStackSettings = TransformerStackSettings(width=64, heads=1, feed_forward=64)
    """Sizes of the transformer's encoder and of its decoder."""
    agent_order: Literal["fixed", "random"] = "fixed"
    """Order in which actions are decoded. A random order is drawn per training step; evaluation uses index order."""


class MatAgent(Agent):
    """MAT: a central transformer that selects the agents' actions autoregressively."""

    SETTINGS = MatSettings
    LEARNER = "ppo"
    READS = ("observations", "actions")

    def __init__(self, settings: MatSettings, specs: list[TaskSpec]) -> None:
        super().__init__(settings, specs)
        (spec,) = specs
        transformer = settings.transformer
        self.inputs = FlatInputs(spec, settings)
        self.embed = build_normalized_embedding(self.inputs.size, transformer.width)
        self.encoder = nn.Sequential(*(SelfAttentionBlock(transformer) for _ in range(transformer.blocks)))
        self.value = build_normalized_head(transformer.width, 1)
        self.decoder = Decoder(spec.n_actions, transformer)

    def draw_noise(self, task: Task, shape: tuple[int, ...], generator: Generator, testing: bool) -> Noise:
        if testing or self.settings.agent_order == "fixed":
            return {}
        return {"order": torch.rand(*shape, task.n_agents, generator=generator).argsort(-1)}

    def forward(self, task: Task, steps: Steps, memory: Tensor, noise: Noise, with_values: bool = False) -> Output:
        order = _get_decoding_order(noise)
        encoded, values = self._encode(steps, with_values)
        decode = self.decoder.make_decode_function(_permute_agents(encoded, order))
        logits = decode_teacher_forced(decode, _permute_agents(steps.actions.flatten(0, 1), order))
        return Output(_unpermute_agents(logits, order).unflatten(0, steps.first.shape), memory, values)

    def act(
        self, task: Task, steps: Steps, memory: Tensor, noise: Noise, select_actions: ActionSelector, with_values: bool
    ) -> tuple[Output, Tensor]:
        order = _get_decoding_order(noise)
        encoded, values = self._encode(steps, with_values)

        def select_action(position: int, logits: Tensor) -> Tensor:
            actions = select_actions(logits.expand_as(steps.avail))[0]
            return _permute_agents(actions, order)[:, position, None]

        decode = self.decoder.make_decode_function(_permute_agents(encoded, order))
        logits, actions = decode_sequentially(decode, select_action, steps.actions[0])
        output = Output(_unpermute_agents(logits, order)[None], memory, values)
        return output, _unpermute_agents(actions, order)[None]

    def _encode(self, steps: Steps, with_values: bool) -> tuple[Tensor, Tensor | None]:
        """Return the encodings e [T*B,N,D] and the values V [T,B,N]. A dead agent's input token is zero."""
        alive_packing = Packing(steps.alive)
        encoded = self.encoder(alive_packing.unpack(self.embed(self.inputs(steps, alive_packing))).flatten(0, 1))
        values = self.value(encoded).view_as(steps.alive) if with_values else None
        return encoded, values


def _get_decoding_order(noise: Noise) -> Tensor | None:
    """Return the agent's index [T*B,N] at each decoding position, or None for index order."""
    return noise["order"].flatten(0, 1) if "order" in noise else None


def _permute_agents(tensor: Tensor, order: Tensor | None) -> Tensor:
    """Permute axis 1 of `tensor` [T*B,N,...] from index order to decoding order."""
    if order is None:
        return tensor
    trailing_axes = [1] * (tensor.ndim - 2)
    return tensor.gather(1, order.view(*order.shape, *trailing_axes).expand_as(tensor))


def _unpermute_agents(tensor: Tensor, order: Tensor | None) -> Tensor:
    """Permute axis 1 of `tensor` [T*B,N,...] from decoding order to index order."""
    return tensor if order is None else _permute_agents(tensor, order.argsort(1))
