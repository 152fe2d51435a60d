"""Messages are the only path between agents. test_common_pins.py has the case of a muted channel."""

import pytest
import torch
from support import COMMUNICATING_METHODS, AgentHarness
from torch.testing import assert_close

from commarl.modules.comm.channel import Channel
from commarl.modules.comm.impairments import ChannelSettings
from commarl.modules.comm.interceptor import Interceptor


@pytest.mark.parametrize("method", COMMUNICATING_METHODS)
@torch.no_grad()
def test_with_fixed_messages_no_other_input_of_a_teammate_changes_an_agent(method):
    harness = AgentHarness(method, length=12)
    steps = harness.steps

    def run_agents(steps, memory, interceptor):
        return harness.agent.forward_with_interceptor(harness.task, steps, memory, harness.noise, interceptor)

    interceptor = Interceptor()
    expected = run_agents(steps, harness.memory, interceptor)
    messages = interceptor.concatenate_arriving()
    # Other environments' observations at the last step are valid inputs, unlike random numbers.
    other_obs = steps.obs[-1:].roll(1, dims=1)
    for receiver in range(harness.task.n_agents):
        is_teammate = torch.arange(harness.task.n_agents) != receiver
        changed_steps = steps._replace(
            obs=torch.where(is_teammate[:, None], other_obs, steps.obs),
            last_actions=torch.where(is_teammate, (steps.last_actions + 1) % 6, steps.last_actions),
            state=torch.rand_like(steps.state),
        )
        changed_memory = torch.where(is_teammate[:, None], torch.randn_like(harness.memory), harness.memory)

        fixed = run_agents(changed_steps, changed_memory, Interceptor(messages))
        assert_close(fixed.scores[:, :, receiver], expected.scores[:, :, receiver], atol=1e-5, rtol=1e-5)
        assert_close(fixed.memory[:, receiver], expected.memory[:, receiver], atol=1e-5, rtol=1e-5)

        # The messages from the changed inputs have the whole effect of those inputs, and it is not zero.
        interceptor = Interceptor()
        changed_scores = run_agents(changed_steps, changed_memory, interceptor).scores[:, :, receiver]
        replayed = run_agents(steps, harness.memory, Interceptor(interceptor.concatenate_arriving()))
        assert_close(replayed.scores[:, :, receiver], changed_scores, atol=1e-5, rtol=1e-5)
        assert not torch.allclose(changed_scores, expected.scores[:, :, receiver], atol=1e-4, rtol=1e-4)


def test_bits_per_sender_count_a_broadcast_once_and_addressed_messages_once_per_teammate():
    interceptor = Interceptor()
    channel = Channel(ChannelSettings(), torch.ones(3, dtype=torch.bool), interceptor=interceptor)
    channel.announce(torch.full((3, 2), 7.0))
    channel.send(torch.full((1, 3, 1), 8.0), weights=torch.zeros(3, 3), bits=5)
    channel.send(torch.arange(1.0, 10).view(3, 3, 1))  # [receiver,sender,1]

    assert interceptor.count_bits_per_sender() == 2 * 32 + 5 + 2 * 32
    assert interceptor.concatenate_sent().tolist() == [[7, 7, 8, 0, 4, 7], [7, 7, 8, 2, 0, 8], [7, 7, 8, 3, 6, 0]]
