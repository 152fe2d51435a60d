"""Channel impairments, individually and combined, with every communicating method."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import COMMUNICATING_METHODS, AgentHarness, compute_gradients
from torch.testing import assert_close

from commarl.data.batch import Steps
from commarl.envs.battle.frame import X, Y
from commarl.errors import UserError
from commarl.modules.agents.base import gather_actions, masked_log_softmax
from commarl.modules.comm.channel import Channel, ImpairmentInputs
from commarl.modules.comm.impairments import ChannelSettings, compute_episode_steps, quantize_messages

# Quantization is excluded, because it occasionally amplifies a rounding error to a whole level.
TIME_VARYING_IMPAIRMENTS = ["channel.shuffle=True", "channel.drop=0.3", "channel.delay=2", "channel.range=3"]
ALL_MEMBERS = torch.ones(6, 2, 3, dtype=torch.bool)  # [T,B,N]


def get_gate_overrides(method):
    """Return the overrides that open most links of an untrained MCS gate."""
    return ["gate.threshold=0.1"] if method == "mcs" else []


@given(st.integers(1, 16), st.integers(-20, 20), st.integers(0, 99))
def test_quantization_has_few_levels_a_bounded_error_and_an_identity_gradient(bits, exponent, seed):
    messages = (torch.randn(5, 40, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent).requires_grad_()
    quantized = quantize_messages(messages, bits)
    assert all(len(row.unique()) <= 2**bits for row in quantized)
    assert ((quantized - messages).abs() <= 2.001 * messages.abs().amax(1, keepdim=True) / 2**bits).all()
    assert torch.equal(torch.autograd.grad(quantized.sum(), messages)[0], torch.ones(5, 40))


def test_two_bits_give_four_levels_and_zeros_stay_zeros():
    messages = torch.tensor([[-4.0, -1.9, 0.1, 2.5, 4.0], [0, 0, 0, 0, 0]])
    assert quantize_messages(messages, 2).tolist() == [[-3, -1, 1, 3, 3], [0] * 5]


def test_shuffle_permutes_dimensions_within_each_message():
    messages = torch.randn(6, 2, 3, 3, 8)
    channel = Channel(ChannelSettings(shuffle=True), ALL_MEMBERS, ImpairmentInputs(sort_keys=torch.rand(6, 2, 3, 24)))
    received, sent = channel.send(messages)[channel.pair_mask], messages[channel.pair_mask]
    assert torch.equal(received.sort().values, sent.sort().values)
    assert (received != sent).any(-1).all()


def test_delay_shifts_handshakes_and_payloads_and_keeps_the_last_ones_in_flight():
    keys, messages, in_flight = torch.randn(6, 2, 3, 4), torch.randn(6, 2, 1, 3, 5), torch.randn(2, 2, 3, 9)
    channel = Channel(ChannelSettings(delay=2), ALL_MEMBERS, ImpairmentInputs(in_flight=in_flight))
    assert torch.equal(channel.announce(keys)[:, :, 0], torch.cat([in_flight[..., :4], keys[:4]]))
    assert torch.equal(channel.send(messages)[:, :, 0, 1], torch.cat([in_flight[..., 1, 4:], messages[:4, :, 0, 1]]))
    assert torch.equal(channel.get_in_flight(), torch.cat([keys[4:], messages[4:, :, 0]], dim=-1))


def test_episode_step_continues_from_the_hidden_state_and_resets():
    first = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0]]).T.bool()
    assert compute_episode_steps(first, torch.tensor([5.0, 7.0])).T.tolist() == [[5, 6, 0, 1], [0, 1, 2, 3]]


def test_attention_impairs_teammates_but_not_the_agent_itself():
    queries, keys, values = torch.randn(3, 3, 2, 4)  # [N,heads,M]
    received_messages = Channel(ChannelSettings(quantise=1), ALL_MEMBERS[0, 0]).attend(queries, keys, values)
    keys, values = (
        torch.cat([tensor[:1], quantize_messages(tensor[1:].flatten(1), 1).view(2, 2, 4)]) for tensor in (keys, values)
    )
    assert_close(received_messages[0], Channel(ChannelSettings(), ALL_MEMBERS[0, 0]).attend(queries, keys, values)[0])


def test_drop_removes_that_fraction_of_directed_links():
    traffic = AgentHarness("tarmac", "channel.drop=0.3").forward().traffic
    links, pairs, handshake, payload = traffic.counts.sum((0, 1)).tolist()
    assert links / pairs == pytest.approx(0.7, abs=0.04)
    assert (handshake, payload) == (links * 32 * 32, links * 32 * 10)
    assert not torch.equal(traffic.links, traffic.links.mT)


def test_range_is_in_map_units_and_excludes_dead_agents():
    harness = AgentHarness("qmix_att", "channel.range=3", length=0)
    link_states = set()
    for _ in range(40):
        positions = torch.tensor(harness.runner.env.get_unit_tables(harness.runner.env.frame)[:, :3][..., [X, Y]])
        policy_step, _ = harness.runner.step(harness.learner.get_action_selection(0))
        alive = policy_step.steps.alive[0]
        distances = torch.cdist(positions, positions)
        expected = (distances <= 3) & alive[:, None] & alive[..., None] & ~torch.eye(3, dtype=torch.bool)
        links = harness.agent(harness.task, policy_step.steps, policy_step.memory, policy_step.noise).traffic.links[0]
        assert (links == expected)[(distances - 3).abs() > 1e-3].all()
        link_states |= set(links[alive.all(1), 0, 1].tolist())
    assert link_states == {True, False}


def test_range_is_rejected_without_agent_positions():
    with pytest.raises(UserError, match=r"channel\.range needs the agents' positions"):
        AgentHarness("ndq", "channel.range=3", env="signal")


@pytest.mark.parametrize("method", COMMUNICATING_METHODS)
def test_impaired_sequence_equals_single_steps_and_episodes_are_independent(method):
    harness = AgentHarness(method, *TIME_VARYING_IMPAIRMENTS, *get_gate_overrides(method), length=45)
    sequence_output = harness.forward()
    assert sequence_output.traffic.links.any()
    step_scores = [
        harness.agent(harness.task, step.steps, step.memory, step.noise).scores for step in harness.policy_steps
    ]
    assert_close(sequence_output.scores, torch.cat(step_scores), atol=1e-4, rtol=1e-4)
    assert_close(sequence_output.memory, harness.policy_steps[-1].next_memory, atol=1e-4, rtol=1e-4)

    t, env = (harness.steps.first[1:].nonzero()[0] + torch.tensor([1, 0])).tolist()
    assert not sequence_output.traffic.counts[t : t + 2, env, [0, 2, 3]].any(), "nothing has arrived yet"
    episode_steps = Steps(*(values[t:, env, None] for values in harness.steps))
    noise = {name: values[t:, env, None] for name, values in harness.noise.items()}
    episode_output = harness.agent(harness.task, episode_steps, torch.randn_like(harness.memory[:1]), noise)
    assert_close(episode_output.scores[:, 0], sequence_output.scores[t:, env], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", COMMUNICATING_METHODS)
def test_no_information_bypasses_an_impairment(method):
    """A teammate's last observation affects no score, even via the handshake, if messages are delayed or lost."""

    def depends_on_teammates(*overrides):
        harness = AgentHarness(method, *overrides, *get_gate_overrides(method), length=3)
        obs = harness.steps.obs.clone()
        obs[-1, :, 1:] = torch.rand_like(obs[-1, :, 1:])
        return not torch.allclose(
            harness.forward(obs=obs).scores[:, :, 0], harness.forward().scores[:, :, 0], atol=1e-6
        )

    assert depends_on_teammates("channel.range=50")
    assert not any(map(depends_on_teammates, ["channel.delay=1", "channel.drop=1", "channel.range=0"]))


@pytest.mark.parametrize(
    ("method", "handshake", "payload"),
    [
        ("mcs", [10], [10]),
        ("qmix_att", [128], [128]),
        ("tarmac", [32], [10]),
        ("ndq", [], [3]),
        ("tactic", [], [32]),
        ("maic", [], [9]),
        ("tgcnet", [64], [64, 64, 64]),
    ],
)
def test_quantization_changes_scores_and_counts_one_exponent_per_message(method, handshake, payload):
    harness = AgentHarness(method, "channel.quantise=2", length=3)
    output = harness.forward()
    links, pairs, *bits = output.traffic.counts.sum((0, 1)).tolist()
    assert links
    assert bits == [pairs * sum(2 * size + 8 for size in handshake), links * sum(2 * size + 8 for size in payload)]
    harness.agent.settings = harness.agent.settings.model_copy(update={"channel": ChannelSettings()})
    assert not torch.allclose(harness.forward().scores, output.scores, atol=1e-6)


@pytest.mark.parametrize("method", COMMUNICATING_METHODS)
def test_agent_trains_with_all_impairments_in_mixed_precision(method):
    harness = AgentHarness(method, *TIME_VARYING_IMPAIRMENTS, "channel.quantise=4", "precision=bfloat16", length=0)
    initial_parameters = torch.nn.utils.parameters_to_vector(harness.agent.parameters())
    for _ in range(1 if method == "mcs" else 3):
        harness.trainer.train_iteration()
    trained_parameters = torch.nn.utils.parameters_to_vector(harness.agent.parameters())
    assert trained_parameters.isfinite().all()
    assert not torch.equal(trained_parameters, initial_parameters)


def test_impaired_ppo_has_initial_ratio_one_and_delayed_messages_carry_gradient():
    harness = AgentHarness("mcs", *TIME_VARYING_IMPAIRMENTS, "gate.enabled=False", length=0)
    harness.collect_batches()  # the second rollout starts with messages in flight
    (chunks,) = harness.collect_batches()
    output = harness.agent(harness.task, chunks.steps, chunks.memory[0], chunks.noise)
    log_probs = gather_actions(masked_log_softmax(output.scores, chunks.steps.avail), chunks.actions)
    assert_close(log_probs, chunks.log_probs, atol=1e-4, rtol=0)
    assert compute_gradients(log_probs.sum(), harness.agent.to_message).any()


@pytest.mark.parametrize("impairment", ["channel.mute=True", "channel.quantise=1", *TIME_VARYING_IMPAIRMENTS])
def test_tactic_frozen_stage_reproduces_the_acting_q_values(impairment):
    harness = AgentHarness("tactic", impairment, length=5)
    frozen_stage, trainable_agent = harness.agent.split_frozen()
    assert (frozen_stage is None) == (impairment in TIME_VARYING_IMPAIRMENTS)
    steps = (
        harness.steps._replace(obs=frozen_stage(harness.steps.obs, harness.steps.alive))
        if frozen_stage
        else harness.steps
    )
    assert_close(trainable_agent(harness.task, steps, harness.memory, harness.noise).scores, harness.forward().scores)
