# DT2GS (Tian et al., 2023) with the sizes and PPO settings of `mcs`.
extends: dt2gs_paper
t_max: 1_000_000
batch_size_run: 128
rollout_length: 30
epochs: 2
minibatches: 8
lr: 2e-3

transformer: { width: 32, heads: 1, feed_forward: 32 }
hidden_dim: 32
critic_input: team_state

per_env:
  gfootball: # each environment is a process
    { t_max: 600_000, batch_size_run: 16, rollout_length: 100, epochs: 4, minibatches: 4, optimizer: muon, lr: 6e-3,
      gamma: 0.98, gae_lambda: 0.9, entropy_coef: 0.02, entropy_decay: True, test_greedy: False }
  sc2:
    optimizer: muon
    lr: 1e-2
    entropy_coef: 0.025
    entropy_decay: True

per_series:
  football:
    env_args: { train_time_limit: 60 }

per_backend:
  sc2: { batch_size_run: 16, rollout_length: 240 } # each environment is a game process; the steps per update stay the same
