# MCS, figure 7: the policies whose representations `commarl messages` projects.
extends: mcs_fig4
variants:
  mcs: { config: mcs_paper, seeds: [1] }
  dt2gs: { config: dt2gs_paper, seeds: [1] }
