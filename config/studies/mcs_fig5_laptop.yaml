# MCS, figure 5: without the mask, the predictor, or both, at the laptop budget.
extends: mcs_fig4_laptop
config: mcs
variants:
  mcs: { config: mcs }
  mcs_no_mask: { gate.enabled: False }
  mcs_no_predictor: { beta: 0 }
  mcs_neither: { gate.enabled: False, beta: 0 }
