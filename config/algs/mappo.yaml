# MAPPO (Yu et al., 2022): the paper's networks and losses, on more and shorter rollouts.
agent: mappo
batch_size_run: 64
rollout_length: 50
chunk_length: 10
epochs: 4
minibatches: 2
lr: 1e-3

per_env:
  gfootball: # each environment is a process
    { batch_size_run: 16, rollout_length: 100, epochs: 4, minibatches: 2, test_greedy: False }
  alicebob:
    test_greedy: False

per_backend:
  sc2: { batch_size_run: 16, rollout_length: 200 } # each environment is a game process; the steps per update stay the same
