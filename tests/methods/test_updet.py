"""UPDeT: permutation-equivariant Q-values, and the hidden state token."""

import pytest
import torch
from method_checks import (
    assert_scores_are_equivariant_to_enemy_order,
    assert_weights_support_another_task,
    forward_with_rows,
)
from support import AgentHarness, compute_gradients
from torch.testing import assert_close


@pytest.fixture(scope="module", params=["updet", "updet_paper"])
def config_name(request):
    return request.param


@pytest.fixture(scope="module")
def harness(config_name):
    torch.manual_seed(0)
    return AgentHarness(config_name, length=40)


def test_the_same_weights_run_for_any_number_of_entities(config_name, harness):
    assert_weights_support_another_task(harness, AgentHarness(config_name, "env_args.map_name=MMM", length=2))


def test_permuting_enemies_permutes_the_attack_values_alone(harness):
    assert_scores_are_equivariant_to_enemy_order(harness)


def test_permuting_allies_changes_nothing(harness):
    swapped = forward_with_rows(harness, lambda rows: rows[:, [0, 2, 1, 3, 4, 5]])
    assert_close(swapped.scores, harness.forward().scores, atol=1e-4, rtol=1e-4)


def test_the_hidden_state_token_depends_on_the_current_episode_only(harness):
    t, env = (harness.steps.first[1:-2].nonzero()[0] + torch.tensor([1, 0])).tolist()
    gradient = harness.compute_obs_gradient(lambda output: output.scores[t + 2, env])[:, env]
    assert gradient[t : t + 3].all()
    assert not gradient[:t].any()


def test_the_optimized_loop_equals_the_reference_transformer_in_values_and_gradients(harness):
    agent, steps = harness.agent, harness.steps
    memory = harness.memory.flatten(0, 1)[:, None]
    expected = []
    for obs, first in zip(steps.obs, steps.first, strict=True):
        memory = memory * ~first.repeat_interleave(3)[:, None, None]
        tokens = torch.cat([agent.embed(harness.task.observed_rows(obs.flatten(0, 1))), memory], 1)
        tokens = agent.early(tokens)
        tokens = agent.out(agent.last(tokens, tokens))
        memory, outputs = tokens[:, -1:], agent.head(tokens)
        expected.append(torch.cat([outputs[:, 0], outputs[:, 3:6].mean(-1)], 1))
    expected = torch.stack(expected).view_as(steps.avail) * steps.alive[..., None]

    actual = harness.forward().scores

    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_close(
        *(compute_gradients(values.square().mean(), agent) for values in (actual, expected)), atol=1e-5, rtol=1e-3
    )
