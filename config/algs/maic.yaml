# MAIC with hyperparameters chosen for learning per second. Its networks and loss weights are the reference's.
extends: qmix
agent: maic
batch_size_run: 16
batch_size: 32
