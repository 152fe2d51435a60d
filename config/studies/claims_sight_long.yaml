# TACTIC alone on terran_5_vs_5, trained until it levels off.
extends: claims_sight
with:
  t_max: 4_000_000
  test_interval: 500_000
variants: [tactic]
evaluations:
  sight:
    with: { test_nepisode: 1000 }
    grid:
      env_args.sight_ratio: [0.2, 0.5, 1, 2, 5]
