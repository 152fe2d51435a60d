# TGCNet, MAIC and HMASD, at the budgets of claims_alicebob and claims_marine.
extends: extra_series
variants: [tgcnet, maic, hmasd]
grid:
  series:
    alicebob_233: { env_config: alicebob_multitask, t_max: 500_000, test_interval: 50_000 }
    marine: { env_config: sc2_multitask, t_max: 1_000_000, test_interval: 100_000 }
