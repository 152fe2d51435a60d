"""Recording evaluation episodes step by step.

Shapes: T steps, N agents (R receivers, S senders), D embedding dimensions, P points.
"""

import warnings
from collections import defaultdict
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from commarl.experiment.agent_groups import AgentGroup, AgentGroups
from commarl.experiment.evaluation import get_evaluation_selection
from commarl.modules.task import Task
from commarl.utils.arrays import BoolArray, FloatArray, IntArray

MIN_EPISODE_COUNT = 3  # as in figure 7 of the MCS paper
MIN_POINTS_PER_TASK = 200
MAX_POINTS_PER_TASK = 1000


class EpisodeTrace(NamedTuple):
    alive: BoolArray  # [T,N]
    links: BoolArray | None  # [T,R,S], if the policy has a channel
    embedding: FloatArray | None  # [T,N,D], if the agent outputs one


@torch.no_grad()
def record_traces(agent_groups: AgentGroups, group: AgentGroup, task: Task) -> list[EpisodeTrace]:
    """Record one episode or, if the agent outputs embeddings, enough episodes for a UMAP projection."""
    runner = agent_groups.create_runner(group, task, 1, "messages")
    action_selection = get_evaluation_selection(agent_groups.config)
    traces: list[EpisodeTrace] = []
    history: dict[str, list[Any]] = defaultdict(list)  # by field of EpisodeTrace
    with closing(runner.env):
        while not _has_enough_traces(traces):
            policy_step, transition = runner.step(action_selection)
            # The agent is a pure function, so this call reproduces the output from which the runner acted.
            output = group.agent(task, policy_step.steps, policy_step.memory, policy_step.noise)
            links = output.traffic.links if output.traffic else None
            for name, tensor in {
                "alive": policy_step.steps.alive,
                "links": links,
                "embedding": output.embedding,
            }.items():
                if tensor is not None:
                    history[name].append(tensor[0, 0].cpu().numpy().copy())  # the only step of the only environment
            if transition.terminated[0] or transition.truncated[0]:
                if not transition.discarded[0]:
                    arrays = {name: np.stack(steps) for name, steps in history.items()}
                    traces.append(EpisodeTrace(arrays["alive"], arrays.get("links"), arrays.get("embedding")))
                history.clear()
    return traces


def _has_enough_traces(traces: list[EpisodeTrace]) -> bool:
    if not traces:
        return False
    if traces[0].embedding is None:
        return True
    point_count = sum(int(trace.alive.sum()) for trace in traces)
    return len(traces) >= MIN_EPISODE_COUNT and point_count >= MIN_POINTS_PER_TASK


def sample_embeddings(traces: list[EpisodeTrace]) -> tuple[IntArray, FloatArray]:
    """Return the (episode, step, agent) indices [P,3] and embeddings [P,D] of a random sample of living agents."""
    indices = np.concatenate(
        [np.insert(np.argwhere(trace.alive), 0, episode, axis=1) for episode, trace in enumerate(traces)]
    )
    embeddings = np.concatenate([trace.embedding[trace.alive] for trace in traces if trace.embedding is not None])
    sample = np.sort(np.random.default_rng(0).permutation(len(indices))[:MAX_POINTS_PER_TASK])
    return indices[sample], embeddings[sample]


def project_embeddings(embeddings: FloatArray) -> FloatArray:
    """Return the UMAP coordinates [P,2] of `embeddings` [P,D]."""
    from umap import UMAP

    # Episodes start from identical states, and UMAP would isolate each set of duplicates as a separate cluster.
    unique_embeddings, inverse_indices = np.unique(embeddings.round(5), axis=0, return_inverse=True)
    if len(unique_embeddings) < 3:  # too few for a neighbor graph
        return np.eye(2, dtype=np.float32)[inverse_indices.ravel()]
    umap = UMAP(n_neighbors=min(50, len(unique_embeddings) - 1), init="random", random_state=0, n_jobs=1)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # UMAP warns about its own defaults
        return umap.fit_transform(unique_embeddings)[inverse_indices.ravel()]
