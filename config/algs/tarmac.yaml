# TarMAC with its reference hyperparameters: PyMARL's, at one update per eight episodes.
extends: qmix_pymarl
agent: tarmac
updates_per_episode: 0.125
hypernet_layers: 1
