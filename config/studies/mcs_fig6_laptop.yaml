# MCS, figure 6: the gate's threshold against the predictor's weight, at the laptop budget.
extends: mcs_fig4_laptop
variants:
  mcs: { config: mcs }
grid:
  gate.threshold: [0.1, 0.5, 0.9]
  beta: [0.1, 0.5, 1]
