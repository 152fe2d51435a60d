"""The policy that samples uniformly from the available actions."""

import torch
from torch import Generator, Tensor

from commarl.data.batch import Noise, Steps
from commarl.modules.agents.base import Agent, Output
from commarl.modules.task import Task


class RandomAgent(Agent):
    MULTI_TASK = True

    def draw_noise(self, task: Task, shape: tuple[int, ...], generator: Generator, testing: bool) -> Noise:
        return {"scores": torch.rand(*shape, task.n_agents, task.n_actions, generator=generator)}

    def forward(self, task: Task, steps: Steps, memory: Tensor, noise: Noise, with_values: bool = False) -> Output:
        return Output(noise["scores"], memory)
