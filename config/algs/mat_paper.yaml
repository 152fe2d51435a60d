# MAT with the settings of its reference scripts.
agent: mat
t_max: 10_000_000
batch_size_run: 32
rollout_length: 100
epochs: 15
minibatches: 1
eps_clip: 0.05
lr: 5e-4

transformer: { width: 64, heads: 1, feed_forward: 64, blocks: 1 }

per_env:
  sc2:
    agent_order: random
  alicebob:
    test_greedy: False # a greedy policy without a hidden state can loop forever
