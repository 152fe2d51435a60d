"""Run an agent on synthetic inputs, to measure its memory use and message size, and to check which inputs it reads."""

import weakref
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from commarl.data.batch import Noise, Steps
from commarl.errors import UserError
from commarl.modules.agents.base import Agent, Output, draw_agent_noise
from commarl.modules.agents.talker import Talker
from commarl.modules.comm.interceptor import Interceptor
from commarl.modules.task import Task

PROBE_BATCH_SIZES = 2, 4  # the difference between two sizes excludes memory that is constant in the batch size


class PeakMemoryTracker(TorchDispatchMode):
    """Track the live and peak bytes of the tensor storages that operations allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing torch._dynamo takes over a second

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        addresses = {storage.data_ptr() for storage in _list_storages((args, kwargs))}
        for storage in _list_storages(result):
            if storage.data_ptr() not in addresses:
                addresses.add(storage.data_ptr())
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._record_deallocation, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _record_deallocation(self, byte_count: int) -> None:
        self.live_bytes -= byte_count


def _list_storages(values: Any) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)]


def measure_acting_bytes(agent: Agent, task: Task) -> int:
    """Return the activation memory for acting in one environment in which all agents are alive."""
    peaks = []
    for batch_size in PROBE_BATCH_SIZES:
        steps, memory, noise = _make_inputs(agent, task, batch_size)
        with PeakMemoryTracker() as tracker:
            _run_greedy_step(agent, task, steps, memory, noise)
        peaks.append(tracker.peak_bytes)
    return _compute_bytes_per_item(peaks)


def measure_training_bytes(agent: Agent, task: Task, obs_size: int | None = None) -> int:
    """Return the activation memory of the forward and backward pass for one step of one environment.

    `obs_size` is for an agent that reads a frozen stage's features in place of the task's observations.
    """
    parameters = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    peaks = []
    for batch_size in PROBE_BATCH_SIZES:
        steps, memory, noise = _make_inputs(agent, task, batch_size, obs_size)
        noise |= _run_greedy_step(agent, task, steps, memory, noise).recorded_choices or {}
        with torch.enable_grad(), PeakMemoryTracker() as tracker:
            output = agent(task, steps, memory, noise, agent.LEARNER != "q")
            terms = [output.scores, output.values]
            terms += [loss for _, loss in agent.auxiliary_losses(output, steps, steps.actions).values()]
            total = torch.stack([term.sum() for term in terms if term is not None]).sum()
            # Keeping the graph counts the saved tensors beside the gradients, as at the start of a backward pass.
            torch.autograd.grad(total, parameters, allow_unused=True, retain_graph=True)
        peaks.append(tracker.peak_bytes)
    return _compute_bytes_per_item(peaks)


def measure_noise_bytes(agent: Agent, task: Task) -> int:
    """Return the size of the noise and the hidden state of one step of one environment."""
    _, memory, noise = _make_inputs(agent, task, batch_size=1)
    return memory.nbytes + sum(values.nbytes for values in noise.values())


@torch.no_grad()
def measure_bits_per_sender(agent: Talker, task: Task) -> int:
    """Return the size of all that one agent sends in a step, before any link is closed. It is 0 if muted."""
    if agent.settings.channel.mute:
        return 0
    interceptor = Interceptor()
    agent.forward_with_interceptor(task, *_make_inputs(agent, task, PROBE_BATCH_SIZES[0]), interceptor)
    return interceptor.count_bits_per_sender()


def validate_declared_inputs(agent: Agent, task: Task) -> None:
    """Raise UserError if the agent's actions depend on the state or the reward, and READS does not list it."""
    steps, memory, noise = _make_inputs(agent, task, batch_size=8)

    def compute_scores(inputs: Steps) -> Tensor:
        with torch.random.fork_rng(devices=[inputs.obs.device] if inputs.obs.is_cuda else []):  # in case of dropout
            return _run_greedy_step(agent, task, inputs, memory, noise).scores

    expected = compute_scores(steps)
    # `channel.range` reads the positions from the state. NaN there closes links, and reaches no score.
    has_range = getattr(getattr(agent.settings, "channel", None), "range", None) is not None
    for input_name, field in (("state", "state"), ("reward", "last_reward")):
        if input_name in agent.READS:
            continue
        nan_steps = steps._replace(**{field: torch.full_like(getattr(steps, field), torch.nan)})
        scores = compute_scores(nan_steps)
        if has_range:
            unchanged = scores.isnan() == expected.isnan()
        else:
            unchanged = scores.isclose(expected, rtol=1e-3, atol=1e-6, equal_nan=True)
        if not unchanged.all():
            raise UserError(
                f"{type(agent).__name__} chooses actions from steps.{field}, but its READS is {agent.READS}. "
                f"Add '{input_name}' to READS, or use steps.{field} only for values and mixers."
            )


def _make_inputs(agent: Agent, task: Task, batch_size: int, obs_size: int | None = None) -> tuple[Steps, Tensor, Noise]:
    spec = task.spec
    device = task.agent_ids.device
    generator = Generator(device).manual_seed(0)
    shape = 1, batch_size, spec.n_agents
    actions = torch.zeros(shape, dtype=torch.long, device=device)
    steps = Steps(
        obs=torch.rand(*shape, obs_size or spec.obs_size, generator=generator, device=device),
        state=torch.rand(1, batch_size, spec.state_size, generator=generator, device=device),
        avail=torch.ones(*shape, spec.n_actions, dtype=torch.bool, device=device),
        alive=torch.ones(shape, dtype=torch.bool, device=device),
        first=torch.arange(batch_size, device=device)[None] % 2 == 0,
        last_actions=actions,
        last_reward=torch.zeros(1, batch_size, device=device),
        actions=actions,
    )
    memory = torch.zeros(batch_size, spec.n_agents, agent.memory_size, device=device)
    return steps, memory, draw_agent_noise(agent, task, (1, batch_size), generator)


@torch.no_grad()
def _run_greedy_step(agent: Agent, task: Task, steps: Steps, memory: Tensor, noise: Noise) -> Output:
    with_values = agent.LEARNER not in (None, "q")
    return agent.act(task, steps, memory, noise, lambda scores: scores.argmax(-1), with_values)[0]


def _compute_bytes_per_item(peaks: list[int]) -> int:
    """Return the bytes per batch item from the `peaks` at the two PROBE_BATCH_SIZES."""
    return max(1, (peaks[1] - peaks[0]) // (PROBE_BATCH_SIZES[1] - PROBE_BATCH_SIZES[0]))
