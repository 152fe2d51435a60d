# MCS, figure 5: without the mask, the predictor, or both.
extends: mcs_fig4
config: mcs_paper
variants:
  mcs: { config: mcs_paper }
  mcs_no_mask: { gate.enabled: False }
  mcs_no_predictor: { beta: 0 }
  mcs_neither: { gate.enabled: False, beta: 0 }
