# MCS, figure 7: the policies whose representations `commarl messages` projects, at the laptop budget.
extends: mcs_fig4_laptop
variants:
  mcs: { config: mcs, seeds: [1] }
  dt2gs: { config: dt2gs, seeds: [1] }
