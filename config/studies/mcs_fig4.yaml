# MCS, figure 4: seven methods on five series. The paper states no step budget, so this one is ours.
seeds: [1, 2, 3, 4, 5, 6]
with:
  t_max: 10_000_000 # over all tasks of a series, for every method
  test_interval: 100_000
variants:
  mcs: { config: mcs_paper }
  dt2gs: { config: dt2gs_paper }
  rit: { config: rit_paper }
  tgcnet: { config: tgcnet_paper }
  maic: { config: maic_paper }
  mat: { config: mat_paper }
  hmasd: { config: hmasd }
grid:
  series:
    alicebob_233: { env_config: alicebob_multitask, env_args.series: "233" }
    alicebob_344: { env_config: alicebob_multitask, env_args.series: "344" }
    marine: { env_config: sc2_multitask, env_args.series: marine }
    stalker_zealot: { env_config: sc2_multitask, env_args.series: stalker_zealot }
    football: { env_config: gfootball_multitask, env_args.rewards: scoring, seeds: [1, 2, 3, 4] }
