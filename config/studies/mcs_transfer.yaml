# The multi-task methods, trained on the Marine series and evaluated on maps that they never saw.
extends: claims_marine
variants:
  mcs: { optimizer: adam, lr: 2e-3, entropy_decay: False } # so that no method leads by its optimiser
  dt2gs: { optimizer: adam, lr: 2e-3, entropy_decay: False }
  updet:
evaluations:
  unseen:
    with: { env_args.tasks: [4m, 6m_vs_7m, 12m, 25m] }
