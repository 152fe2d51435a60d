"""RIT: the decomposition of Q-values, the task vector and the mixer."""

import pytest
import torch
from method_checks import (
    assert_decoding_matches_teacher_forcing,
    assert_weights_support_another_task,
    find_scores_affected_by,
)
from support import AgentHarness, compute_gradients, scramble_where
from torch.testing import assert_close

from commarl.modules.agents.base import gather_actions

TASK_DIM = 20


@pytest.fixture(scope="module")
def harness():
    torch.manual_seed(0)
    return AgentHarness("rit", "env_args.map_name=2s3z", "heads=2", length=25)


@pytest.fixture(scope="module")
def two_tasks():
    """Return an agent, and its outputs and valid-step masks on a sample of each task."""
    torch.manual_seed(0)
    harness = AgentHarness("rit", "env_args.tasks=[3m,2s3z]", env="sc2_multitask", length=12)
    other_harness = AgentHarness("rit", "env_args.map_name=2s3z", length=7)
    outputs = [
        harness.agent(task_harness.task, task_harness.steps, task_harness.memory, task_harness.noise)
        for task_harness in (harness, other_harness)
    ]
    return (
        harness.agent,
        outputs,
        [torch.rand(*task_harness.steps.first.shape, 1) < 0.7 for task_harness in (harness, other_harness)],
    )


def test_values_depend_on_the_earlier_actions_alone(harness):
    for agent in range(5):
        assert torch.equal(find_scores_affected_by(harness, agent), (torch.arange(5) > agent) & harness.steps.alive)


def test_the_first_agent_has_no_incremental_utility(harness):
    scores = harness.forward().scores
    assert not compute_gradients(scores[:, :, 0].sum(), harness.agent.incremental).any()
    assert compute_gradients(scores[:, :, 1].sum(), harness.agent.incremental).any()


def test_sequential_decoding_matches_teacher_forcing(harness):
    assert_decoding_matches_teacher_forcing(harness)


def test_a_teammate_affects_features_only_while_visible():
    harness = AgentHarness("rit", "env_args.sight_ratio=0.3", length=15)
    rows = harness.task.observed_rows(harness.steps.obs[:, :, 2].flatten(0, 1))
    visible_mask = (rows[:, 1] != 0).any(-1).view_as(harness.steps.first)  # agent 0, by agent 2
    assert 0.1 < visible_mask.float().mean() < 0.9

    def compute_features(mask):
        last_actions = harness.steps.last_actions.clone()
        last_actions[..., 0] = torch.where(mask, (last_actions[..., 0] + 1) % 9, last_actions[..., 0])
        return harness.forward(last_actions=last_actions).latent.features[:, :, 2]

    unchanged = harness.forward().latent.features[:, :, 2]
    assert torch.equal(compute_features(~visible_mask), unchanged)
    assert (compute_features(visible_mask) != unchanged).flatten(0, 1).any(0).all()


def test_the_task_vector_reads_the_last_reward_and_the_hidden_state_does_not(harness):
    changed = (
        harness.forward(last_reward=harness.steps.last_reward + 1).latent.features != harness.forward().latent.features
    )
    assert changed[1, ..., -TASK_DIM:].all()
    assert not changed[0].any(), "an episode starts with no last reward"
    assert not changed[..., :-TASK_DIM].any()


def test_the_mixer_is_monotonic_reads_the_state_and_sends_no_gradient_to_the_task_vector(harness):
    mixer, output = harness.learner.online.mixer, harness.forward()
    values = gather_actions(output.scores, harness.actions).detach().requires_grad_()
    q_total = mixer(values, harness.task, harness.steps, output)
    assert not compute_gradients(q_total.sum(), harness.agent).any()
    assert (torch.autograd.grad(q_total.sum(), values)[0] > 0).all()
    assert (mixer(values, harness.task, harness.steps._replace(state=harness.steps.state / 2), output) != q_total).all()
    assert (
        mixer(values, harness.task, harness.steps, output._replace(embedding=output.embedding + 1)) != q_total
    ).all()


def test_the_baseline_loss_is_the_incremental_utility_of_the_start_token(harness):
    agent, output = harness.agent, harness.forward()
    features, start = output.latent.features.flatten(0, 1), agent.choices[0].relu()
    start_value = agent.earlier(features[..., :-TASK_DIM], start.expand(len(features), 1, -1))
    expected = (
        agent.incremental(torch.cat([features, start_value], -1))[..., :11].square().mean(-1).view_as(harness.actions)
    )
    weight, loss = agent.auxiliary_losses(output, harness.steps, harness.actions)["baseline_loss"]
    assert weight == 0.5
    assert_close(loss, expected * harness.steps.alive)


def test_one_set_of_weights_supports_any_task_without_its_name(harness):
    other_harness = AgentHarness("rit", "env_args.map_name=MMM", "heads=2", length=2)
    assert_weights_support_another_task(harness, other_harness)
    scores = other_harness.forward().scores
    other_harness.task.name = harness.task.name
    assert torch.equal(other_harness.forward().scores, scores)


def test_classifier_labels_mark_same_task_pairs_and_exclude_padding(two_tasks, monkeypatch):
    agent, outputs, valid_masks = two_tasks
    labeled_outputs = []
    for task, (output, step_mask) in enumerate(zip(outputs, valid_masks, strict=True)):
        latent = output.latent
        features = scramble_where(torch.full_like(latent.features, task), ~(latent.alive & step_mask))
        labeled_outputs.append(output._replace(latent=latent._replace(features=features)))
    same_task_fractions = []

    def classify_perfectly(pairs):
        same = pairs[:, 0] == pairs[:, -1]
        same_task_fractions.append(same[(pairs[:, [0, -1]].frac() == 0).all(1)].float().mean())
        return 50.0 * torch.stack([~same, same], 1)

    monkeypatch.setattr(agent.classifier, "forward", classify_perfectly)
    assert agent.compute_joint_losses(labeled_outputs, valid_masks)["classifier_loss"][1] < 1e-6
    assert 0.4 < same_task_fractions[0] < 0.6


def test_the_classifier_loss_trains_the_task_trunk_alone(two_tasks):
    agent, outputs, valid_masks = two_tasks
    _, loss = agent.compute_joint_losses(outputs, valid_masks)["classifier_loss"]
    assert compute_gradients(loss, agent.task_trunk).any()
    assert not compute_gradients(loss, agent.trunk).any()
    assert agent.compute_joint_losses(outputs[:1], valid_masks[:1]) == {}
