# UPDeT (Hu et al., 2021) with sizes and Q-learning settings chosen for learning per second.
extends: qmix
agent: updet
mixer: vdn # QMIX's mixer fits one task only
batch_size_run: 16
batch_size: 32
lr: 2e-3

transformer: { width: 32, heads: 1, feed_forward: 32, blocks: 1 }

per_env:
  alicebob:
    test_nepisode: 40
