"""DT2GS: the subtask, and the losses that train it."""

import pytest
import torch
from method_checks import (
    assert_scores_are_equivariant_to_enemy_order,
    assert_weights_support_another_task,
    forward_with_rows,
)
from support import AgentHarness, compute_gradients
from torch.testing import assert_close

from commarl.configuration.config import load_config
from commarl.modules.agents.base import gather_actions, masked_log_softmax
from commarl.modules.agents.dt2gs_agent import multiply_gaussians


@pytest.fixture(scope="module")
def harness():
    torch.manual_seed(0)
    return AgentHarness("dt2gs", length=20)


def capture_subtasks(harness, run):
    """Return the actor's subtasks [P,K] during the call `run()`."""
    captured = []
    with harness.agent.actor.embed_subtask.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
        run()
    return captured[0]


def test_the_subtask_is_exactly_one_hot_and_ignores_the_order_of_entities(harness):
    subtasks = capture_subtasks(harness, harness.forward)
    assert torch.equal(subtasks, torch.eye(4)[subtasks.argmax(1)])
    assert subtasks.any(0).all()
    assert torch.equal(
        capture_subtasks(harness, lambda: forward_with_rows(harness, lambda rows: rows.flip(1))), subtasks
    )
    assert_close(forward_with_rows(harness, lambda rows: rows.flip(1)).embedding, harness.forward().embedding)


def test_the_product_of_gaussians_matches_a_hand_calculation():
    mean, log_variance = multiply_gaussians(torch.tensor([[[1.0], [6.0]]]), torch.tensor([[[1.0], [4.0]]]).log())
    # The precisions are 1 and 1/4, so the variance is 4/5 and the mean 4/5 * (1 + 6/4).
    assert_close((mean.item(), log_variance.exp().item()), (2.0, 0.8), atol=1e-6, rtol=0)


def test_the_product_stays_finite_for_a_near_zero_variance():
    mean, log_variance = multiply_gaussians(torch.tensor([[[1.0], [6.0]]]), torch.tensor([[[-200.0], [0.0]]]))
    assert (mean.item(), log_variance.item()) == (1.0, -200.0)


def test_the_subtask_depends_on_earlier_observations_and_subtasks(harness):
    assert harness.compute_obs_gradient(lambda output: output.scores[5])[:5].any()
    memory = harness.forward(harness.noise | {"previous": harness.noise["previous"].roll(1, -1)}).memory
    assert not torch.allclose(memory, harness.forward().memory)


def test_the_recorded_previous_subtask_is_the_selected_one(harness):
    continuing_mask = harness.steps.alive[:-1] & ~harness.steps.first[1:, :, None]
    subtasks = torch.zeros(*harness.steps.alive.shape, 4)
    subtasks[harness.steps.alive] = capture_subtasks(harness, harness.forward)
    assert torch.equal(harness.noise["previous"][1:, :, :, 0][continuing_mask], subtasks[:-1][continuing_mask])


def test_the_subtask_changes_the_logits(harness):
    first, second = (
        harness.forward(harness.noise | {"gumbel": 99 * row.expand(20, 8, 3, 2, 4)}) for row in torch.eye(4)[:2]
    )
    assert torch.equal((first.scores != second.scores).any(-1), harness.steps.alive)


def test_attack_logits_are_equivariant_and_weights_support_other_tasks(harness):
    assert_scores_are_equivariant_to_enemy_order(harness)
    assert_weights_support_another_task(harness, AgentHarness("dt2gs", "env_args.map_name=MMM", length=2))


def test_the_policy_gradient_reaches_the_subtask_encoder(harness):
    loss = gather_actions(masked_log_softmax(harness.forward().scores, harness.steps.avail), harness.actions).sum()
    actor = harness.agent.actor
    assert all(compute_gradients(loss, module).any() for module in (actor.encoder, actor.cell, actor.to_subtask))
    assert not compute_gradients(loss, harness.agent.critic).any()


@pytest.mark.parametrize("critic_input", ["team_state", "agent_state", "observation"])
def test_the_critic_replays_its_noise_and_each_network_reconstructs_its_own_rows(critic_input):
    harness = AgentHarness("dt2gs", f"critic_input={critic_input}", "transformer.blocks=2", length=30)
    output = harness.forward()
    assert_close(
        output.values, torch.cat([policy_step.values for policy_step in harness.policy_steps]), atol=1e-4, rtol=1e-4
    )
    zero_state_output = harness.forward(state=torch.zeros_like(harness.steps.state))
    assert torch.equal(zero_state_output.values, output.values) == (critic_input == "observation")

    losses = harness.agent.auxiliary_losses(output, harness.steps, harness.actions)
    networks = harness.agent.actor, harness.agent.critic
    for (_, loss), (network, other_network) in zip(losses.values(), (networks, networks[::-1]), strict=True):
        assert compute_gradients(loss.sum(), network.encoder).any()
        assert compute_gradients(loss.sum(), network.decoder).any()
        assert not compute_gradients(loss.sum(), other_network).any()


def test_evaluation_uses_the_mean_and_the_most_likely_subtask(harness):
    noise = harness.agent.draw_noise(harness.task, (1, 8), torch.Generator(), testing=True)
    assert not any(values.any() for values in noise.values())


@pytest.mark.parametrize("env", ["sc2_multitask", "alicebob_multitask", "gfootball_multitask"])
def test_sizes_and_ppo_settings_equal_those_of_mcs(env):
    dt2gs, mcs = (load_config(name, env, []) for name in ("dt2gs", "mcs"))
    assert (dt2gs.learner, dt2gs.env) == (mcs.learner, mcs.env)
    for key in ("batch_size_run", "t_max", "test_greedy", "test_nepisode"):
        assert getattr(dt2gs.run, key) == getattr(mcs.run, key)
    for key in ("transformer", "hidden_dim", "critic_input"):
        assert dt2gs.agent.model_dump()[key] == mcs.agent.model_dump()[key]
