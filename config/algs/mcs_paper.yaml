# MCS at the reference implementation's sizes. Best on a GPU.
agent: mcs
t_max: 10_000_000
batch_size_run: 16
rollout_length: 400
epochs: 8
minibatches: 8
lr: 5e-4

transformer: { width: 192, heads: 3, feed_forward: 256, blocks: 1 }
hidden_dim: 64
share_encoder: False
critic_input: agent_state
message_dim: 10
gate: { over: pairs, threshold: 0.5, heads: 3, width: 64, temperature: 0.01 }
beta: 0.1

per_env:
  sc2:
    gate: { over: senders }
  alicebob:
    rollout_length: 50
    minibatches: 10
    test_nepisode: 40
    test_greedy: False # a greedy policy without a hidden state can loop forever
  gfootball:
    { rollout_length: 200, epochs: 10, minibatches: 2, gate: { over: senders } }
  gymma:
    test_greedy: False
  signal:
    gate: { straight_through: True } # by Eq. 2 alone, a closed link gets no gradient and need never reopen

per_series:
  marine:
    gate: { threshold: 0.9 }
