"""HMASD: when skills change, and each level's inputs and rewards."""

from itertools import pairwise

import pytest
import torch
from support import AgentHarness, compute_gradients
from torch.testing import assert_close

from commarl.data.rollout import Rollout
from commarl.learners.hmasd_learner import compute_segment_returns
from commarl.modules.layers.packing import Packing


@pytest.fixture(scope="module")
def harness():
    torch.manual_seed(0)
    return AgentHarness("hmasd", "skill_interval=4", "team_skills=2", "individual_skills=3", length=50)


def collect_annotated_rollout(*overrides):
    """Return a harness, its first rollout as annotated by the learner, and the extrinsic team reward."""
    torch.manual_seed(0)
    harness = AgentHarness(
        "hmasd", "rollout_length=40", "skill_interval=7", "use_value_norm=False", *overrides, length=0
    )
    harness.multitask_runner.collect_rollout()
    rollout = Rollout(*map(list, zip(*harness.learner.recorded_steps[0], strict=True)))
    reward = rollout.reward
    with torch.no_grad():
        harness.learner.annotate_rollout(harness.task, harness.runner.env, rollout)
    return harness, rollout, reward


def test_skills_change_only_every_k_steps_from_the_start_of_an_episode(harness):
    assert harness.steps.first[1:].any()
    time = torch.arange(50)[:, None]
    assignment_mask = (time - (time * harness.steps.first).cummax(0).values) % 4 == 0
    changed = (harness.noise["skills"][1:] != harness.noise["skills"][:-1]).any(-1)
    assert torch.equal(harness.noise["age"] == 0, assignment_mask)
    assert not changed[~assignment_mask[1:]].any()
    assert changed[assignment_mask[1:]].float().mean() > 0.8
    assert harness.noise["skills"][..., 0].unique().tolist() == [0, 1]
    assert harness.noise["skills"][..., 1:].unique().tolist() == [2, 3, 4]


def test_a_skill_depends_on_the_team_skill_and_the_earlier_skills_alone(harness):
    def compute_logits(skills):
        return harness.agent.coordinator(harness.steps, Packing(torch.ones_like(harness.steps.first)), skills)[0]

    for token in range(4):
        skills = harness.noise["skills"].clone()
        skills[..., token] = (skills[..., token] + 1) % 5
        affected_mask = (compute_logits(skills) != compute_logits(harness.noise["skills"])).any(-1)
        assert torch.equal(affected_mask, (torch.arange(4) > token).expand_as(affected_mask))


def test_sequential_skill_sampling_matches_teacher_forcing(harness):
    coordinator, assignment_mask = harness.agent.coordinator, harness.noise["age"] == 0
    logits, _ = coordinator(harness.steps, Packing(assignment_mask), harness.noise["skills"])
    sampled = (logits + harness.noise["jitter"]).masked_fill(~coordinator.skill_mask, -torch.inf).argmax(-1)
    assert torch.equal(sampled[assignment_mask], harness.noise["skills"][assignment_mask])


def test_between_assignments_an_agent_reads_only_its_own_observation_and_skill(harness):
    def compute_outputs(t):
        """Return the outputs of step `t`, unchanged and with a random state and random teammates' observations."""
        policy_step = harness.policy_steps[t]
        steps = policy_step.steps
        obs = torch.cat([steps.obs[:, :, :1], torch.randn_like(steps.obs[:, :, 1:])], 2)
        random_steps = steps._replace(obs=obs, state=torch.randn_like(steps.state))
        noise = {"jitter": policy_step.noise["jitter"]}
        return (harness.agent(harness.task, inputs, policy_step.memory, noise) for inputs in (steps, random_steps))

    assert torch.equal(*(output.scores[:, :, 0] for output in compute_outputs(1)))
    assert not torch.equal(*(output.recorded_choices["skills"] for output in compute_outputs(4)))


def test_the_actor_reads_the_individual_skill_and_the_critic_the_team_skill(harness):
    output = harness.forward()
    for token, other_skill in enumerate(
        [1 - harness.noise["skills"][..., 0], 2 + (harness.noise["skills"][..., 1] + 2) % 3]
    ):
        skills = harness.noise["skills"].clone()
        skills[..., token] = other_skill
        changed = harness.forward(harness.noise | {"skills": skills})
        assert (changed.scores != output.scores).any((0, 1, 3)).tolist() == [token == 1, False, False]
        assert torch.equal(changed.values, output.values) == (token == 1)


def test_the_low_level_reward_follows_the_formula_on_the_next_observation():
    harness, rollout, reward = collect_annotated_rollout(
        "extrinsic_coef=2", "team_skill_coef=0.3", "individual_skill_coef=0.7"
    )
    discriminators, steps, skills = harness.agent.discriminators, rollout.steps, rollout.noise["skills"]
    continuing_mask = steps.alive[:-1] & ~steps.first[1:, :, None]
    for t, env, agent in continuing_mask.nonzero()[::37].tolist():
        team_skill, individual_skill = skills[t, env, 0], skills[t, env, 1 + agent] - 3
        team_term = discriminators.team(steps.state[t + 1, env]).log_softmax(0)[team_skill]
        inputs = torch.cat([steps.obs[t + 1, env, agent], torch.eye(3)[team_skill]])
        individual_term = discriminators.individual(inputs).log_softmax(0)[individual_skill]
        assert_close(rollout.reward[t, env, agent], 2 * reward[t, env, 0] + 0.3 * team_term + 0.7 * individual_term)


def test_each_loss_trains_its_own_network_alone_and_the_skills_first_ratio_is_one():
    harness = AgentHarness("hmasd", length=0)
    harness.collect_batches()
    (chunks,) = harness.collect_batches()
    assert not chunks.advantages.requires_grad
    stats = harness.learner.compute_task_losses(harness.task, chunks, {})
    assert stats["skill_approx_kl"] < 1e-8
    assert all(compute_gradients(stats["loss"], module).any() for module in harness.agent.children())
    discriminator_losses = stats["discriminator_loss"] + stats["team_discriminator_loss"]
    assert_close(
        compute_gradients(stats["loss"], harness.agent.discriminators),
        compute_gradients(discriminator_losses, harness.agent.discriminators),
    )


def test_the_coordinator_receives_the_extrinsic_reward_even_in_a_short_last_segment():
    _, rollout, reward = collect_annotated_rollout("gamma=0", "extrinsic_coef=9")
    starts = rollout.noise["age"] == 0
    lengths = set()
    for env in range(8):
        times = [*starts[:, env].nonzero()[:, 0].tolist(), 40]
        for start, end in pairwise(times):
            lengths.add(end - start)
            assert_close(
                rollout.annotations.skill_estimates.returns[start, env], reward[start:end, env].sum().expand(4)
            )
    assert max(lengths) == 7 > min(lengths)


def test_segment_returns_match_a_hand_calculation():
    reward, next_value = torch.ones(6, 2), torch.tensor([10.0, 20, 30, 40, 50, 60])[:, None]
    ends = torch.tensor([False, True, False, True, False, True])[:, None].expand(6, 2)
    terminated = torch.zeros(6, 2, dtype=torch.bool)
    terminated[3, 0] = True

    targets = compute_segment_returns(
        reward, next_value, ends, terminated, terminated.flip(1), gamma=0.5, td_lambda=0.5
    )

    # Step 4 is 2 + 60/2. Step 2 is 2, or 2 + 40/2 at a time limit. Step 0 is 2 + (20/2 + step 2/2)/2.
    assert targets[::2].tolist() == [[7.5, 12.5], [2.0, 22.0], [32.0, 32.0]]


def test_a_rollout_in_which_no_skill_was_assigned_still_trains():
    harness = AgentHarness("hmasd", "skill_interval=50", env="alicebob", length=0)
    for _ in range(2):
        harness.trainer.train_iteration()
    assert harness.trainer.stats[0]["skill_entropy"] == 0
    assert harness.learner.skill_norm.mean.isfinite()
