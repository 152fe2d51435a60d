# MCS, section 5.2: other ways to aggregate messages, at the laptop budget.
extends: mcs_fig4_laptop
config: mcs
variants:
  mcs: { config: mcs }
  mcs_fixed_order: { sender_order: fixed }
  mcs_mean: { aggregation: mean }
  mcs_transformer: { aggregation: transformer }
