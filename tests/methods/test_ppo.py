import numpy as np
import pytest
import torch
from support import AgentHarness, compute_gradients
from torch.testing import assert_close

from commarl.data.rollout import fill_dead_agent_values
from commarl.learners.normalization import RunningMeanStd
from commarl.learners.ppo_learner import compute_ppo_losses
from commarl.storage.checkpoints import find_checkpoint


@pytest.mark.parametrize(("method", "centralized"), [("mappo", True), ("ippo", False)])
def test_only_the_mappo_critic_reads_the_state(method, centralized):
    harness = AgentHarness(method)
    output = harness.forward(state=torch.randn_like(harness.steps.state))
    assert torch.equal(output.values, harness.forward().values) != centralized


@pytest.mark.parametrize("normalized", [False, True])
def test_advantages_match_a_reference_gae_loop_across_truncations(normalized):
    """AliceBob's episodes are truncated at step 50, so they bootstrap from their final observation."""
    overrides = "rollout_length=60", "use_rnn=False", "gamma=0.9", "gae_lambda=0.8", f"use_value_norm={normalized}"
    harness = AgentHarness("mappo", *overrides, env="alicebob", length=0)
    learner, env = harness.learner, harness.runner.env
    shift, scale = (3.0, 2.0) if normalized else (0.0, 1.0)
    if normalized:
        learner.value_norm.update(torch.tensor([1.0, 5.0]))
    harness.multitask_runner.collect_rollout()
    expected = []
    advantage = 0
    for policy_step, transition in reversed(learner.recorded_steps[0]):
        view = env.expand(transition.next_frame)
        obs, state = torch.from_numpy(view.obs)[None], torch.from_numpy(view.state)[None]
        no_episode_start = torch.zeros_like(policy_step.steps.first)
        next_steps = policy_step.steps._replace(
            obs=obs, state=state, first=no_episode_start, last_actions=policy_step.actions
        )
        next_value = (
            harness.agent(harness.task, next_steps, policy_step.memory, {}, True).values[0].detach() * scale + shift
        )
        reward, terminated, truncated = (
            torch.tensor(array)[:, None] for array in (transition.reward, transition.terminated, transition.truncated)
        )
        delta = reward + 0.9 * next_value * ~terminated - (policy_step.values[0] * scale + shift)
        advantage = delta + 0.9 * 0.8 * advantage * ~(terminated | truncated)
        expected.insert(0, advantage)
    assert learner.recorded_steps[0][49][1].truncated.any()
    expected = torch.cat(expected)[None]

    (chunks,) = learner.prepare_batches()

    assert_close(chunks.advantages, (expected - expected.mean()) / expected.std(correction=0), atol=1e-3, rtol=1e-3)
    assert_close(
        learner.value_norm.denormalize(chunks.targets), expected + chunks.values * scale + shift, atol=1e-4, rtol=0
    )
    assert (learner.value_norm.count > 0) == normalized


def test_recurrent_critic_bootstraps_with_the_hidden_state_of_the_episode():
    harness = AgentHarness("mappo", length=0)
    harness.multitask_runner.collect_rollout()
    _, transition = harness.learner.recorded_steps[0][-1]
    (chunks,) = harness.learner.prepare_batches()
    next_policy_step, _ = harness.runner.step(harness.learner.get_action_selection(0))
    not_terminated = torch.from_numpy(~transition.terminated)
    expected = (
        torch.from_numpy(transition.reward)[:, None]
        + 0.99 * fill_dead_agent_values(next_policy_step.values, next_policy_step.steps.alive)[0]
    )
    targets = harness.learner.value_norm.denormalize(chunks.targets[-1, -8:])
    assert_close(targets[not_terminated], expected[not_terminated], atol=1e-4, rtol=0)


def test_dead_agents_get_the_mean_value_of_living_agents():
    values = fill_dead_agent_values(torch.tensor([[1.0, 99.0, 3.0]]), torch.tensor([[True, False, True]]))
    assert values.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("advantage", "log_ratio", "has_gradient"), [(1, 0.5, False), (-1, -0.5, False), (-1, 0.5, True), (1, 0.1, True)]
)
def test_ratio_clipped_in_the_direction_of_the_advantage_gives_no_gradient(advantage, log_ratio, has_gradient):
    harness = AgentHarness("mappo", "entropy_coef=0", length=0)
    (chunks,) = harness.collect_batches()
    chunks = chunks._replace(log_probs=chunks.log_probs - log_ratio, advantages=chunks.advantages * 0 + advantage)
    loss = compute_ppo_losses(harness.agent, harness.task, chunks, harness.learner.settings)["loss"]
    assert compute_gradients(loss, harness.agent.actor).any() == has_gradient


def test_value_loss_is_the_maximum_of_the_unclipped_and_clipped_error():
    harness = AgentHarness("mappo", length=0)
    (chunks,) = harness.collect_batches()
    # The critic has moved 1 from its old value, onto the target; clipped to 0.2, it would still be 0.8 short.
    chunks = chunks._replace(values=chunks.values - 1, targets=chunks.values)
    loss = compute_ppo_losses(harness.agent, harness.task, chunks, harness.learner.settings)["critic_loss"]
    assert loss.item() == pytest.approx(0.5 * 0.8**2, abs=1e-4)


def test_normalization_tracks_all_samples_and_round_trips():
    normalizer = RunningMeanStd()
    samples = 7 + 3 * torch.randn(1000)
    for batch in samples.split([1, 299, 700]):
        normalizer.update(batch)
    assert_close(normalizer.normalize(samples), (samples - samples.mean()) / samples.std(correction=0))
    assert_close(normalizer.denormalize(normalizer.normalize(samples)), samples)


def test_value_normalizer_is_saved_in_checkpoints():
    harness = AgentHarness("mappo", "t_max=200", length=0)
    loaded = RunningMeanStd()
    find_checkpoint(harness.trainer.run().path, 0).load("value_norm.th", loaded)
    assert loaded.count > 0
    assert np.isclose(loaded.mean, harness.learner.value_norm.mean)


@pytest.mark.parametrize(("decay", "progress", "weight"), [(True, 0, 0.4), (True, 0.5, 0.3), (False, 0.5, 0.4)])
def test_entropy_decay_anneals_the_entropy_coefficient_quadratically(decay, progress, weight):
    harness = AgentHarness("mappo", "entropy_coef=0.4", f"entropy_decay={decay}", length=0)
    stats = harness.multitask_runner.train_iteration(progress)
    assert_close(stats["loss"], stats["pg_loss"] + stats["critic_loss"] - weight * stats["entropy"])
