# MCS, figure 6: the gate's threshold against the predictor's weight.
extends: mcs_fig4
variants:
  mcs: { config: mcs_paper }
grid:
  gate.threshold: [0.1, 0.5, 0.9]
  beta: [0.1, 0.5, 1]
