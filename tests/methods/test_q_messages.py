"""QMIX-Att, TarMAC and NDQ."""

import pytest
import torch
from support import AgentHarness, compute_gradients
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from commarl.learners.q_learner import compute_q_losses
from commarl.modules.agents.base import gather_actions, mask_unavailable
from commarl.modules.comm.channel import Channel
from commarl.modules.comm.impairments import ChannelSettings


def make_unimpaired_channel(n_agents=4):
    return Channel(ChannelSettings(), torch.ones(n_agents, dtype=torch.bool))


def compute_td_gradients(harness, module):
    learner, sample = harness.learner, harness.sample_batch()
    noise = harness.draw_noise(sample.steps)
    stats, _ = compute_q_losses(learner.online, learner.target, harness.task, sample, noise, noise, learner.settings)
    return compute_gradients(stats["loss"], module)


def test_qmix_att_receives_current_inputs_and_keeps_hidden_states_private():
    harness = AgentHarness("qmix_att", length=5)
    gradient = harness.compute_obs_gradient(lambda output: output.scores[4, :, 0])
    assert gradient[4, :, 1:].all()
    assert gradient[3, :, 0].all()
    assert not gradient[:4, :, 1:].any()

    obs = harness.steps.obs.clone()
    obs[:, :, 1:] = torch.randn_like(obs[:, :, 1:])
    assert torch.equal(harness.forward(obs=obs).memory[:, 0], harness.forward().memory[:, 0])


def test_attention_rows_sum_to_one_including_self_and_use_the_receiver_query():
    queries, keys = torch.randn(2, 4, 1, 32)
    weights = make_unimpaired_channel().attend(queries, keys, torch.eye(4)[:, None])[:, 0]  # [receiver,sender]
    assert_close(weights, (queries[:, 0] @ keys[:, 0].T / 32**0.5).softmax(1))
    assert_close(weights.sum(1), torch.ones(4))
    assert (weights.diagonal() > 0).all()


def test_attention_is_invariant_to_sender_order():
    inputs, order = torch.randn(3, 4, 1, 8), [0, 3, 1, 2]
    assert_close(make_unimpaired_channel().attend(*inputs[:, order])[0], make_unimpaired_channel().attend(*inputs)[0])


@pytest.mark.parametrize(
    ("method", "handshake", "payload"), [("qmix_att", 128, 128), ("tarmac", 32, 10), ("ndq", 0, 3)]
)
def test_every_pair_communicates_dead_or_alive_and_keys_count_as_handshake(method, handshake, payload):
    harness = AgentHarness(method)
    assert not harness.steps.alive.all()
    assert (harness.forward().traffic.counts == torch.tensor([6, 6, 6 * 32 * handshake, 6 * 32 * payload])).all()


def test_tarmac_takes_the_query_from_the_receiver_and_the_rest_from_the_sender():
    harness = AgentHarness("tarmac", length=3)
    agent, policy_step = harness.agent, harness.policy_steps[2]
    inputs = agent.inputs(policy_step.steps)[0, 0]
    message_inputs = torch.cat([inputs, policy_step.memory[0]], dim=1)
    received_messages = (agent.query(message_inputs) @ agent.signature(message_inputs).T / 32**0.5).softmax(
        1
    ) @ agent.value(message_inputs)
    state = agent.rnn(agent.fc1(torch.cat([inputs, received_messages], dim=1)).relu(), policy_step.memory[0])
    assert_close(harness.forward().scores[2, 0], agent.fc2(state))


def test_a_tarmac_message_affects_later_values_without_passing_gradient_to_its_sender():
    harness = AgentHarness("tarmac", "env_args.map_name=3m", length=2)
    obs = harness.steps.obs.clone()
    obs[0, :, 1] += 1
    assert not torch.allclose(harness.forward(obs=obs).memory[:, 0], harness.forward().memory[:, 0])
    assert not harness.compute_obs_gradient(lambda output: output.scores[:, :, 0])[..., 1:].any()
    with torch.no_grad():  # now only step 0's observation, through agent 0's hidden state, can carry it
        for layer in (harness.agent.query, harness.agent.signature, harness.agent.value):
            layer.weight[:, -64:] = 0
    assert not torch.allclose(harness.forward(obs=obs).scores[1, :, 0], harness.forward().scores[1, :, 0])


def test_the_td_loss_reaches_tarmac_query_signature_and_value():
    harness = AgentHarness("tarmac", length=0)
    for layer in (harness.agent.query, harness.agent.signature, harness.agent.value):
        assert compute_td_gradients(harness, layer).any()


def test_ndq_gives_each_receiver_its_own_column_plus_unit_noise():
    harness = AgentHarness("ndq")
    sent = harness.agent.encoder(harness.agent.inputs(harness.steps)).unflatten(-1, (3, 3))  # [T,B,sender,receiver,M]
    received = harness.forward().latent.inputs[..., -9:].unflatten(-1, (3, 3))
    assert not torch.allclose(sent[..., 0, 1, :], sent[..., 0, 2, :])
    assert_close(received - harness.noise["message"], sent.transpose(2, 3))
    evaluation_noise = harness.agent.draw_noise(harness.task, (100, 100), torch.Generator(), testing=True)
    assert evaluation_noise["message"].std().item() == pytest.approx(1, abs=0.01)


def test_ndq_losses_equal_the_closed_forms_summed_over_agents():
    harness = AgentHarness("ndq")
    output = harness.forward()
    terms = harness.agent.auxiliary_losses(output, harness.steps, harness.actions)
    rnn_inputs, means = output.latent
    kl = kl_divergence(Normal(means, 1.0), Normal(0.0, 1.0)).sum((2, 3, 4))
    cross_entropy = -gather_actions(harness.agent.posterior(rnn_inputs).log_softmax(-1), harness.actions).sum(2)
    total = sum(weight * values.mean() for weight, values in terms.values())
    assert_close(total, 0.1 * (cross_entropy + 1e-4 * kl).mean())
    assert_close(terms["succinctness_loss"][1].sum(2), kl)
    assert compute_gradients(terms["expressiveness_loss"][1].sum(), harness.agent.encoder).any()


def test_ndq_labels_are_the_target_network_greedy_actions(monkeypatch):
    harness = AgentHarness("ndq", length=0)
    captured_labels = []
    learner, sample = harness.learner, harness.sample_batch()
    monkeypatch.setattr(
        harness.agent, "auxiliary_losses", lambda output, steps, labels: captured_labels.append(labels) or {}
    )
    noise, target_noise = (harness.draw_noise(sample.steps) for _ in range(2))
    compute_q_losses(learner.online, learner.target, harness.task, sample, noise, target_noise, learner.settings)
    memory = torch.zeros(*sample.actions.shape[1:], 64)
    scores = learner.target.agent(harness.task, sample.steps, memory, target_noise).scores
    assert torch.equal(captured_labels[0], mask_unavailable(scores, sample.steps.avail).argmax(-1))
    assert not torch.equal(captured_labels[0], sample.actions)


def test_the_td_loss_alone_reaches_the_ndq_encoder():
    harness = AgentHarness("ndq", "c_beta=0", length=0)
    assert compute_td_gradients(harness, harness.agent.encoder).any()


def test_pruning_everything_removes_ndq_dependence_on_teammates_in_evaluation_only():
    harness = AgentHarness("ndq", "prune_threshold=1e30")
    assert harness.compute_obs_gradient(lambda output: output.scores[:, :, 0])[..., 1:].any()
    harness.noise = harness.agent.draw_noise(harness.task, harness.steps.first.shape, torch.Generator(), testing=True)
    assert not harness.compute_obs_gradient(lambda output: output.scores[:, :, 0])[..., 1:].any()
    assert not harness.forward().traffic.links.any()
