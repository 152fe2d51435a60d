"""A uniform random sample of a policy's evaluation steps, with all inputs needed to recompute them.

Shapes: K sampled steps, B environments, N agents, H hidden state size, A actions.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from commarl.data.batch import Noise, Steps, split_batch
from commarl.experiment.agent_groups import AgentGroup, AgentGroups
from commarl.experiment.evaluation import count_parallel_envs, get_evaluation_selection
from commarl.modules.agents.talker import Talker
from commarl.modules.comm.interceptor import Interceptor
from commarl.modules.task import Task

MAX_AGENT_STEPS = 20_000  # per task; this bounds K x N, and so the time, the memory and the file size


class StepSample(NamedTuple):
    """Independent steps as one batch. Every tensor starts with the axes [1,K]."""

    steps: Steps
    noise: Noise
    memory: Tensor  # [1,K,N,H] hidden state before the step
    episode_indices: Tensor
    step_indices: Tensor  # within the episode

    @property
    def size(self) -> int:
        return self.episode_indices.shape[1]

    def select(self, indices: Tensor | slice) -> "StepSample":
        sample: StepSample = tree_map(lambda values: values[:, indices], self)
        return sample


class ReplayedSteps(NamedTuple):
    scores: Tensor  # [K,N,A]
    sent_messages: Tensor  # [K,N,W]
    arriving_messages: Tensor  # [K,N,W]


def sample_steps(agent_groups: AgentGroups, group: AgentGroup, task: Task) -> StepSample:
    """Play `test_nepisode` episodes, and return a sample of their steps, ordered by episode and step."""
    config = agent_groups.config
    env_count = count_parallel_envs(config)
    runner = agent_groups.create_runner(group, task, env_count, "message samples", config.run.test_nepisode)
    action_selection = get_evaluation_selection(config)
    device = agent_groups.accelerator.device
    capacity = max(1, MAX_AGENT_STEPS // task.n_agents)
    random_generator = np.random.default_rng(0)
    episode_indices = np.zeros(env_count, np.int64)
    step_indices = np.zeros(env_count, np.int64)
    episode_count = 0
    # Reservoir sampling: each step gets a random key, and the `capacity` smallest keys are kept.
    chunks: list[StepSample] = []
    keys = np.zeros(0)
    key_limit = 1.0
    with closing(runner.env):
        while not runner.done:
            starting = runner.first & (runner.remaining_episodes > 0)
            episode_indices[starting] = episode_count + np.arange(starting.sum())
            episode_count += int(starting.sum())
            step_indices = np.where(starting, 0, step_indices + 1)
            policy_step, transition = runner.step(action_selection)

            step_keys = random_generator.random(env_count)
            selected = np.flatnonzero(transition.running & (step_keys <= key_limit))
            indices = (torch.tensor(array[None], device=device) for array in (episode_indices, step_indices))
            batch = StepSample(policy_step.steps, policy_step.noise, policy_step.memory[None], *indices)
            chunks.append(batch.select(torch.from_numpy(selected)))
            keys = np.concatenate([keys, step_keys[selected]])
            if len(keys) > 2 * capacity or runner.done:
                kept = np.argsort(keys)[:capacity]
                chunks = [tree_map(lambda *parts: torch.cat(parts, dim=1), *chunks).select(torch.from_numpy(kept))]
                keys = keys[kept]
                key_limit = keys[-1]
    (sample,) = chunks
    order = np.lexsort([sample.step_indices[0].cpu().numpy(), sample.episode_indices[0].cpu().numpy()])
    return sample.select(torch.from_numpy(order))


@torch.no_grad()
def replay_steps(
    agent: Talker, task: Task, sample: StepSample, memory_budget: int, replacement: Tensor | None = None
) -> ReplayedSteps:
    """Recompute `sample`, in slices of at most `memory_budget` bytes. `replacement` [K,N,W] arrives, if it is set."""

    def replay_slices() -> Iterator[ReplayedSteps]:
        for batch_slice in split_batch(sample.size, task.acting_bytes, memory_budget):
            batch = sample.select(batch_slice)
            interceptor = Interceptor(None if replacement is None else replacement[None, batch_slice])
            output = agent.forward_with_interceptor(task, batch.steps, batch.memory[0], batch.noise, interceptor)
            yield ReplayedSteps(
                output.scores[0], interceptor.concatenate_sent()[0], interceptor.concatenate_arriving()[0]
            )

    return ReplayedSteps(*map(torch.cat, zip(*replay_slices(), strict=True)))
