# MAIC (Yuan et al., 2022) with its reference hyperparameters, which are PyMARL's.
extends: qmix_pymarl
agent: maic
