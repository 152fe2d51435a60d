# RIT with sizes and Q-learning settings chosen for learning per second.
extends: rit_paper
t_max: 2_000_000
batch_size_run: 16
td_lambda: 0.6
epsilon_anneal_time: 100_000

hidden_dim: 32
heads: 1
hypernet_embed: 32

per_env:
  alicebob:
    batch_size_run: 64 # autoregressive action selection would otherwise take half of the time
    test_nepisode: 40
