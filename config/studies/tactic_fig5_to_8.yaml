# TACTIC, figures 5 to 7 (evaluations across sight ranges) and 8 (learning curves): 675 runs.
env_config: sc2v2
seeds: [1, 2, 3, 4, 5]
with:
  t_max: 10_050_000
  test_interval: 100_000
variants: [tactic, qmix, qmix_att, ndq, tarmac]
grid:
  env_args.map_name:
    [
      protoss_5_vs_5, protoss_10_vs_10, protoss_20_vs_20,
      terran_5_vs_5, terran_10_vs_10, terran_20_vs_20,
      zerg_5_vs_5, zerg_10_vs_10, zerg_20_vs_20,
    ]
  env_args.sight_ratio: [0.2, 1, 5]
evaluations:
  sight:
    grid:
      env_args.sight_ratio: [0.2, 0.5, 1, 2, 5]
