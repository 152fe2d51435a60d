# TGCNet (Zhang et al., 2025) with its reference sizes and hyperparameters, which are close to EPyMARL's. Best on a GPU.
extends: qmix_pymarl
agent: tgcnet
t_max: 4_050_000
optimizer: adam
optim_eps: 1e-8
standardise_rewards: True
