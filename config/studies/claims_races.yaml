# One mcs_tactic policy for three races and any sight ratio, against one TACTIC policy per race with as many steps in all.
env_config: sc2v2
seeds: [11]
with:
  env_args.tasks: [protoss_5_vs_5, terran_5_vs_5, zerg_5_vs_5]
  env_args.train_sight_ratios: [0.2, 5]
  t_max: 1_500_000
  test_interval: 500_000
  test_nepisode: 128
variants:
  mcs_tactic:
  tactic: { batch_size: 32, batch_size_run: 64 }
evaluations:
  sight:
    with: { test_nepisode: 512 }
    grid:
      env_args.sight_ratio: [0.2, 1, 5]
  ten:
    only: [mcs_tactic]
    with: { test_nepisode: 512, env_args.sight_ratio: 0.2, env_args.tasks: [protoss_10_vs_10, terran_10_vs_10, zerg_10_vs_10] }
    grid:
      channel.mute: [False, True]
