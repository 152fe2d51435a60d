# MCS, section 5.2: other ways to aggregate messages.
extends: mcs_fig4
config: mcs_paper
variants:
  mcs: { config: mcs_paper }
  mcs_fixed_order: { sender_order: fixed }
  mcs_mean: { aggregation: mean }
  mcs_transformer: { aggregation: transformer }
