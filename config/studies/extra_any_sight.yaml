# Beyond the papers: one MCS policy for three races, trained over a range of sight ratios, and evaluated on other sizes.
env_config: sc2_multitask
seeds: [1, 2, 3]
with:
  env_args.tasks: [protoss_5_vs_5, terran_5_vs_5, zerg_5_vs_5]
  env_args.train_sight_ratios: [0.2, 5]
  t_max: 4_500_000 # for each race, as much as claims_sight gives TACTIC
  test_interval: 300_000
  test_nepisode: 100
variants:
  mcs_any_sight: { config: mcs }
evaluations:
  sight:
    with: { test_nepisode: 400 }
    grid:
      teams:
        five: {}
        ten: { env_args.tasks: [protoss_10_vs_10, terran_10_vs_10, zerg_10_vs_10] }
      env_args.sight_ratio: [0.2, 0.5, 1, 2, 5]
