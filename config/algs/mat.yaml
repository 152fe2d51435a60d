# MAT (Wen et al., 2022): the paper's network, with PPO settings chosen for learning per second.
agent: mat
batch_size_run: 128
rollout_length: 30
epochs: 2
minibatches: 8
lr: 1e-3

transformer: { width: 64, heads: 1, feed_forward: 64, blocks: 1 }

per_env:
  gfootball: # each environment is a process
    { batch_size_run: 16, rollout_length: 100, epochs: 4, minibatches: 2, test_greedy: False }
  alicebob:
    test_greedy: False # a greedy policy without a hidden state can loop forever
  gymma:
    test_greedy: False

per_backend:
  sc2: { batch_size_run: 16, rollout_length: 240 } # each environment is a game process; the steps per update stay the same
