# MCS against its baselines on Stalker-Zealot and AliceBob-344.
seeds: [1, 2, 3]
with:
  t_max: 3_000_000
  test_interval: 150_000
  test_nepisode: 100
variants:
  mcs: { optimizer: adam, lr: 2e-3, entropy_decay: False } # so that no method leads by its optimiser
  dt2gs: { optimizer: adam, lr: 2e-3, entropy_decay: False }
  rit:
  mat:
  qmix:
grid:
  series:
    stalker_zealot: { env_config: sc2_multitask, env_args.series: stalker_zealot }
    alicebob_344: { env_config: alicebob_multitask, env_args.series: "344" }
