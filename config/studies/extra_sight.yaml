# claims_sight with NDQ and TarMAC, all three training ratios, and both ways of scaling distances.
extends: claims_sight
variants:
  tactic:
  tactic_no_anchor: { config: tactic, pretrain.anchor_weight: 0 }
  qmix:
  qmix_att:
  ndq: { config: ndq_pymarl2 }
  tarmac: { config: tarmac_pymarl2 }
grid:
  env_args.sight_ratio: [0.2, 1, 5]
  env_args.sight_scaling: [scaled, base]
