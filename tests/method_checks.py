"""Checks shared by the methods that take entity rows or select actions autoregressively."""

import torch
from torch.testing import assert_close

OWN_ACTIONS = 6  # on 3m, whose rows are the agent, two allies and three enemies


def forward_with_rows(harness, transform):
    """Return the agent's output when `transform` is applied to every agent's rows [P,E,F]."""
    extract_rows = harness.task.observed_rows
    harness.task.observed_rows = lambda vectors: transform(extract_rows(vectors))
    try:
        return harness.forward()
    finally:
        harness.task.observed_rows = extract_rows


def assert_scores_are_equivariant_to_enemy_order(harness):
    scores = harness.forward().scores
    permuted_scores = forward_with_rows(harness, lambda rows: rows[:, [0, 1, 2, 5, 3, 4]]).scores
    assert not torch.allclose(permuted_scores, scores, atol=1e-3)
    assert_close(permuted_scores, scores[..., [*range(OWN_ACTIONS), 8, 6, 7]], atol=1e-4, rtol=1e-4)


def assert_weights_support_another_task(harness, other_harness):
    scores = harness.agent(other_harness.task, other_harness.steps, other_harness.memory, other_harness.noise).scores
    assert scores.shape == other_harness.steps.avail.shape != harness.steps.avail.shape
    other_harness.agent.load_state_dict(harness.agent.state_dict())
    assert_close(other_harness.forward().scores, scores)


def find_scores_affected_by(harness, agent):
    """Return the mask [T,B,N] of the scores that change when the agent with index `agent` takes other actions."""
    actions = harness.actions.clone()
    actions[..., agent] = (actions[..., agent] + 1) % harness.task.n_actions
    return (harness.forward(actions=actions).scores != harness.forward().scores).any(-1)


def assert_decoding_matches_teacher_forcing(harness):
    """Sequential greedy decoding gives the teacher-forced scores, and each agent's action is the argmax of its own."""
    policy_step = harness.policy_steps[-1]
    steps = policy_step.steps._replace(actions=torch.zeros_like(policy_step.actions))

    def select_greedy(scores):
        return scores.masked_fill(~steps.avail, -torch.inf).argmax(-1)

    output, actions = harness.agent.act(
        harness.task, steps, policy_step.memory, policy_step.noise, select_greedy, False
    )
    teacher_forced = harness.agent(harness.task, steps._replace(actions=actions), policy_step.memory, policy_step.noise)
    assert len(actions.unique()) > 1
    assert_close(output.scores, teacher_forced.scores, atol=1e-5, rtol=1e-4)
    assert torch.equal(actions, select_greedy(teacher_forced.scores))
