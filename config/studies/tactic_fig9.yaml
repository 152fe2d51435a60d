# TACTIC, figure 9: random data, and pre-training without the auxiliary losses.
extends: tactic_fig5_to_8
config: tactic
with:
  pretrain.anchor_weight: 0 # the paper's Eq. 3; the anchor could stand in for a missing loss
variants:
  tactic:
  tactic_random_data: { collect.config: random }
  tactic_no_reconstruction: { pretrain.reconstruction_weight: 0 }
  tactic_no_dynamics: { pretrain.dynamics_weight: 0 }
  tactic_neither: { pretrain.reconstruction_weight: 0, pretrain.dynamics_weight: 0 }
grid:
  env_args.map_name: [terran_5_vs_5]
