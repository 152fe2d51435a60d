# MCS against its baselines and ablations on AliceBob-233.
env_config: alicebob_multitask
seeds: [11, 12, 13]
with:
  t_max: 500_000
  test_nepisode: 100
variants:
  mcs:
  dt2gs:
  rit:
  mat: { lr_decay: True } # as MCS and DT2GS have
  qmix: { batch_size: 32, batch_size_run: 64 }
  mcs_no_mask: { config: mcs, gate.enabled: False }
  mcs_no_predictor: { config: mcs, beta: 0 }
  mcs_muted: { config: mcs, channel.mute: True }
evaluations:
  muted:
    only: [mcs]
    with: { channel.mute: True }
