# TACTIC, figures 5 to 8, for teams of five, with fewer steps, three seeds and equal hyperparameters for all methods.
extends: tactic_fig5_to_8
seeds: [1, 2, 3]
with:
  t_max: 500_000
  test_interval: 25_000
  batch_size: 32
  batch_size_run: 16
variants:
  tactic:
  qmix:
  qmix_att:
  ndq: { config: ndq_pymarl2 }
  tarmac: { config: tarmac_pymarl2 }
grid:
  env_args.map_name: [protoss_5_vs_5, terran_5_vs_5, zerg_5_vs_5]
