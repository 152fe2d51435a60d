"""MCS: its equations, invariances and losses."""

import numpy as np
import pytest
import torch
from support import AgentHarness, compute_gradients, scramble_where
from torch.testing import assert_close

from commarl.data.batch import Steps
from commarl.learners.ppo_learner import compute_ppo_losses
from commarl.modules.agents.base import gather_actions, masked_log_softmax
from commarl.modules.comm.aggregation import Aggregation
from commarl.modules.comm.channel import Channel
from commarl.modules.comm.gate import Gate, GateSettings
from commarl.modules.comm.grounding import SenderTokens
from commarl.modules.comm.impairments import ChannelSettings
from commarl.modules.layers.attention import TransformerSettings
from commarl.modules.layers.packing import Packing

TRANSFORMER_SETTINGS = TransformerSettings(width=8, heads=2, feed_forward=8)


def test_one_set_of_weights_runs_tasks_of_different_sizes():
    harness = AgentHarness("mcs", "env_args.tasks=3m,5m_vs_6m,MMM2,zerg_5_vs_5", length=0)
    assert len(harness.trainer.agent_groups.groups) == 1
    shapes = [
        harness.agent(task, chunks.steps, chunks.memory[0], chunks.noise).scores.shape[2:]
        for task, chunks in zip(harness.learner.tasks, harness.collect_batches(), strict=True)
    ]
    assert shapes == [(3, 9), (5, 12), (10, 18), (5, 11)]


def test_messages_are_invariant_and_attack_logits_equivariant_to_entity_order():
    harness = AgentHarness("mcs")
    obs = harness.steps.obs.clone()
    order = [2, 0, 1]
    obs[..., 4:19] = obs[..., 4:19].unflatten(-1, (3, 5))[..., order, :].flatten(-2)  # the three enemy rows
    output, permuted_output = harness.forward(), harness.forward(obs=obs)

    assert not torch.allclose(output.scores, permuted_output.scores, atol=1e-4)
    assert_close(permuted_output.latent.messages, output.latent.messages)
    assert_close(permuted_output.scores[..., :6], output.scores[..., :6], atol=1e-4, rtol=1e-4)
    assert_close(permuted_output.scores[..., 6:], output.scores[..., 6:][..., order], atol=1e-4, rtol=1e-4)


def test_absent_entity_row_contents_change_nothing():
    harness = AgentHarness("mcs")
    obs = harness.steps.obs.clone()
    enemies = obs[..., 4:19].unflatten(-1, (3, 5))
    absent = enemies[..., 4] == 0
    enemies[..., :4] = scramble_where(enemies[..., :4], absent)
    assert not torch.equal(obs, harness.steps.obs)
    assert torch.equal(harness.forward(obs=obs).scores, harness.forward().scores)


def test_a_healer_targets_teammates_and_other_units_target_enemies():
    harness = AgentHarness("mcs", "env_args.map_name=MMM", length=1)
    rows = harness.task.observed_rows(harness.steps.obs[0, 0])
    targets = harness.task.get_target_rows(rows, torch.arange(10))
    assert targets[0].tolist() == list(range(10, 20))
    assert targets[9, :9].tolist() == list(range(1, 10))  # the medivac has the last slot


@pytest.mark.parametrize("over", ["pairs", "senders"])
@pytest.mark.parametrize(("threshold", "temperature"), [(0.1, 0.01), (0.5, 0.01), (0.9, 0.01), (0.2, 1.0)])
def test_the_mask_is_zero_or_above_the_threshold_and_excludes_self_and_dead_agents(over, threshold, temperature):
    gate = Gate(4, GateSettings(over=over, threshold=threshold, temperature=temperature))
    messages, alive = torch.randn(500, 4, 4), torch.rand(500, 4) < 0.7
    channel = Channel(ChannelSettings(), alive)
    noise = -torch.empty(500, *gate.get_noise_shape(4)).exponential_().log()

    mask = gate(messages, channel.announce(messages), channel.reach, noise)

    assert (mask > threshold).any()
    assert ((mask == 0) | (mask > threshold)).all()
    assert not mask.diagonal(dim1=1, dim2=2).any()
    assert not mask[~alive].any()
    assert not mask.mT[~alive].any()
    assert over == "pairs" or (mask.sum(-1) <= 1 + 1e-6).all()


@pytest.mark.parametrize("over", ["pairs", "senders"])
def test_the_gate_is_equations_1_and_2(over):
    gate = Gate(4, GateSettings(over=over, threshold=0.4, temperature=2, heads=1, width=5))
    messages, noise = torch.randn(3, 4), torch.randn(gate.get_noise_shape(3))
    expected = torch.zeros(3, 3)
    for j in range(3):
        senders = [i for i in range(3) if i != j]
        hidden = torch.stack([gate.sender(messages[i]) + gate.receiver(messages[j]) for i in senders]).tanh()
        logits = (hidden @ gate.score[0].T + noise[j, senders, 0]) / 2
        expected[j, senders] = logits.softmax(1 if over == "pairs" else 0)[:, 0].detach()

    mask = gate(messages, messages[None], ~torch.eye(3, dtype=torch.bool), noise)

    assert_close(mask.detach(), expected * (expected > 0.4))


def test_a_threshold_of_one_removes_all_dependence_on_teammates():
    gradient = AgentHarness("mcs", "gate.threshold=1").compute_obs_gradient(lambda output: output.scores[:, :, 0])
    assert gradient[..., 0].any()
    assert not gradient[..., 1:].any()


def test_straight_through_keeps_the_mask_and_gives_closed_links_a_gradient():
    hard, soft = (
        AgentHarness("mcs", "gate.threshold=1", f"gate.straight_through={enabled}") for enabled in (False, True)
    )
    soft.agent.load_state_dict(hard.agent.state_dict())
    assert_close(soft.forward().scores, hard.forward().scores)
    assert compute_gradients(soft.forward().scores.sum(), soft.agent.gate).any()
    assert not compute_gradients(hard.forward().scores.sum(), hard.agent.gate).any()


def test_aggregation_is_equation_3_in_the_given_order_including_receivers_without_messages():
    aggregate = Aggregation("gru", 4, TRANSFORMER_SETTINGS)
    received = torch.randn(1, 1, 3, 3, 4)
    order = [2, 0, 1]
    received[0, 0, 1] = 0
    state = torch.zeros(3, 8)
    states = []
    for sender in order:
        state = aggregate.cell(aggregate.embed(received[0, 0, :, sender]), state)
        states.append(state)

    aggregated = aggregate(received, torch.tensor([[[True, False, True]]]), torch.tensor([[order]]))

    assert_close(aggregated[0, 0], torch.stack(states).mean(0))


@pytest.mark.parametrize("redrawn", ["gate", "order"])
def test_the_first_ratio_is_not_one_when_noise_is_redrawn(redrawn):
    harness = AgentHarness("mcs", "gate.over=pairs")
    new_noise = harness.draw_noise(harness.steps)
    outputs = harness.forward(), harness.forward(harness.noise | {redrawn: new_noise[redrawn]})
    replayed_log_probs, redrawn_log_probs = (
        gather_actions(masked_log_softmax(output.scores, harness.steps.avail), harness.actions) for output in outputs
    )
    assert_close(replayed_log_probs, torch.cat([policy_step.log_probs for policy_step in harness.policy_steps]))
    assert (redrawn_log_probs - replayed_log_probs).abs().max() > 1e-3


def test_policy_value_and_predictor_losses_each_reach_the_encoder():
    harness = AgentHarness("mcs", "share_encoder=False")
    output = harness.forward()
    ((_, predictor_loss),) = harness.agent.auxiliary_losses(output, harness.steps, harness.actions).values()
    policy_loss = gather_actions(masked_log_softmax(output.scores, harness.steps.avail), harness.actions)
    for loss in (policy_loss, output.values, predictor_loss):
        assert compute_gradients(loss.sum(), harness.agent.encoder).any()
    assert not compute_gradients(output.scores.sum() + output.values.sum(), harness.agent.predictor).any()


def test_the_predictor_loss_enters_with_weight_beta():
    harness = AgentHarness("mcs", "beta=0.5", "entropy_coef=0", length=0)
    stats = compute_ppo_losses(harness.agent, harness.task, harness.collect_batches()[0], harness.learner.settings)
    assert_close(stats["loss"].detach(), stats["pg_loss"] + stats["critic_loss"] + 0.5 * stats["predictor_loss"])


@pytest.mark.parametrize(
    ("critic_input", "uses_state"), [("agent_state", True), ("team_state", True), ("observation", False)]
)
def test_critic_input_selects_whether_values_depend_on_the_state(critic_input, uses_state):
    harness = AgentHarness("mcs", f"critic_input={critic_input}")
    changed = harness.forward(state=harness.steps.state * 0.5).values
    assert torch.equal(changed, harness.forward().values) != uses_state


def test_duplicating_the_samples_of_a_task_leaves_the_loss_unchanged():
    harness = AgentHarness("mcs", "env_args.tasks=3m,5m_vs_6m", length=0)
    chunks, _ = harness.collect_batches()
    doubled = chunks.map(lambda values: torch.cat([values, values], dim=1))
    assert_close(*(harness.learner.compute_losses(harness.task, batch) for batch in (doubled, chunks)))


@pytest.mark.parametrize(
    ("overrides", "handshake", "payload"),
    [([], 320, 320), (["gate.enabled=False"], 0, 320), (["message_type=one_hot"], 4, 4)],
)
def test_the_channel_counts_links_and_bits(overrides, handshake, payload):
    harness = AgentHarness("mcs", *overrides)
    traffic = harness.forward().traffic
    alive_count = harness.steps.alive.sum(-1)
    links = traffic.links.sum((-2, -1))
    pair_count = alive_count * (alive_count - 1)
    assert_close(traffic.counts, torch.stack([links, pair_count, handshake * pair_count, payload * links], dim=-1))
    assert torch.equal(links, pair_count) == ("gate.enabled=False" in overrides)


def test_evaluation_follows_noise_at_test_and_uses_index_sender_order():
    for noise_at_test in (True, False):
        harness = AgentHarness("mcs", f"gate.noise_at_test={noise_at_test}", length=0)
        noise = harness.agent.draw_noise(harness.task, (1, 4), torch.Generator(), testing=True)
        assert list(noise) == ["gate"]
        assert np.any(noise["gate"].numpy()) == noise_at_test


def test_a_grounded_message_reaches_only_its_senders_token():
    harness = AgentHarness("mcs", "grounding_weight=1", "gate.enabled=False", length=1)
    packing = Packing(torch.ones(1, 1, 3, dtype=torch.bool))
    weights = torch.zeros(1, 1, 3, 3)
    weights[0, 0, 1, 0] = weights[0, 0, 0, 2] = 1  # agent 1 receives from 0, and agent 0 from 2
    received_messages = torch.randn(1, 1, 3, 3, 10) * weights[..., None]

    decoded = harness.agent.sender_decoder(harness.task, packing, torch.randn(3, 10), received_messages, weights)

    assert decoded.tokens.any(-1).tolist() == [[False, True], [True, False], [False, False]]


def test_the_grounding_target_is_the_senders_state_row_with_its_offset():
    harness = AgentHarness("mcs", "grounding_weight=1", length=1)
    decoder = harness.agent.sender_decoder
    torch.nn.init.zeros_(decoder.reconstruct.weight)
    torch.nn.init.zeros_(decoder.reconstruct.bias)
    steps = Steps(*(values[:, :1] for values in harness.steps))
    state = torch.zeros_like(steps.state)
    # Health, cooldown, x and y of three marines. x and y are divided by 28.
    state[0, 0, :12] = torch.tensor([1, 0, 0, 0, 0.5, 0, 8 / 28, 0, 1, 0, 0, 0])
    link_mask = torch.tensor([[True, False], [False, False], [True, True]])[..., None]

    loss = decoder.compute_loss(
        SenderTokens(harness.task, torch.zeros(3, 2, 32), link_mask), steps._replace(state=state)
    )

    # The ally flag and the type give 2. Agent 1 adds 0.5^2 for health and (8/4)^2 for x, and agent 0 adds 1 for health.
    assert_close(loss, torch.tensor([[[6.25, 0, (3 + 6.25) / 2]]]))
