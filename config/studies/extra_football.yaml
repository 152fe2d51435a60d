# MCS against its baselines on the two football scenarios.
env_config: gfootball_multitask
seeds: [1, 2, 3]
with:
  t_max: 3_000_000
  test_interval: 150_000
  env_args.train_time_limit: 60
variants:
  mcs: { optimizer: adam, lr: 2e-3, entropy_decay: False } # so that no method leads by its optimiser
  dt2gs: { optimizer: adam, lr: 2e-3, entropy_decay: False }
  mat:
  qmix:
