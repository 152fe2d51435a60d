# mcs_tactic against its muted and shared-view controls on terran_5_vs_5, at sight ratio 0.2.
env_config: sc2v2
config: mcs_tactic
seeds: [11, 12, 13]
with:
  env_args.map_name: terran_5_vs_5
  env_args.sight_ratio: 0.2
  t_max: 1_000_000
  test_interval: 500_000
  test_nepisode: 512
variants:
  mcs_tactic:
  mcs_tactic_muted: { channel.mute: True }
  mcs_tactic_shared_view: { channel.mute: True, env_args.shared_view: True }
evaluations:
  sight:
    only: [mcs_tactic]
    with: { test_nepisode: 512 }
    grid:
      env_args.sight_ratio: [0.2, 1, 5]
