# MCS and DT2GS on the Marine series with their default optimiser.
extends: claims_marine
variants:
  mcs:
  dt2gs: { entropy_decay: False }
