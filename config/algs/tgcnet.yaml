# TGCNet with sizes and hyperparameters chosen for learning per second.
extends: qmix
agent: tgcnet
batch_size_run: 16
batch_size: 32

hidden_dim: 64
att_enc_dim: 16
dec_att_heads: 2
num_layers: 1
