"""TGCNet's mixer: QMIX whose state input is replaced by the observations, pooled over the communication graph."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from commarl.data.batch import Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.layers.basic import Linear
from commarl.modules.mixers.mixers import QMixer
from commarl.modules.mixers.settings import MixerSettings
from commarl.modules.task import Task


class CoarseningMixer(QMixer):
    def __init__(self, spec: TaskSpec, settings: MixerSettings, width: int) -> None:
        super().__init__(replace(spec, state_size=spec.obs_size), settings)
        self.convolutions = nn.ModuleList(Linear(input_size, width) for input_size in (spec.obs_size, width, width))
        self.importance = Linear(3 * width, 1)
        self.summary = Linear(6 * width, spec.obs_size)

    def forward(self, q_values: Tensor, task: Task, steps: Steps, output: Any) -> Tensor:
        return self.mix(q_values, self.coarsen_graph(steps.obs, output.latent.graph))

    def coarsen_graph(self, obs: Tensor, graph: Tensor) -> Tensor:
        """Return a graph embedding [...,obs_size] from `obs` [...,N,obs_size] and `graph` G [...,receiver,sender]."""
        adjacency = graph + torch.eye(graph.shape[-1], device=graph.device)
        inverse_sqrt_degree = adjacency.sum(-1, keepdim=True).rsqrt()
        adjacency = inverse_sqrt_degree * adjacency * inverse_sqrt_degree.mT  # D^-1/2 (G + I) D^-1/2
        features = obs
        layer_outputs = []
        for convolution in self.convolutions:
            features = (adjacency @ convolution(features)).relu()
            layer_outputs.append(features)
        nodes = torch.cat(layer_outputs, dim=-1)
        nodes = nodes * (adjacency @ self.importance(nodes)).tanh()
        return self.summary(torch.cat([nodes.mean(-2), nodes.amax(-2)], dim=-1)).relu()
