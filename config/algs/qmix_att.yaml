# QMIX-Att, as in PyMARL2.
extends: qmix
agent: att_rnn
td_lambda: 0.3
grad_norm_clip: 20
