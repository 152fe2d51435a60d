# MCS, figure 4, with small networks, fewer steps and three seeds.
seeds: [1, 2, 3]
with:
  t_max: 1_000_000 # over all tasks of a series, for every method
variants:
  mcs: { optimizer: adam, lr: 2e-3, entropy_decay: False } # so that no method leads by its optimiser
  dt2gs: { optimizer: adam, lr: 2e-3, entropy_decay: False }
  rit:
  tgcnet:
  maic:
  mat:
  hmasd:
grid:
  series:
    alicebob_233: { env_config: alicebob_multitask, env_args.series: "233" }
    alicebob_344: { env_config: alicebob_multitask, env_args.series: "344" }
    marine: { env_config: sc2_multitask, env_args.series: marine }
    stalker_zealot: { env_config: sc2_multitask, env_args.series: stalker_zealot }
    football: { env_config: gfootball_multitask }
