# MCS alone on AliceBob-233, for as many steps as its config gives it.
extends: claims_alicebob
with:
  t_max: 1_000_000
  test_interval: 250_000
  test_nepisode: 500
variants: [mcs]
evaluations: {}
