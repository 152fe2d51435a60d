"""MAT: the dependencies between agents, in any decoding order."""

import pytest
import torch
from method_checks import assert_decoding_matches_teacher_forcing, find_scores_affected_by
from support import AgentHarness

VARIANTS = [(), ("agent_order=random", "transformer.blocks=2", "transformer.heads=2")]


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def harness(request):
    torch.manual_seed(0)
    return AgentHarness("mat", "env_args.map_name=2s3z", *request.param, length=12)


def test_logits_depend_on_the_earlier_actions_alone(harness):
    order = harness.noise.get("order", torch.arange(5).expand_as(harness.actions))
    position = order.argsort(-1)
    for agent in range(5):
        assert torch.equal(find_scores_affected_by(harness, agent), position > position[..., agent, None])


def test_even_the_first_agent_reads_every_observation(harness):
    gradient = harness.compute_obs_gradient(lambda output: output.scores[:, :, 0])
    assert torch.equal(gradient > 0, harness.steps.alive)


def test_sequential_decoding_matches_teacher_forcing(harness):
    assert_decoding_matches_teacher_forcing(harness)


def test_values_ignore_the_actions_and_the_state(harness):
    perturbed_output = harness.forward(
        actions=torch.zeros_like(harness.actions), state=torch.randn_like(harness.steps.state)
    )
    assert torch.equal(perturbed_output.values, harness.forward().values)
    assert harness.compute_obs_gradient(lambda output: output.values).any()


def test_a_random_order_is_shuffled_in_training_only():
    harness = AgentHarness("mat", "agent_order=random", length=10)
    assert len(harness.noise["order"].flatten(0, 1).unique(dim=0)) == 6
    assert harness.agent.draw_noise(harness.task, (1, 8), torch.Generator(), testing=True) == {}
