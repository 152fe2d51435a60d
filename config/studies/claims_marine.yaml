# MCS against its baselines on the Marine series, and the multi-task policies on maps that they never saw.
env_config: sc2_multitask
seeds: [11, 12, 13]
with:
  t_max: 1_000_000
  test_interval: 100_000
  test_nepisode: 100
variants:
  mcs: { optimizer: adam, lr: 2e-3, entropy_decay: False } # so that no method leads by its optimiser
  dt2gs: { optimizer: adam, lr: 2e-3, entropy_decay: False }
  mat: { lr_decay: True } # as MCS and DT2GS have
  qmix: { batch_size: 32, batch_size_run: 16 }
evaluations:
  muted:
    only: [mcs]
    with: { channel.mute: True }
  unseen:
    only: [mcs, dt2gs]
    with: { env_args.tasks: [4m, 6m_vs_7m, 12m, 25m] }
