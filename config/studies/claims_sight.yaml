# TACTIC against QMIX and QMIX-Att on terran_5_vs_5, trained at sight ratio 0.2 and evaluated across ratios.
env_config: sc2v2
seeds: [11, 12, 13]
with:
  env_args.map_name: terran_5_vs_5
  t_max: 1_500_000
  test_interval: 100_000
  test_nepisode: 100
  batch_size: 32
  batch_size_run: 64
variants: [tactic, qmix, qmix_att]
grid:
  env_args.sight_ratio: [0.2]
evaluations:
  sight:
    with: { test_nepisode: 400 }
    grid:
      env_args.sight_ratio: [0.2, 0.5, 1, 2, 5]
