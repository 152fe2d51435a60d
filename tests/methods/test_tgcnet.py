"""TGCNet. The graph G is indexed [T,B,receiver,sender]."""

import pytest
import torch
from support import AgentHarness, compute_gradients
from torch.testing import assert_close

from commarl.learners.q_learner import compute_q_losses
from commarl.modules.mixers.mixers import VdnMixer


@pytest.fixture
def harness():
    return AgentHarness("tgcnet", "num_layers=2", length=4)


def force_links(harness, *links):
    """Set the gate's noise so that exactly these (receiver, sender) links open."""
    noise = harness.noise["gate"]
    noise[..., 0], noise[..., 1] = -50, 0
    for receiver, sender in links:
        noise[:, :, receiver, sender, 0, 0] = 50  # one head is enough


def depends_on_sender(harness, receiver, sender):
    obs = harness.steps.obs.clone()
    obs[:, :, sender] += 1
    return not torch.equal(harness.forward(obs=obs).scores[:, :, receiver], harness.forward().scores[:, :, receiver])


def test_the_graph_is_binary_directed_and_is_what_the_channel_counts(harness):
    output = harness.forward()
    (graph,) = output.latent
    assert graph.unique().tolist() == [0, 1]
    assert not graph.diagonal(dim1=2, dim2=3).any()
    assert not torch.equal(graph, graph.mT)
    assert torch.equal(output.traffic.links, graph.bool())
    assert torch.equal(output.traffic.counts[..., 3], graph.sum((2, 3)).long() * 32 * 64 * 5)


def test_the_gate_distinguishes_pairs_and_learns_from_the_td_loss(harness):
    hidden_states = harness.forward().memory
    logits = harness.agent.gate.compute_logits(hidden_states, hidden_states[:, None], 0 * harness.noise["gate"][0])
    assert len(logits[0, :, :, 0, 0].unique()) == 9

    learner, sample = harness.learner, harness.sample_batch()
    noise = harness.draw_noise(sample.steps)
    stats, _ = compute_q_losses(learner.online, learner.target, harness.task, sample, noise, noise, learner.settings)
    for module in (harness.agent.gate.sender, harness.agent.gate.receiver, learner.online.mixer.convolutions[0]):
        assert compute_gradients(stats["loss"], module).any()


def test_information_follows_open_links_only_one_hop_per_round(harness):
    force_links(harness)
    assert not any(depends_on_sender(harness, 0, sender) for sender in (1, 2))
    force_links(harness, (0, 1))
    assert [depends_on_sender(harness, *pair) for pair in [(0, 1), (1, 0), (0, 2)]] == [True, False, False]
    force_links(harness, (0, 1), (1, 2))
    assert depends_on_sender(harness, 0, 2)
    one_round_harness = AgentHarness("tgcnet", "num_layers=0", length=4)
    force_links(one_round_harness, (0, 1), (1, 2))
    assert [depends_on_sender(one_round_harness, 0, 1), depends_on_sender(one_round_harness, 0, 2)] == [True, False]


def test_merge_reads_the_concatenated_hidden_states_with_zeros_for_closed_links():
    harness = AgentHarness("tgcnet", "num_layers=0", length=1)
    output = harness.forward()
    hidden_states, adjacency = output.memory, output.latent.graph[0] + torch.eye(3)
    received_messages = harness.agent.merge((adjacency[..., None] * hidden_states[:, None]).flatten(2)).relu()
    assert_close(output.scores[0], harness.agent.fc2(torch.cat([hidden_states, received_messages], dim=-1)))


@pytest.mark.parametrize("noise_at_test", [False, True])
def test_the_gate_has_no_noise_in_evaluation_by_default(noise_at_test):
    overrides = ["gate_noise_at_test=True"] if noise_at_test else []
    harness = AgentHarness("tgcnet", *overrides, length=0)
    assert (
        harness.agent.draw_noise(harness.task, (1, 4), torch.Generator(), testing=True)["gate"].any() == noise_at_test
    )


def test_the_mixer_ignores_the_state_reads_the_graph_and_is_monotonic(harness):
    output, steps, values = harness.forward(), harness.steps, (10 * torch.randn(4, 8, 3)).requires_grad_()

    def compute_q_total(steps=steps, output=output):
        return harness.learner.online.mixer(values, harness.task, steps, output)

    assert torch.equal(compute_q_total(steps._replace(state=torch.randn_like(steps.state))), compute_q_total())
    assert not torch.equal(compute_q_total(steps._replace(obs=steps.obs + 1)), compute_q_total())
    assert not torch.equal(
        compute_q_total(output=output._replace(latent=output.latent._replace(graph=0 * output.latent.graph))),
        compute_q_total(),
    )
    assert (torch.autograd.grad(compute_q_total().sum(), values)[0] >= 0).all()


def test_mixer_convolutions_use_the_normalized_graph(harness):
    mixer, obs = harness.learner.online.mixer, torch.randn(3, 30)
    graph = torch.tensor([[0.0, 1, 1], [0, 0, 1], [0, 0, 0]])  # with the self-loops, degrees 3, 2 and 1
    normalized = torch.tensor([[1 / 3, 6**-0.5, 3**-0.5], [0, 1 / 2, 2**-0.5], [0, 0, 1]])
    first = (normalized @ mixer.convolutions[0](obs)).relu()
    second = (normalized @ mixer.convolutions[1](first)).relu()
    nodes = torch.cat([first, second, (normalized @ mixer.convolutions[2](second)).relu()], dim=1)
    nodes = nodes * (normalized @ mixer.importance(nodes)).tanh()
    assert_close(mixer.coarsen_graph(obs, graph), mixer.summary(torch.cat([nodes.mean(0), nodes.amax(0)])).relu())


def test_another_mixer_can_be_chosen():
    assert type(AgentHarness("tgcnet", "mixer=vdn", length=0).learner.online.mixer) is VdnMixer
